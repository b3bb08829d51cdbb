"""From the settings to the weights that a run freezes and adapts. No weight is read."""

from dataclasses import replace
from typing import Any

from headway import hub
from headway.config import Config
from headway.errors import InputError
from headway.hf.adapter import Adapter
from headway.hf.export_files import DTYPE_FIELDS
from headway.models import Model, choosing
from headway.models.tuning import Tuning


def tuned(model: Model, source: hub.Source | None, config: Config) -> Model:
    """The model as the run trains it. Without a `source`, its weights are taken to be bfloat16."""
    lora, freeze = config.lora, config.train.freeze
    if not (lora.is_on or freeze):
        return model
    params = choosing.single_params(model)
    aliased = params | {f"{model.head_name}.weight": params[model.head_weight_name]}
    named = choosing.choose("train.freeze", freeze or (), model, params, params)
    adapted: set[str] = set()
    rank, alpha = lora.rank or 0, lora.alpha or 2.0 * (lora.rank or 0)
    if lora.adapter:
        adapted, rank, alpha = Adapter.named(lora.adapter).shape(model)
    elif lora.targets and lora.targets != ["all-linear"]:
        for target in lora.targets:
            found = choosing.choose("lora.targets", [target], model, aliased, choosing.adaptable(model))
            # `mlp` and `layers.8-15` mean their projections, and not a router among them.
            adapted |= (found & choosing.projections(model)) or found
    elif lora.rank:
        adapted = choosing.projections(model)
    if lora.adapter and named & adapted:
        raise InputError(
            f"train.freeze names {min(named & adapted)}, and would drop what lora.adapter has for it. Unset one."
        )
    frozen, adapted = set(params) if lora.is_on else named, adapted - named
    if not adapted and all(name in frozen or not param.trainable for name, param in params.items()):
        raise InputError("train.freeze leaves nothing to train. Name fewer weights.")
    if config.data.initialize_chat_tokens and frozen & {
        f"{model.embedding.name}.weight",
        model.head_weight_name,
    }:
        raise InputError(
            "data.initialize_chat_tokens changes the embedding and the head, which this run freezes. "
            "Unset it and start from an instruction-tuned model, or train those weights."
        )
    return replace(
        model,
        tuning=replace(
            _freezing(model, source, config, frozen), adapted=frozenset(adapted), rank=rank, alpha=alpha
        ),
    )


def all_frozen(model: Model, source: hub.Source | None, config: Config) -> Model:
    """As a step runs a teacher."""
    model = replace(model, tuning=Tuning())
    return replace(model, tuning=_freezing(model, source, config, set(choosing.single_params(model))))


def _freezing(model: Model, source: hub.Source | None, config: Config, names: set[str]) -> Tuning:
    """The tuning that freezes these weights, each named by its own layer, in the type of `precision.frozen`."""
    held = config.precision.frozen
    if held == "int8":
        params = choosing.single_params(model)
        packed = {name for name in names & choosing.projections(model) if params[name].is_rounded}
        return Tuning(frozenset(names), "bfloat16", frozenset(packed))
    if held == "auto":
        is_exact = (
            config.precision.compute != "float32" or not source or _is_bfloat16(hub.read_config(source))
        )
        held = "bfloat16" if is_exact else "float32"
    return Tuning(frozenset(names), held)


def _is_bfloat16(config: dict[str, Any]) -> bool:
    fields = (config.get("text_config") or {}) | config
    return any(fields.get(name) == "bfloat16" for name in DTYPE_FIELDS)
