"""The gated delta rule in plain JAX, with one step for each chunk of tokens."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from headway.ops.elementwise import Activation, activate

CHUNK = 64

Memory = Float[Array, "batch heads key value"]
# Accelerators round a product's inputs by default, which neither an exponent nor an inverse can bear.
_exact_product = partial(jnp.matmul, precision="highest")


@partial(jax.checkpoint, static_argnums=(0, 1))
def convolved(
    activation: Activation,
    sizes: tuple[int, ...],
    inputs: Float[Array, "batch longer channels"],
    kernel: Float[Array, "taps channels"],
    segments: Int[Array, "batch length"],
) -> tuple[Array, Array, Array]:
    """Queries, keys and values. `sizes` are the heads, and the features of a key and of a value."""
    (rows, length), (heads, key_size, value_size), earlier = segments.shape, sizes, len(kernel) - 1
    owners = jnp.pad(segments, ((0, 0), (earlier, 0)), mode="edge")
    wide = jnp.pad(inputs, ((0, 0), (earlier + length - inputs.shape[1], 0), (0, 0))).astype(jnp.float32)
    mixed = jnp.float32(0)
    for tap, factors in enumerate(kernel.astype(jnp.float32)):
        same = owners[:, tap : tap + length] == segments
        mixed += jnp.where(same[..., None], wide[:, tap : tap + length], 0) * factors
    keys = (inputs.shape[2] - heads * value_size) // 2
    query, key, value = jnp.split(activate(mixed, activation), [keys, 2 * keys], axis=-1)

    def unit(x: Array) -> Array:
        x = x.reshape(rows, length, -1, key_size)
        return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)

    results = unit(query) * key_size**-0.5, unit(key), value.reshape(rows, length, heads, -1)
    return jax.tree.map(lambda result: result.astype(inputs.dtype), results)


def in_chunks(
    query: Float[Array, "batch length key_heads key"],
    key: Float[Array, "batch length key_heads key"],
    value: Float[Array, "batch length heads value"],
    rate: Float[Array, "batch length heads"],
    log_decay: Float[Array, "batch length heads"],
    resets: Bool[Array, "batch length"],
    memory: Memory,
) -> tuple[Float[Array, "batch length heads value"], Memory]:
    """The outputs and the last memory, computed in float32."""
    batch, length, key_heads, _ = key.shape
    size = min(CHUNK, length)

    def chunked(x: Array, groups: int = key_heads) -> Array:
        """To [chunks, batch, key_heads, sharers, size, features]. Added tokens leave the memory as it is."""
        x = jnp.pad(x, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
        return x.reshape(batch, -1, size, groups, x.shape[2] // groups, x.shape[3]).transpose(
            1, 0, 3, 4, 2, 5
        )

    query, key = chunked(query), chunked(key)
    within = _within_chunks(
        query,
        key,
        chunked(rate[..., None]),
        chunked(log_decay[..., None]),
        chunked(resets[..., None, None], 1),
    )
    grouped = memory.reshape(batch, key_heads, -1, *memory.shape[2:])
    grouped, output = jax.lax.scan(_advance, grouped, (query, key, chunked(value), *within))
    output = output.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, *value.shape[2:])
    return output[:, :length], grouped.reshape(memory.shape)


@jax.checkpoint
def _within_chunks(
    query: Array, key: Array, rate: Array, log_decay: Array, resets: Array
) -> tuple[Array, ...]:
    """All that does not depend on the memory, for all chunks at once."""
    query, key = query.astype(jnp.float32), key.astype(jnp.float32)
    size = key.shape[-2]
    up_to, before = np.tri(size, dtype=np.float32), np.tri(size, k=-1, dtype=np.float32)
    example = jnp.cumsum(resets, axis=-2)
    # Each span is summed on its own. As a difference of running sums it would lose digits to earlier tokens.
    spans = _exact_product(up_to * log_decay.mT, before)
    # What is left at token i of what token j wrote, and of the memory that the chunk began with.
    left = jnp.exp(spans) * up_to * (example == example.mT)
    left_of_memory = jnp.exp(spans[..., :1] + log_decay[..., :1, :]) * (example == 0)
    # Each token corrects the writes before it too: a triangular system, from errors to writes.
    to_writes = _unit_inverse(rate * (key @ key.mT) * left * before) * rate.mT
    return to_writes, (query @ key.mT) * left, left_of_memory, left[..., -1:, :].mT


@partial(jax.checkpoint, prevent_cse=False)
def _advance(memory: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
    query, key, value, to_writes, to_outputs, left_of_memory, left_at_end = chunk
    query, key = query.astype(jnp.float32), key.astype(jnp.float32)
    writes = to_writes @ (value - left_of_memory * (key @ memory))
    output = left_of_memory * (query @ memory) + to_outputs @ writes
    return left_of_memory[..., -1:, :] * memory + key.mT @ (left_at_end * writes), output.astype(value.dtype)


@jax.custom_jvp
def _unit_inverse(lower: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """The inverse of 1 + a strictly lower triangle, in blocks that double.

    A series of its powers would take as many products, but overflows where keys repeat.
    """
    index = np.arange(lower.shape[-1])
    # The highest bit in which a row and a column differ is the size of the blocks that their entry joins.
    apart = index[:, None] ^ index
    inverse = (apart == 0) - lower * (apart == 1)
    for level in range(1, (len(index) - 1).bit_length()):
        inverse -= _exact_product(inverse, _exact_product(lower * (apart >> level == 1), inverse))
    return inverse


@_unit_inverse.defjvp
def _unit_inverse_change(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_inverse(*primals)
    return inverse, -_exact_product(inverse, _exact_product(tangents[0], inverse))
