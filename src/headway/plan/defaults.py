"""The settings that follow from the model, before any layout is tried."""

from headway import models
from headway.config import Config
from headway.errors import InputError, Tell
from headway.layers import Precision
from headway.ops.backend import has_fast_bfloat16


def with_model_defaults(
    config: Config,
    model: models.Model,
    tell: Tell,
    fast_bfloat16: bool | None = None,
    teacher: models.Model | None = None,
) -> Config:
    """Settle the precision, and keep a row that nobody chose within the model's length, and any teacher's.

    `fast_bfloat16` is for hardware other than this machine's.
    """
    length = _row_length(config, model, str(config.model.source), "model", tell)
    if teacher:
        length = min(
            length, _row_length(config, teacher, f"the teacher {config.distill.teacher}", "teacher", tell)
        )
    compute = config.precision.compute
    if compute == "auto":
        is_fast = has_fast_bfloat16() if fast_bfloat16 is None else fast_bfloat16
        compute = "bfloat16" if is_fast else "float32"
    config = config.replace({"data.seq_len": length, "precision.compute": compute})
    if config.lora.rank and not config.lora.alpha:
        config = config.replace({"lora.alpha": 2 * config.lora.rank})
    if compute in ("fp8", "int8"):
        tell(_describe_products(model, precision_of(config)))
    return config


def _row_length(config: Config, model: models.Model, name: str, role: str, tell: Tell) -> int:
    length, limit = config.data.seq_len, model.max_length
    if not limit or length <= limit:
        return length
    if "seq_len" not in config.data.model_fields_set:
        return limit
    if model.length_limit:
        raise InputError(
            f"data.seq_len = {length}, and {name} has only {limit} positions. Set data.seq_len to {limit} or less."
        )
    tell(f"Warning: data.seq_len = {length} is past the {limit} positions that the {role} was made for.")
    return length


def precision_of(config: Config) -> Precision:
    """Once `with_model_defaults` has settled it."""
    return Precision(**config.precision.model_dump(exclude={"frozen"}))


def _describe_products(model: models.Model, precision: Precision) -> str:
    narrow: dict[str, None] = {}
    wide: dict[str, None] = {}
    share = {True: 0.0, False: float(model.vocab_size * model.width)}
    for name, param in model.params.items():
        if param.narrows or (param.decays and param.layers and not param.belongs_to):
            own = model.name_in_block(name, param)
            (narrow if param.narrows else wide)[own.removesuffix(".weight")] = None
            share[param.narrows] += param.size * param.active
    return (
        f"Products in {precision.compute}: {', '.join(narrow)} ({share[True] / sum(share.values()):.0%} of the work "
        f"with weights). Not in eight bits: {', '.join([*wide, 'the head'])} and attention itself."
    )
