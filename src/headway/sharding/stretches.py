"""The order of tokens under `sequence`.

A row is cut into two stretches for each device, and device i of n holds stretches i and 2n - 1 - i. Under a
causal mask, an early stretch and a late one are the same work for every device.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from headway.sharding.collectives import index, own, size


def stretch_starts(own_length: int) -> tuple[Array | int, Array | int]:
    """Where in the row this device's two stretches begin."""
    stretch, device = own_length // 2, index("length")
    return device * stretch, (2 * size("length") - 1 - device) * stretch


def own_stretches(x: Array, dim: int) -> Array:
    """This device's part of whole rows."""
    return own(balanced(x, dim), "length", dim)


def balanced(x: Array, dim: int) -> Array:
    """Whole rows, in the order of the devices that hold their stretches."""
    return _reordered(x, dim, _by_device())


def in_order(x: Array, dim: int) -> Array:
    """Whole rows that were joined from the devices' parts, in their own order again."""
    return _reordered(x, dim, np.argsort(_by_device()))


def _by_device() -> np.ndarray:
    early = np.arange(size("length"))
    return np.column_stack([early, 2 * len(early) - 1 - early]).ravel()


def _reordered(x: Array, dim: int, order: np.ndarray) -> Array:
    if size("length") == 1:
        return x
    stretches = jnp.split(x, len(order), dim)
    return jax.lax.concatenate([stretches[number] for number in order], dim % x.ndim)
