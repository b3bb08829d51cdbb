"""The sizes to which a batch is padded, so that every device and every microbatch gets an equal part."""

import math

from headway.sharding.table import RULES, Sizes, parts


def rounds(microbatches: int, stages: int) -> tuple[int, int]:
    """How often gradients are accumulated, and how many microbatches fill the pipeline each time.

    Past four for each stage, more of them shorten the idle time little, and their activations all wait.
    """
    most = 4 * stages if stages > 1 else 1
    in_flight = max(count for count in range(1, most + 1) if microbatches % count == 0)
    return microbatches // in_flight, in_flight


def row_multiple(sizes: Sizes, microbatches: int) -> int:
    """The batch is padded with empty rows to a multiple of this."""
    stages = sizes.get("stage", 1)
    count, in_flight = rounds(microbatches, stages)
    return parts(RULES["batch"], sizes) // stages * count * math.lcm(in_flight, stages)


def length_multiple(sizes: Sizes) -> int:
    """A row is padded to a multiple of this: two stretches for each device of `sequence`, cut by `tensor`."""
    sequence, tensor = sizes.get("sequence", 1), sizes.get("tensor", 1)
    return sequence * math.lcm(2, tensor) if sequence > 1 else tensor
