"""Tiled attention, which visits only the keys inside each query's example and window."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from headway.native.arguments import attention_workspace
from headway.ops.cpu.calls import Arrays, call, like, on_rows


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attention(options: tuple[float, int, float], *inputs: Array) -> tuple[Array, Array]:
    """The options are the scale, window and soft cap, and the inputs are those of the reference."""

    def local(query: Array, key: Array, value: Array, *places: Array) -> tuple[Arrays, Arrays]:
        heads = query.shape[:3]
        results = [((*heads, value.shape[3]), query.dtype), (heads, jnp.float32)]
        return call("attention", [query, key, value, *places], results, *options), []

    output, log_sum_exp = on_rows(local, inputs)
    return output, log_sum_exp


def _forward(options: tuple[float, int, float], *inputs: Array) -> tuple[tuple[Array, Array], Arrays]:
    outputs = attention(options, *inputs)
    return outputs, (*inputs, *outputs)


def _backward(options: tuple[float, int, float], kept: Arrays, gradients: Arrays) -> tuple[Array | None, ...]:
    def local(query: Array, key: Array, value: Array, *rest: Array) -> tuple[Arrays, Arrays]:
        workspace = attention_workspace(query.shape, key.shape, value.shape), jnp.float32
        results = [like(query), like(key), like(value), workspace]
        return call("attention_gradient", [query, key, value, *rest], results, *options)[:3], []

    return *on_rows(local, [*kept, *gradients]), None, None, None


attention.defvjp(_forward, _backward)
