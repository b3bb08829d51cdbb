"""Which family describes which `model_type`.

A family is a module with `describe(config: Fields) -> Model`. One from outside the package is registered
by an entry point in the group "headway.families", named for its model type, or by its path: through
`register` or HEADWAY_FAMILIES. A file given by its path lists its model types in `MODEL_TYPES`.
"""

import importlib
import importlib.util
import os
import sys
import traceback
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from headway.errors import InputError, Tell
from headway.models.fields import Fields, UnsupportedModel
from headway.models.model import Model

BUILT_IN = {
    "deepseek_v3": "deepseek_v3",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "gemma4": "gemma4",
    "gemma4_text": "gemma4",
    "gpt2": "gpt2",
    "gpt_oss": "gpt_oss",
    "granite": "granite",
    "llama": "llama",
    "ministral": "mistral",
    "mistral": "mistral",
    "mixtral": "mixtral",
    "olmo3": "olmo3",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_moe": "qwen3_moe",
}
# The quantised formats that `hf` widens as it loads them.
WIDENED = ("fp8", "mxfp4")

_registered: dict[str, str] = {}


def known_families() -> dict[str, str]:
    """Each model type, with the module that describes it. An outside family outranks a built-in one."""
    found = {kind: f"headway.models.families.{module}" for kind, module in BUILT_IN.items()}
    found |= {point.name: point.module for point in entry_points(group="headway.families")}
    for path in filter(None, os.environ.get("HEADWAY_FAMILIES", "").split(os.pathsep)):
        found |= _load_file(Path(path).expanduser().resolve())
    return found | _registered


def register(path: str | Path) -> None:
    """Use the family in this Python file, in this process."""
    _registered.update(_load_file(Path(path).expanduser().resolve()))


def describe(config: Mapping[str, Any], origin: str, tell: Tell | None = None) -> Model:
    """The model that a config.json describes. Every field is honoured, known to be inert, or refused."""
    model, fields = attempt(config, origin, config.get("model_type"))
    if problems := fields.problems():
        listed = "".join(f"\n  {name} {problem}." for name, problem in problems.items())
        raise UnsupportedModel(
            f"{origin}: the {model.family} family cannot honour all of this config.{listed}\n"
            "If a field does not change the computation, delete it from a copy of the model's folder. "
            "If it does, `headway model new` starts a family that can honour it.",
            problems,
        )
    if tell:
        if dropouts := fields.dropouts():
            tell(f"Dropout is off, though the config of {origin} has {', '.join(dropouts)}.")
        for notice in fields.notices():
            tell(notice)
    return model


def attempt(config: Mapping[str, Any], origin: str, model_type: Any) -> tuple[Model, Fields]:
    """Read a config as the family of `model_type` would. `Fields.problems` says what was not honoured."""
    families = known_families()
    if not isinstance(model_type, str) or model_type not in families:
        what = (
            f"the model type {model_type!r} is not supported"
            if model_type
            else "its config has no model_type"
        )
        raise UnsupportedModel(
            f"{origin}: {what}. Headway has {', '.join(sorted(families))}. "
            f"`headway model inspect {origin}` names the nearest family and what it lacks.",
            {"model_type": "is unknown"},
        )
    module = families[model_type]
    fields = Fields(config, origin)
    if "quantization_config" in fields:
        quantization = fields.section("quantization_config")
        quantization.inert(*quantization.values)
        if quantization.values and quantization.get("quant_method") not in WIDENED:
            quantization.fail(
                "quant_method", f"Headway reads only {' and '.join(WIDENED)}; use unquantised weights"
            )
    model = importlib.import_module(module).describe(fields)
    return replace(model, family=module.rpartition(".")[2]), fields


@cache
def _load_file(path: Path) -> dict[str, str]:
    name = f"headway_outside_{zlib.crc32(bytes(path)):x}.{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is given as a family, but is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise InputError(
            f"{path}, line {line}: the family fails with {type(error).__name__}: {error}."
        ) from error
    kinds = getattr(module, "MODEL_TYPES", None)
    if not kinds or isinstance(kinds, str) or not hasattr(module, "describe"):
        raise InputError(f"{path} must define MODEL_TYPES, a list of model types, and describe(config).")
    return dict.fromkeys(kinds, name)
