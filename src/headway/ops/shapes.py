"""Checks of an op's arguments, made while tracing so that a mistake is a Python error."""

import jax
import jax.numpy as jnp
import numpy as np

from headway.native.dimensions import sizes_by_name


def check_shapes(op: str, **arguments: tuple[jax.Array, str]) -> dict[str, int]:
    """Check each array against its dimension names, and return the size of each name."""
    return sizes_by_name(op, **{name: (array.shape, pattern) for name, (array, pattern) in arguments.items()})


def check_floats(op: str, **arrays: jax.Array) -> None:
    """The arrays must all have the same floating-point type."""
    types = {array.dtype for array in arrays.values()}
    if len(types) > 1 or not jnp.issubdtype(types.pop(), jnp.floating):
        found = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
        raise TypeError(f"{op}: {', '.join(arrays)} must be of one floating-point type, but {found}.")


def check_integers(op: str, **arrays: jax.Array | np.ndarray) -> None:
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{op}: {name} must hold integers, not {array.dtype}.")


def check_numbers(op: str, **options: float | None) -> None:
    """These are compiled into the kernels."""
    for name, value in options.items():
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{op}: {name} must be a Python number, not a traced array.")


def check_positive(op: str, **options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise ValueError(f"{op}: {name} must be positive or None, not {value}.")
