"""What lies around the experts' products, on one device's rows."""

import functools

import jax
from jax import Array

from headway.native.arguments import GATE_COEFFICIENTS
from headway.ops.cpu.calls import Arrays, call, like


def sum_rows(x: Array, places: Array) -> Array:
    return call("sum_rows", [x, places], [((len(places), x.shape[1]), x.dtype)])[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def gated_rows(activation: str, gate: Array, up: Array, shares: Array) -> Array:
    return call("gated_rows", [gate, up, shares], [like(gate)], *GATE_COEFFICIENTS[activation])[0]


def _gated_rows_backward(activation: str, inputs: Arrays, d_y: Array) -> tuple[Array, ...]:
    results = [like(each) for each in inputs]
    return tuple(call("gated_rows_gradient", [*inputs, d_y], results, *GATE_COEFFICIENTS[activation]))


gated_rows.defvjp(lambda activation, *inputs: (gated_rows(activation, *inputs), inputs), _gated_rows_backward)
