"""The meshes on which a model can run."""

import math
from collections.abc import Iterator
from functools import cache

from headway.plan.sheets import Hardware
from headway.plan.work import Work
from headway.sharding import MESH_AXES
from headway.sharding.table import Sizes

# These can be at odds with a model's sizes. `data` and `fsdp` take any.
PARTICULAR = ("tensor", "expert", "sequence", "stage")
# Below this many tokens of a row, a device spends longer on gathering keys than it saves.
LEAST_STRETCH = 2048


def meshes(work: Work, hardware: Hardware, count: int, given: Sizes) -> list[Sizes]:
    """Those with the given sizes. One with an axis that is larger than is useful is listed only if all have one."""
    most = {
        "tensor": hardware.linked_devices,
        "expert": count if work.has_experts else 1,
        "sequence": max(1, work.length // LEAST_STRETCH),
        "stage": work.model.pipelined.repeats,
    }
    if hardware.platform == "cpu":
        # A process's devices share its cores and its memory, so all that they can gain is one copy of the state.
        processes = max(1, count // hardware.linked_devices)
        most = {
            axis: min(size, processes) for axis, size in (most | {"data": count, "tensor": count}).items()
        }
    return list(_valid(work, count, given, most)) or list(_valid(work, count, given, {}))


def nearest_sizes(work: Work, count: int, given: Sizes) -> list[Sizes]:
    """Other sizes for the given axes that can be laid on the devices: those that change least come first."""
    options = dict.fromkeys(tuple(mesh[axis] for axis in given) for mesh in _valid(work, count, {}, {}))

    def distance(sizes: tuple[int, ...]) -> tuple[int, float]:
        changes = [abs(math.log(new / old)) for new, old in zip(sizes, given.values(), strict=True)]
        return sum(map(bool, changes)), sum(changes)

    return [dict(zip(given, sizes, strict=True)) for sizes in sorted(options, key=distance)]


def _valid(work: Work, count: int, given: Sizes, most: Sizes) -> Iterator[Sizes]:
    def extend(sizes: dict[str, int], axes: tuple[str, ...], left: int) -> Iterator[Sizes]:
        if not axes:
            if not work.rule_faults(sizes):
                yield sizes
            return
        axis, later = axes[0], axes[1:]
        for size in divisors(left) if later else [left]:
            is_wanted = size == given[axis] if axis in given else size <= most.get(axis, size)
            more = sizes | {axis: size}
            if is_wanted and not (size > 1 and axis in PARTICULAR and work.layout_faults(more)):
                yield from extend(more, later, left // size)

    return extend(dict.fromkeys(MESH_AXES, 1), (*PARTICULAR, "fsdp", "data"), count)


@cache
def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
