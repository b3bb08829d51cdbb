"""What to change where a job does not fit, or its mesh cannot be made."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from headway.config import Config
from headway.errors import InputError
from headway.models.tuning import UNTUNED
from headway.plan.layout import can_fit, rank
from headway.plan.meshes import nearest_sizes
from headway.plan.sheets import NAMES, Hardware, data_sheet
from headway.plan.tuning import all_frozen, tuned
from headway.plan.work import Work
from headway.sharding import MESH_AXES
from headway.sharding.table import describe

MOST_DEVICES = 2**16
SHORTEST_ROW = 128
SUGGESTIONS = 3
USUAL_RANK = 16


def mesh_error(work: Work, hardware: Hardware, count: int) -> InputError:
    """For sizes with which no mesh works."""
    given = work.config.sharding.sizes
    product = math.prod(given.values())
    least = dict.fromkeys(MESH_AXES, 1) | given
    causes = work.layout_faults(least) + work.rule_faults(least)
    if count % product or (product != count and len(given) == len(MESH_AXES)):
        verb = "is not" if len(given) == len(MESH_AXES) else "does not divide"
        causes.insert(0, f"{' x '.join(map(str, given.values()))} {verb} {count}")
    causes = causes or [f"the other axes cannot split this model {count // product} ways"]
    asked = " and ".join(f"sharding.{axis} = {size}" for axis, size in given.items())
    if not (options := nearest_sizes(work, count, given)[: 4 * SUGGESTIONS]):
        return InputError(
            f"sharding.rules cannot be kept on any mesh of {count} devices: on each, a weight does not divide. "
            "Split other dimensions, or remove a rule."
        )
    options = [sizes for sizes in options if can_fit(work, hardware, count, sizes)] or options
    lines = []
    for sizes in options[:SUGGESTIONS]:
        best = rank(work, hardware, count, sizes)[0]
        changes = " ".join(
            f"--set sharding.{axis}={size}" for axis, size in sizes.items() if size != given[axis]
        )
        lines.append(
            f"  {changes}  ({describe(best.mesh_sizes)}{'' if best.fits else '; too little memory'})"
        )
    return InputError(
        f"{asked} cannot be laid on {count} device(s): {'; '.join(cause.rstrip('.') for cause in causes)}. "
        "Leave the sizes to the planner, or take one of the nearest layouts that work:\n" + "\n".join(lines)
    )


def what_would_fit(work: Work, hardware: Hardware, count: int) -> list[str]:
    """Changes of which each is enough alone. With any other rows or devices, the planner chooses the layout."""
    config, model = work.config, work.model
    unset = Config().flat()
    keys = [*(f"sharding.{axis}" for axis in MESH_AXES), "train.remat", "train.microbatches"]
    fixed = [key for key in keys if config.flat()[key] != unset[key]]
    free = Work(model, config.replace({key: unset[key] for key in fixed}), work.teacher)
    if fixed and can_fit(free, hardware, count, {}):
        return [f"{rank(free, hardware, count, {})[0].describe()}: leave {', '.join(fixed)} to the planner"]

    # The state, split evenly, is a floor.
    fewest = work.state_bytes / hardware.memory
    found = [*_other_counts(free, hardware, count, fewest)]
    if count >= fewest:
        found += _smaller_steps(free, hardware, count)
    found += _with_lora(free, hardware, count)
    larger = (it for it in map(data_sheet, NAMES) if it.memory > max(1, fewest / count) * hardware.memory)
    if others := [sheet.name for sheet in larger if can_fit(free, sheet, count, {})]:
        found.append(f"{count:,} x {' or '.join(others)}")
    return found or ["only a smaller model"]


def _with_lora(work: Work, hardware: Hardware, count: int) -> list[str]:
    config = work.config
    is_decided = config.lora.adapter or config.train.freeze
    if is_decided or config.model.init == "random" or config.data.initialize_chat_tokens:
        return []
    lora: dict[str, Any] = {} if config.lora.rank else {"lora.rank": USUAL_RANK}
    packed = [] if config.precision.compute == "fp8" else [lora | {"precision.frozen": "int8"}]
    for changes in filter(None, [lora, *packed]):
        adapted = config.replace(changes)
        teacher = work.teacher and all_frozen(work.teacher, None, adapted)
        if can_fit(
            Work(tuned(replace(work.model, tuning=UNTUNED), None, adapted), adapted, teacher),
            hardware,
            count,
            {},
        ):
            settings = " and ".join(f"{key} = {json.dumps(value)}" for key, value in changes.items())
            return [f"LoRA, with {settings}" if lora else settings]
    return []


def _other_counts(work: Work, hardware: Hardware, count: int, fewest: float) -> Iterator[str]:
    powers = [2**power for power in range(MOST_DEVICES.bit_length())]
    if hardware.platform == "cpu":
        # A CPU's devices share its memory, so more of them have to be more machines.
        counts = {hardware.linked_devices * it: f"{it:,} machines like this one" for it in powers}
    else:
        counts = {it: f"{it:,} devices" for it in powers}
        fewer = max(it for it in powers if it <= count)
        if fewest <= fewer < count and can_fit(work, hardware, fewer, {}):
            yield f"{fewer:,} of the {count:,} devices, a count that divides the model's sizes"
    more = (it for it in counts if it > max(count, fewest))
    if enough := next((it for it in more if can_fit(work, hardware, it, {})), None):
        yield counts[enough]


def _smaller_steps(work: Work, hardware: Hardware, count: int) -> Iterator[str]:
    """Shorter rows; or a batch so small that it needs no running sum of the gradients."""
    for key, size, least in (
        ("data.seq_len", work.length, SHORTEST_ROW),
        ("train.batch_size", work.batch, count),
    ):
        while (size := size // 2) >= least:
            if can_fit(Work(work.model, work.config.replace({key: size}), work.teacher), hardware, count, {}):
                yield f"{key} = {size}"
                break
