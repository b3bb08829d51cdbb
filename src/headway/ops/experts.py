"""What lies around the experts' products, on one device's rows. `layers.Experts` is its public form.

XLA's CPU compiler would make a float32 copy of each bfloat16 operand and result here.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway.native.arguments import GATE_COEFFICIENTS
from headway.ops.backend import runs_natively
from headway.ops.cpu import experts as cpu
from headway.ops.elementwise import Activation, gated
from headway.ops.varying import varying_alike

Hidden = Float[Array, "rows hidden"]
Gate = Activation | Callable[[Array, Array], Array]


def take_rows(x: Float[Array, "rows width"], places: Int[Array, " taken"]) -> Float[Array, "taken width"]:
    """`x[places]`, with no gradient."""
    if runs_natively("experts", x, others=places):
        return cpu.sum_rows(x, places.astype(jnp.int32)[:, None])
    return x.at[places].get(mode="promise_in_bounds")


def sum_rows(x: Float[Array, "rows width"], places: Int[Array, "sums terms"]) -> Float[Array, "sums width"]:
    """`x[places].sum(axis=1)` in float32, with no gradient. A place outside the rows adds nothing."""
    if runs_natively("experts", x, others=places):
        return cpu.sum_rows(x, places.astype(jnp.int32))
    rows = (x.at[column].get(mode="fill", fill_value=0, wrap_negative_indices=False) for column in places.T)
    return sum((each.astype(jnp.float32) for each in rows), jnp.float32(0)).astype(x.dtype)


def gated_rows(form: Gate, gate: Hidden, up: Hidden, shares: Float[Array, "rows 1"]) -> Hidden:
    """Each row's gated activation times its share, rounded once."""
    if form in GATE_COEFFICIENTS and runs_natively("experts", gate, up, others=shares):
        return cpu.gated_rows(form, *varying_alike(gate, up, shares[:, 0].astype(jnp.float32)))
    return _gated_rows(form, gate, up, shares)


@functools.partial(jax.checkpoint, static_argnums=0)
def _gated_rows(form: Gate, gate: Array, up: Array, shares: Array) -> Array:
    wide = gate.astype(jnp.float32), up.astype(jnp.float32)
    hidden = gated(*wide, form) if isinstance(form, str) else form(*wide)
    return (hidden * shares).astype(gate.dtype)
