"""Golden outputs: what a reference computed for one sequence, in one safetensors file.

docs/bring-up.md defines the format.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from headway.drafts import replacing
from headway.errors import InputError
from headway.hf.tensor_file import read_header

VERSION = "1"
PLAIN = ("tokens", "targets", "positions", "logits")
# The name of what enters the first block. Models differ in which module scales it or adds positions to it.
EMBEDDINGS = "embeddings"
# A prime, so that a sample does not keep to a few columns.
GRADIENT_SAMPLE = 16_381


@dataclass(frozen=True)
class Golden:
    made_by: str
    tokens: np.ndarray
    # What each token but the last should predict, in the loss whose gradients these are.
    targets: np.ndarray
    # The places in the sequence for which `logits` and `outputs` have a row.
    positions: np.ndarray
    logits: np.ndarray
    outputs: Mapping[str, np.ndarray]
    gradients: Mapping[str, np.ndarray]
    # For a shrunk model: its tensors, its config, and the config that it was shrunk from.
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    shrunk_config: Mapping[str, Any] | None = None
    full_config: Mapping[str, Any] | None = None


def sample(tensor: np.ndarray, count: int = GRADIENT_SAMPLE) -> np.ndarray:
    """`count` evenly spaced entries of the flattened tensor, or all if it has no more."""
    count = min(count, tensor.size)
    return tensor.reshape(-1)[np.arange(count) * tensor.size // count]


def write(golden: Golden, path: Path) -> None:
    tensors = {name: getattr(golden, name) for name in PLAIN}
    groups = {"output": golden.outputs, "gradient": golden.gradients, "weight": golden.weights}
    tensors |= {f"{group}/{name}": value for group, each in groups.items() for name, value in each.items()}
    metadata = {"headway_golden": VERSION, "made_by": golden.made_by}
    if golden.weights:
        metadata["shrunk_config"] = json.dumps(golden.shrunk_config)
        metadata["full_config"] = json.dumps(golden.full_config)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            save_file({name: np.ascontiguousarray(value) for name, value in tensors.items()}, draft, metadata)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be written: {error}. Save the golden outputs elsewhere.") from error


def is_golden(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return "headway_golden" in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def read(path: Path) -> Golden:
    tensors = {tensor.name: tensor.read() for tensor in read_header(path)}
    if not is_golden(path):
        raise InputError(
            f'{path} holds no golden outputs: its metadata lacks "headway_golden". '
            "`headway model verify MODEL --save-golden FILE` writes them."
        )
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    if metadata["headway_golden"] != VERSION:
        raise InputError(
            f"{path} is in golden format {metadata['headway_golden']}, and this Headway reads format "
            f"{VERSION}. Upgrade Headway, or save the outputs again."
        )
    groups: dict[str, dict[str, np.ndarray]] = {"output": {}, "gradient": {}, "weight": {}}
    for key, value in tensors.items():
        group, _, name = key.partition("/")
        if group in groups and name:
            groups[group][name] = value
        elif key not in PLAIN:
            raise InputError(f"{path}: the name {key} must start with output/, gradient/ or weight/.")
    tokens, logits = tensors.get("tokens"), tensors.get("logits")
    if tokens is None or not _are_indices(tokens) or len(tokens) < 2:
        raise InputError(f'{path} must hold "tokens": one sequence of two or more ids, with no batch axis.')
    targets = tensors.get("targets", tokens[1:])
    if not _are_indices(targets) or len(targets) != len(tokens) - 1:
        raise InputError(f'{path}: "targets" must give an id for each token but the last.')
    positions = tensors.get("positions", np.arange(len(tokens)))
    if not _are_indices(positions) or positions.max() >= len(tokens):
        raise InputError(f'{path}: "positions" must list places among its {len(tokens)} tokens.')
    for name, rows in {"logits": logits, **groups["output"]}.items():
        if rows is None or rows.ndim != 2 or len(rows) != len(positions):
            raise InputError(
                f'{path} must hold "{name}" as a matrix of {len(positions)} rows, one a position.'
            )
    configs = [_config(path, metadata, key) for key in ("shrunk_config", "full_config") if groups["weight"]]
    made_by = metadata.get("made_by", "an unnamed reference")
    return Golden(made_by, tokens, targets, positions, tensors["logits"], *groups.values(), *configs)


def _are_indices(values: np.ndarray) -> bool:
    return values.ndim == 1 and values.dtype.kind in "iu" and len(values) > 0 and values.min() >= 0


def _config(path: Path, metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[key]))
    except (KeyError, TypeError, ValueError):
        raise InputError(f'{path} holds weights, so its metadata needs "{key}", a JSON object.') from None


def carry_over(config: Any, full: Any, shrunk: Any) -> Any:
    """The shrunk config, with each field in which `config` differs from `full`, which it was shrunk from."""
    if config == full:
        return shrunk
    if not all(isinstance(each, dict) for each in (config, full, shrunk)):
        return config
    kept = {key: value for key, value in shrunk.items() if key in config or key not in full}
    changed = (key for key in config if key not in full or config[key] != full[key])
    return kept | {key: carry_over(config[key], full.get(key), shrunk.get(key)) for key in changed}
