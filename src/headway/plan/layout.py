"""Rank the meshes, remat policies and microbatch counts that the settings leave open."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headway import sharding
from headway.config.settings import Remat
from headway.plan.memory import memory_parts
from headway.plan.meshes import divisors, meshes
from headway.plan.sheets import Hardware
from headway.plan.timing import FITTED, Constants, Timer
from headway.plan.work import Work
from headway.sharding.table import Sizes

# A CPU's GEMMs are at full speed by this many tokens, so a larger microbatch only costs memory.
CPU_MICROBATCH_TOKENS = 4096
# Where most weights are frozen, a further microbatch has few gradients to add up, so fewer tokens will do.
FROZEN_MICROBATCH_TOKENS = 1024


@dataclass(frozen=True)
class Layout:
    mesh_sizes: Sizes
    remat: Remat
    microbatches: int
    rows: int
    """The batch, with the empty rows that make it divide."""
    fits: bool
    memory_parts: dict[str, float]
    """Bytes on each device."""
    time_parts: dict[str, float]
    """Seconds of a step."""
    time_bound: str

    @property
    def memory(self) -> int:
        return round(sum(self.memory_parts.values()))

    @property
    def seconds(self) -> float:
        """Rounded, so that layouts which wait for the same traffic tie."""
        return float(f"{sum(self.time_parts.values()):.10g}")

    @property
    def saves_in_place(self) -> bool:
        return self.memory_parts.get("checkpoint") == 0

    @property
    def settings(self) -> dict[str, Any]:
        sizes = {f"sharding.{axis}": size for axis, size in self.mesh_sizes.items()}
        return sizes | {"train.remat": self.remat, "train.microbatches": self.microbatches}

    def describe(self) -> str:
        sizes = self.mesh_sizes
        axes = [axis for axis in sizes if sizes[axis] > 1 or axis in ("data", "fsdp")]
        mesh = " x ".join(f"{axis} {sizes[axis]}" for axis in axes)
        return f"{mesh}, remat {self.remat}, {self.microbatches} microbatch{'es' * (self.microbatches > 1)}"


def rank(
    work: Work, hardware: Hardware, count: int, given: Sizes, constants: Constants = FITTED
) -> list[Layout]:
    """Each mesh with each policy, at its best microbatch count: those that fit by speed, then the rest by memory."""
    layouts = [
        layout
        for sizes in meshes(work, hardware, count, given)
        for layout in _on_mesh(work, hardware, sizes, constants)
    ]
    return sorted(layouts, key=_cost)


def can_fit(work: Work, hardware: Hardware, count: int, given: Sizes) -> bool:
    """As `rank(...)[0].fits`, but sooner."""
    remat = _policies(work, hardware)[-1]
    for sizes in meshes(work, hardware, count, given):
        for microbatches, rows in _splits(work, hardware, sizes):
            parts = memory_parts(work, hardware, sizes, remat, work.schedule(sizes, microbatches, rows))
            if sum(parts.values()) <= hardware.memory:
                return True
    return False


def _cost(layout: Layout) -> tuple[float, ...]:
    if not layout.fits:
        return 1, layout.memory, layout.seconds
    # Remat that hides behind traffic is free only if the links are as slow as expected.
    return 0, layout.seconds, layout.time_parts.get("remat", 0), layout.memory


def _on_mesh(work: Work, hardware: Hardware, sizes: Sizes, constants: Constants) -> Iterator[Layout]:
    timer, limit = Timer(work, hardware, sizes, constants), hardware.memory
    splits = [(*split, work.schedule(sizes, *split)) for split in _splits(work, hardware, sizes)]
    for remat in _policies(work, hardware):
        tried = []
        for microbatches, rows, schedule in splits:
            parts = memory_parts(work, hardware, sizes, remat, schedule)
            tried.append((sum(parts.values()), microbatches, rows, schedule, parts))
            # Only a pipeline gains speed from more microbatches.
            if tried[-1][0] <= limit and sizes["stage"] == 1:
                break
        fitting = [each for each in tried if each[0] <= limit] or [min(tried, key=lambda each: each[0])]
        layouts = (
            Layout(
                sizes, remat, microbatches, rows, total <= limit, parts, *timer.seconds(remat, schedule, rows)
            )
            for total, microbatches, rows, schedule, parts in fitting
        )
        yield min(layouts, key=_cost)


def _policies(work: Work, hardware: Hardware) -> tuple[Remat, ...]:
    if (remat := work.config.train.remat) != "auto":
        return (remat,)
    # On a CPU, selective remat keeps its bfloat16 products in float32, which takes more room than no remat does.
    is_futile = hardware.platform == "cpu" and work.value_bytes == 2
    return ("none", "full") if is_futile else ("none", "selective", "full")


def _splits(work: Work, hardware: Hardware, sizes: Sizes) -> list[tuple[int, int]]:
    """Microbatch counts, fewest first, each with the rows that it needs."""
    if (given := work.config.train.microbatches) != "auto":
        counts = [given]
    else:
        rows = math.ceil(work.batch / (sizes["data"] * sizes["fsdp"] * sizes["expert"]))
        counts = divisors(math.ceil(rows / sizes["stage"]) * sizes["stage"])
        if hardware.platform == "cpu":
            most = CPU_MICROBATCH_TOKENS if work.trained_share > 0.25 else FROZEN_MICROBATCH_TOKENS
            enough = rows * work.length / sizes["sequence"] / most
            counts = [count for count in counts if count >= enough] or counts[-1:]
    multiples = {count: sharding.row_multiple(sizes, count) for count in counts}
    return [(count, math.ceil(work.batch / multiple) * multiple) for count, multiple in multiples.items()]
