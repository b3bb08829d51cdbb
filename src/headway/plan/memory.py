"""The bytes on one device at the peak of a run."""

import math

from headway.config.settings import Remat
from headway.layers.dispatch import SLACK
from headway.native.arguments import HEAD_TOKENS_AT_A_TIME
from headway.ops.accelerators import head as accelerator_head
from headway.ops.on_targets import tokens_at_a_time
from headway.plan.sheets import GIB, Hardware
from headway.plan.work import Pass, Schedule, Work
from headway.sharding.table import Sizes

# Attention's tiles, the batch and the libraries' own buffers.
ACCELERATOR_RUNTIME = GIB // 2
# Python, JAX, the compiled step and the data pipeline of one process.
PROCESS_RUNTIME = int(0.48 * GIB)


def memory_parts(
    work: Work, hardware: Hardware, sizes: Sizes, remat: Remat, schedule: Schedule
) -> dict[str, float]:
    held, on_cpu = work.held(sizes), hardware.platform == "cpu"
    # A loop over microbatches, and one over a pipeline's ticks, each hold a running sum as well.
    gradients = 1 + (schedule.rounds > 1) + (sizes["stage"] > 1)
    # A table that is larger than the head needs its room at another time.
    table = (work.value_bytes + 4 * work.trains_head) * held.largest_table * _gathers_weights(sizes)
    workspace = held.narrowed + max(_head_bytes(work, sizes, schedule.tokens, on_cpu), table)
    if _gathers_weights(sizes):
        # The block in hand with its gradient, and the next one on its way.
        workspace += (2 * work.value_bytes + 4 * work.trained_share) * held.largest_block
    for part in schedule.passes:
        if part.is_padded:
            # The padded copy of the weights, and its gradient.
            workspace += 8 * part.repeats * part.weights / sizes["fsdp"]
    # XLA's CPU compiler keeps a loop's bfloat16 values in float32, and remat needs the loop.
    is_widened = on_cpu and remat != "none"
    # It does the same to frozen weights. Without a loop it copies each layer's out of their stack.
    workspace += on_cpu * _copied(work, sizes) * (4 if is_widened else work.value_bytes)
    kept = sum(part.ticks * part.repeats * _kept(work, part, sizes, remat) for part in schedule.passes)
    for part in schedule.passes:
        # Each tick's input and output, which lie outside the blocks.
        kept += 2 * part.is_pipelined * part.ticks * part.tokens / sizes["tensor"] * work.model.width
    in_hand = max(_in_hand(part, sizes, remat) for part in schedule.passes)
    parts = {
        "weights": 4 * held.trainable + held.frozen_bytes,
        "optimizer": held.update.state_bytes,
        "gradients": 4 * gradients * held.trainable,
        "activations": (4 if is_widened else work.value_bytes) * kept + work.value_bytes * in_hand,
        "workspace": workspace,
        "runtime": PROCESS_RUNTIME / hardware.linked_devices if on_cpu else ACCELERATOR_RUNTIME,
    }
    # The update has the room that the activations have left.
    parts["workspace"] = max(workspace, work.value_bytes * held.update.in_hand - parts["activations"])
    if work.teaching and schedule.teacher:
        parts["teacher"] = _teacher_bytes(work.teaching, sizes, schedule.teacher, on_cpu)
    if on_cpu:
        # Where there is room, a save works from a copy of the state. An accelerator leaves that to its host.
        copy = work.saved_bytes / math.prod(sizes.values())
        parts["checkpoint"] = copy if sum(parts.values()) + copy <= hardware.memory else 0
    return parts


def _teacher_bytes(work: Work, sizes: Sizes, schedule: Schedule, on_cpu: bool) -> float:
    """Its weights, one block's values, and the states that wait for the loss."""
    held = work.held(sizes)
    values = (
        max(_in_hand(part, sizes, "none") for part in schedule.passes) + schedule.tokens * work.model.width
    )
    gathered = (2 * held.largest_block + held.largest_table) * _gathers_weights(sizes)
    return (
        held.frozen_bytes
        + held.narrowed
        + work.value_bytes * (values + gathered + on_cpu * _copied(work, sizes))
    )


def _gathers_weights(sizes: Sizes) -> bool:
    return sizes["fsdp"] * sizes["stage"] > 1


def _copied(work: Work, sizes: Sizes) -> int:
    """The frozen numbers that a CPU copies out of their stacks. One device reads them in place."""
    return work.held(sizes).halved if math.prod(sizes.values()) > 1 else 0


def _kept(work: Work, part: Pass, sizes: Sizes, remat: Remat) -> float:
    """The numbers that one repeat leaves for the backward pass."""
    if remat == "none":
        return _all_values(part, sizes)
    kept: float = part.blocks * work.model.width
    if remat == "selective":
        kept += part.period.products + 2 * part.period.expert_hidden * (_expert_room(sizes) - 1)
    return part.tokens / sizes["tensor"] * kept


def _in_hand(part: Pass, sizes: Sizes, remat: Remat) -> float:
    """The gradients of a block's values, and with remat the values themselves."""
    share = part.period.largest_block / part.period.values if part.period.values else 0
    return (1 if remat == "none" else 2) * share * _all_values(part, sizes)


def _all_values(part: Pass, sizes: Sizes) -> float:
    """All the values of one repeat on a device."""
    # `sequence` gathers the whole row's keys, and `tensor` leaves whole the rows that go to experts.
    period, tensor = part.period, sizes["tensor"]
    copies = period.keys * (sizes["sequence"] - 1) + period.routed * (_expert_room(sizes) * tensor - 1)
    copies += 3 * period.expert_hidden * (_expert_room(sizes) - 1)
    return part.tokens / tensor * (period.values + copies)


def _expert_room(sizes: Sizes) -> int:
    """The rows that a device keeps room for in its experts, as a multiple of an even share."""
    return min(SLACK, sizes["expert"])


def _head_bytes(work: Work, sizes: Sizes, tokens: float, on_cpu: bool) -> float:
    vocab, width = math.ceil(work.model.vocab_size / sizes["tensor"]), work.model.width
    if work.teacher:
        chunk = min(tokens, tokens_at_a_time("cpu" if on_cpu else "accelerator"))
        # Both models' logits, their exponentials, and the gradient. The head's gradient is a running sum.
        return 4 * vocab * (4 * chunk + (1 + on_cpu) * width * work.trains_head)
    if on_cpu:
        return 4 * vocab * (min(tokens, HEAD_TOKENS_AT_A_TIME) + width * work.trains_head)
    return accelerator_head.workspace_bytes(math.ceil(tokens), vocab, width)
