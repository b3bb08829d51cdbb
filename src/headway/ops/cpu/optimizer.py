"""The optimiser's passes. They take a gradient in pieces that lie apart, such as one for each layer."""

import jax.numpy as jnp
from jax import Array

from headway.ops.cpu.calls import Arrays, call, like

Options = tuple[float, float, float, float]  # beta1, beta2, epsilon and the weight decay.
Stepped = tuple[Array, Array, Array]  # A weight and its two moments.


def norm(pieces: Arrays) -> Array:
    return jnp.sqrt(call("sum_of_squares", pieces, [((), jnp.float32)])[0])


def adamw(options: Options, before: Stepped, schedule: Array, pieces: Arrays) -> Stepped:
    operands, in_place = [*before, schedule, *pieces], {0: 0, 1: 1, 2: 2}
    weight, mean, variance = call(
        "adamw_in_pieces", operands, [*map(like, before)], *options, aliases=in_place
    )
    return weight, mean, variance
