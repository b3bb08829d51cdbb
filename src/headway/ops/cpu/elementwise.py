"""Gated activations and RoPE. Their backward passes need their inputs alone, and no float32 intermediate."""

import functools

import jax
from jax import Array

from headway.native.arguments import GATE_COEFFICIENTS
from headway.ops.cpu.calls import Arrays, call, flat, like, on_rows

# Each activation's kernel, and its options.
GATES = {
    **{name: ("gated", coefficients) for name, coefficients in GATE_COEFFICIENTS.items()},
    "gelu": ("gated_gelu", ()),
}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def gated(activation: str, gate: Array, up: Array) -> Array:
    return _gate("", activation, [gate, up], results=1)[0]


def _gate(suffix: str, activation: str, inputs: Arrays, results: int) -> tuple[Array, ...]:
    kernel, coefficients = GATES[activation]

    def local(*inputs: Array) -> tuple[Arrays, Arrays]:
        rows = [flat(array) for array in inputs]
        outputs = call(kernel + suffix, rows, [like(rows[0])] * results, *coefficients)
        return [output.reshape(inputs[0].shape) for output in outputs], []

    return on_rows(local, inputs)


gated.defvjp(
    lambda activation, *inputs: (gated(activation, *inputs), inputs),
    lambda activation, inputs, d_y: _gate("_gradient", activation, [*inputs, d_y], results=2),
)


@jax.custom_vjp
def rope(x: Array, cos: Array, sin: Array) -> Array:
    return _rotate(1, x, cos, sin)


def _rotate(direction: int, x: Array, cos: Array, sin: Array) -> Array:
    def local(x: Array, cos: Array, sin: Array) -> tuple[Arrays, Arrays]:
        tokens = x.reshape(-1, *x.shape[2:])
        (y,) = call("rope", [tokens, flat(cos), flat(sin)], [like(tokens)], direction)
        return [y.reshape(x.shape)], []

    return on_rows(local, [x, cos, sin])[0]


rope.defvjp(
    lambda x, *angles: (rope(x, *angles), angles),
    lambda angles, d_y: (_rotate(-1, d_y, *angles), None, None),
)
