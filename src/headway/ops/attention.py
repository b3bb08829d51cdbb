"""Causal attention inside each example of a packed row."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from headway.ops.backend import accelerated, runs_natively
from headway.ops.cpu import attention as cpu
from headway.ops.reference import attention as reference
from headway.ops.shapes import check_floats, check_integers, check_numbers, check_positive, check_shapes
from headway.ops.varying import varying_alike


def attention(
    query: Float[Array, "batch queries heads head"],
    key: Float[Array, "batch length kv_heads head"],
    value: Float[Array, "batch length kv_heads value"],
    segments: Int[Array, "batch length"],
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    query_offset: int | Int[Array, ""] | None = None,
) -> Float[Array, "batch queries heads value"]:
    """Each token attends to itself and the earlier tokens of its segment. Segment 0 is padding: it gives zeros.

    `scale` defaults to 1 / sqrt(head). `window` counts the token itself. A sink is one more logit in each
    softmax of its head, with no value. With `query_offset`, the queries are one stretch of the row, which
    starts there.
    """
    own = segments
    if isinstance(query_offset, int) and not 0 <= query_offset <= key.shape[1] - query.shape[1]:
        raise ValueError(
            f"attention: with a query_offset of {query_offset}, the queries lie outside the row."
        )
    if query_offset is not None:
        own = jax.lax.dynamic_slice_in_dim(segments, query_offset, query.shape[1], axis=1)
    variant = _check(query, key, value, own, segments, scale, window, soft_cap)
    if sinks is not None:
        check_shapes("attention", query=(query, "batch length heads head"), sinks=(sinks, "heads"))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    options: dict[str, Any] = {"scale": scale, "window": window, "soft_cap": soft_cap}
    stretch = query_offset is not None
    if kernel := accelerated("attention", query, sinks=sinks is not None, stretch=stretch, **variant):
        return kernel(query, key, value, segments.astype(jnp.int32), sinks, query_offset, **options)
    output, log_sum_exp = attention_part(
        query, key, value, own, segments, query_offset=0 if query_offset is None else query_offset, **options
    )
    return with_sinks(output, log_sum_exp, sinks)


def attention_part(
    query: Float[Array, "batch queries heads head"],
    key: Float[Array, "batch keys kv_heads head"],
    value: Float[Array, "batch keys kv_heads value"],
    query_segments: Int[Array, "batch queries"],
    key_segments: Int[Array, "batch keys"],
    *,
    query_offset: int | Int[Array, "*batch"] = 0,
    key_offset: int | Int[Array, "*batch"] = 0,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> tuple[Float[Array, "batch queries heads value"], Float[Array, "batch queries heads"]]:
    """Attention of one stretch of a row to another, for a ring of devices or a cache of keys.

    Query i stands at `query_offset + i` and key j at `key_offset + j`; an offset is one number, or one for
    each row. Returns the output and the float32 log-sum-exp of the logits, by which parts combine. Both have
    gradients. A query that sees no key gets zeros and minus infinity.
    """
    variant = _check(query, key, value, query_segments, key_segments, scale, window, soft_cap)
    offset = jnp.asarray(query_offset - key_offset)
    check_integers("attention", offsets=offset)
    offsets = jnp.broadcast_to(offset.astype(jnp.int32), len(query))
    inputs = query, key, value, query_segments.astype(jnp.int32), key_segments.astype(jnp.int32), offsets
    scale = query.shape[3] ** -0.5 if scale is None else scale
    if kernel := accelerated("attention_part", query, **variant):
        return kernel(*inputs, scale=scale, window=window, soft_cap=soft_cap)
    if runs_natively("attention", query, others=inputs):
        return cpu.attention((scale, window or 0, soft_cap or 0), *varying_alike(*inputs))
    return reference.attention(*inputs, scale=scale, window=window, soft_cap=soft_cap)


def with_sinks(output: Array, log_sum_exp: Array, sinks: Float[Array, " heads"] | None) -> Array:
    """What `attention_part` gave, less the share of the probability that each head's sink takes."""
    if sinks is None:
        return output
    return (output * jax.nn.sigmoid(log_sum_exp - sinks)[..., None]).astype(output.dtype)


def _check(
    query: Array,
    key: Array,
    value: Array,
    query_segments: Array,
    key_segments: Array,
    scale: float | None,
    window: int | None,
    soft_cap: float | None,
) -> dict[str, int]:
    """Raise for a mistaken argument. Return what shapes a kernel."""
    sizes = check_shapes(
        "attention",
        query=(query, "batch queries heads head"),
        key=(key, "batch keys kv_heads head"),
        value=(value, "batch keys kv_heads value"),
        query_segments=(query_segments, "batch queries"),
        key_segments=(key_segments, "batch keys"),
    )
    check_floats("attention", query=query, key=key, value=value)
    check_integers("attention", query_segments=query_segments, key_segments=key_segments)
    check_numbers("attention", scale=scale, window=window, soft_cap=soft_cap)
    if window is not None:
        check_integers("attention", window=np.asarray(window))
    check_positive("attention", window=window, soft_cap=soft_cap, **sizes)
    if sizes["heads"] % sizes["kv_heads"]:
        raise ValueError(
            f"attention: {sizes['heads']} heads cannot share {sizes['kv_heads']} key heads evenly."
        )
    return {
        "head": sizes["head"],
        "value": sizes["value"],
        "group": sizes["heads"] // sizes["kv_heads"],
        "windowed": window is not None,
        "capped": soft_cap is not None,
    }
