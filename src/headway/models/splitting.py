"""What a layout makes of a model, known without devices: each weight's place, and what is wrong or wasteful."""

import math
from collections.abc import Iterator
from dataclasses import replace

from headway import sharding
from headway.config.sharding import ShardingSettings
from headway.layers import Linear
from headway.models.model import Model
from headway.sharding.placement import DEFAULTS, Placement, in_bytes, is_vector, listed, matches, units
from headway.sharding.table import RULES, Sizes, parts

MUST_DIVIDE = {"heads": "heads", "mlp": "hidden features", "expert": "experts"}


def placements(model: Model, sizes: Sizes, settings: ShardingSettings = DEFAULTS) -> dict[str, Placement]:
    params = model.params
    found = sharding.placements(params, sizes, settings, whole=bool(model.unaware))
    products = _linear_weights(model) if settings.shard_unmatched and not model.unaware else set()
    products -= {param.belongs_to for param in params.values()}
    for name, placement in found.items():
        # A `Linear` multiplies by its own columns. Any other layer has the weight gathered.
        if placement.by_columns and name in products:
            found[name] = replace(placement, seen=(*placement.seen[:-2], ("tensor",), ()))
        elif placement.by_columns:
            found[name] = replace(placement, by_columns=False)
    return {name: found[name] for name in params}


def _linear_weights(model: Model) -> set[str]:
    return {
        f"{model.stack_name(layers)}.{layer.name}.weight"
        for segment in model.segments
        for block, layers in segment.members()
        for layer in block.walk()
        if isinstance(layer, Linear)
    }


def layout_faults(model: Model, sizes: Sizes, teacher: Model | None = None) -> list[str]:
    """Why the model, or a teacher in the same step, cannot be split in this way. Empty if they can."""
    sizes = {name: sizes.get(name, 1) for name in sharding.MESH_AXES}
    faults = list(_own_faults(model, sizes))
    if teacher:
        faults += [f"in the teacher, {fault}" for fault in _own_faults(teacher, sizes)]
        if bool(model.unaware) != bool(teacher.unaware):
            # A step hands whole rows and whole weights to all its blocks, or to none.
            cause = f"{', '.join(model.unaware + teacher.unaware)} did not set knows_axes"
            inside = (axis for axis in ("tensor", "sequence", "expert") if sizes[axis] > 1)
            faults += [f"sharding.{axis} cannot split only one of the two models: {cause}" for axis in inside]
    return list(dict.fromkeys(faults))


def _own_faults(model: Model, sizes: Sizes) -> Iterator[str]:
    if sizes["stage"] > len(model.blocks):
        yield f"sharding.stage = {sizes['stage']} is more than the model's {len(model.blocks)} layers"
    for part in (model.embedding, model.position_embedding, model.layer_inputs):
        # These stand outside the blocks, where nothing can hand them whole tables or rows.
        if part and not vars(type(part)).get("knows_axes"):
            name = type(part).__name__
            for split in (split for split in ("tensor", "sequence") if sizes[split] > 1):
                yield f"sharding.{split} cannot split {name}, which does not set knows_axes"
    if model.unaware:
        return
    for block in dict.fromkeys(model.blocks):
        for param in block.params().values():
            for axis, count in zip(param.axes, units(param), strict=True):
                if axis in MUST_DIVIDE and count % (size := parts(RULES[axis], sizes)):
                    yield f"sharding.{RULES[axis][0]} = {size} does not divide {count:,} {MUST_DIVIDE[axis]}"
        yield from (fault for layer in block.walk() for fault in layer.objections(sizes))


def layout_notes(model: Model, sizes: Sizes, settings: ShardingSettings = DEFAULTS) -> list[str]:
    """What is copied or repeated where one would expect it to be split."""
    params, placed = model.params, placements(model, sizes, settings)

    def copied(axis: str, logical: str) -> dict[str, tuple[int, ...]]:
        return {
            name: it.shape
            for name, it in placed.items()
            if axis in it.copied_over and logical in params[name].axes and not is_vector(params[name])
        }

    notes = []
    undivided = copied("fsdp", "embed")
    if unmatched := {name: it.shape for name, it in placed.items() if it.unmatched and name not in undivided}:
        axis = "tensor" if sizes.get("tensor", 1) > 1 else "fsdp"
        vectors = sum(math.prod(it.shape) for name, it in placed.items() if is_vector(params[name]))
        advice = "" if settings.shard_unmatched else " sharding.shard_unmatched = true splits them."
        notes.append(
            f"No rule splits these weights over {axis}, so its devices each hold a copy: {listed(unmatched)}."
            f"{advice} Norms, biases and other vectors add at most {in_bytes(4 * vectors)}."
        )
    if undivided:
        notes.append(
            f"Warning: sharding.fsdp = {sizes['fsdp']} does not split these weights, which stay whole: "
            f"{listed(undivided)}."
        )
    if shared := copied("tensor", "kv_heads"):
        notes.append(
            f"The key and value heads do not divide by sharding.tensor = {sizes['tensor']}, so its devices each "
            f"hold a copy: {listed(shared)}."
        )
    if pattern := settings.unmatched_filter:
        plain = placements(model, sizes, settings.model_copy(update={"shard_unmatched": False}))
        if not any(it.unmatched and matches(pattern, name) for name, it in plain.items()):
            notes.append(
                f"sharding.unmatched_filter changes nothing: rules cover all that {pattern!r} matches."
            )
    if (stages := sizes.get("stage", 1)) > 1:
        repeats, period = model.pipelined.repeats, len(model.pipelined.period)
        if padding := -repeats % stages * period:
            notes.append(
                f"{repeats * period} of the {len(model.blocks)} layers run in the pipeline, which is padded with "
                f"{padding} skipped one(s) to fill {stages} stages."
            )
    repeated = [f"sharding.{axis}" for axis in ("tensor", "sequence", "expert") if sizes.get(axis, 1) > 1]
    if model.unaware and repeated:
        notes.append(
            f"Warning: {', '.join(model.unaware)} did not set knows_axes, so the blocks get whole rows and whole "
            f"weights. The result is right, but {' and '.join(repeated)} cannot split the work inside them."
        )
    return notes
