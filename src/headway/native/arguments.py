"""What a caller must work out for the kernels of csrc/include/headway.h, from JAX and from PyTorch alike."""

import math
from collections.abc import Callable, Sequence

# The kernel "gated" computes x * sigmoid(linear * x + cubic * x^3). These are its two coefficients.
GATE_COEFFICIENTS = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}
# Attention's backward pass cuts each key head's queries into parts, for this many tasks where the rows are long enough.
ATTENTION_TASKS = 32
LEAST_QUERIES_IN_PART = 512
# Each chunk of tokens reads the head twice and updates its gradient, so small chunks are bound by memory.
HEAD_TOKENS_AT_A_TIME = 512

Shape = Sequence[int]
# `min` and `max`. While PyTorch compiles, sizes are symbols, for which it has its own.
Choose = Callable[[int, int], int]


def attention_workspace(
    query: Shape, key: Shape, value: Shape, smaller: Choose = min, larger: Choose = max
) -> Shape:
    """The float32 room in which "attention_gradient" sums each part's gradients of the keys and values."""
    batch, keys, kv_heads, _ = key
    queries = query[1] * query[2] // kv_heads
    parts = smaller(ATTENTION_TASKS // larger(batch * kv_heads, 1), queries // LEAST_QUERIES_IN_PART)
    return batch, kv_heads, larger(parts, 1), keys, _round_up(key[3], 16) + _round_up(value[3], 16)


def head_workspace(tokens: int, vocab: int, smaller: Choose = min) -> Shape:
    """The float32 room in which "head_loss" holds a chunk's logits."""
    # An odd number of cache lines, so that the rows fall into different cache sets.
    return smaller(tokens, HEAD_TOKENS_AT_A_TIME), _round_up(vocab, 32) + 16


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
