"""The small checkpoint that is verified in place of a model: from golden outputs, transformers or Headway."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from headway import hf, hub, models, params
from headway.bringup import golden as golden_file
from headway.bringup import reference, shrinking
from headway.bringup.checks import Check
from headway.bringup.golden import Golden
from headway.errors import InputError
from headway.hf.tensor_file import read_header
from headway.hub.source import WEIGHTS
from headway.models.registry import attempt


def write_from_golden(expected: Golden, config: dict[str, Any], origin: str, folder: Path) -> None:
    if not expected.weights:
        raise InputError(
            f"the golden outputs are of real weights, and {origin} is checked without any. "
            "Give the model's folder or Hub id, and no --shrink."
        )
    _write_config(golden_file.carry_over(config, expected.full_config, expected.shrunk_config), folder)
    save_file(dict(expected.weights), folder / WEIGHTS)


def write_with_transformers(config: dict[str, Any], origin: str, folder: Path, seed: int) -> Check:
    """Write the shrunk model, and check at full size what shrinking would hide."""
    built = reference.skeleton(config)
    expanded = built.config.get_text_config().to_dict()
    # What the config leaves to defaults is about to be replaced, so the family's are compared first.
    left_out = {
        key: value
        for key, value in expanded.items()
        if key not in shrinking.text_part(config) and type(value) in (int, float)
    }
    bounds = {key: value for key, value in left_out.items() if shrinking.is_bound(key)}
    hidden = bounds | {key: value for key, value in left_out.items() if key in shrinking.USUAL_FIELDS}
    wrong = next((key for key, value in hidden.items() if not _assumes(config, origin, key, value)), None)
    small = shrinking.shrink(shrinking.with_fields(config, {} if wrong else bounds), origin, expanded)
    reference.write_random_weights(small, folder, seed)
    # In the source's own spelling, which transformers has changed.
    _write_config(small, folder)

    ours, theirs = params.count(models.describe(config, origin).params), reference.text_parameters(built)
    if ours != theirs:
        return Check("sizes", False, f"{ours:,} parameters at full size, and transformers has {theirs:,}")
    if wrong:
        detail = f"{wrong} defaults to {hidden[wrong]} in transformers, and not in the family"
        return Check("sizes", False, detail, wrong)
    return Check("sizes", True, f"{ours:,} parameters at full size")


def write_without_reference(config: dict[str, Any], origin: str, folder: Path, seed: int) -> None:
    """Without a reference, the checks of Headway against itself still need a checkpoint."""
    small, random = shrinking.shrink(config, origin), np.random.default_rng(seed)
    described = models.describe(small, origin)
    weights: dict[str, Any] = {
        name: reference.random_like(np.zeros(param.shape, np.float32), random) + (not param.decays)
        for name, param in described.params.items()
    }
    _write_config(small, folder.parent)
    hf.export(weights, described, hub.Source(origin, folder.parent), folder, pretrained=False)


def added_to(expected: Golden, shrunk: hub.Source, config: Mapping[str, Any]) -> Golden:
    """The golden outputs, with all that `write_from_golden` needs."""
    weights = {each.name: each.read() for path in hub.fetch_weights(shrunk) for each in read_header(path)}
    return replace(expected, weights=weights, shrunk_config=hub.read_config(shrunk), full_config=config)


def _assumes(config: dict[str, Any], origin: str, key: str, value: float) -> bool:
    """Whether the family reads the config as if it held this field."""
    try:
        model, fields = attempt(shrinking.with_fields(config, {key: value}), origin, config["model_type"])
    except models.UnsupportedModel:
        return False
    return model == models.describe(config, origin) and not (shrinking.is_bound(key) and fields.problems())


def _write_config(config: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
