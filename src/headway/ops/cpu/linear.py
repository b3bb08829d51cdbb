"""Products with weights. The kernel casts and transposes a weight one cached block at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from headway.ops.cpu.calls import Arrays, call, flat, like, on_rows


@jax.custom_vjp
def linear(x: Array, weight: Array) -> Array:
    def local(x: Array, weight: Array) -> tuple[Arrays, Arrays]:
        y = _multiply(flat(x), weight[None], _one_group(x))
        return [y.reshape(*x.shape[:-1], -1)], []

    return on_rows(local, [x], weight)[0]


def _narrowed(weight: Array, x: Array) -> Array:
    """XLA copies a layer's weight out of its stack, and holds it between the passes. A cast halves that copy."""
    return weight.astype(x.dtype) if x.dtype.itemsize < weight.dtype.itemsize else weight


def _linear_backward(kept: tuple[Array, Array], d_y: Array) -> tuple[Array, ...]:
    def local(d_y: Array, x: Array, narrowed: Array) -> tuple[Arrays, Arrays]:
        sizes = _one_group(x)
        d_x, d_weight = _differentiate(flat(d_y), flat(x), narrowed[None], sizes, sizes, weight.dtype)
        return [d_x.reshape(x.shape)], [d_weight[0]]

    x, weight = kept
    return on_rows(local, [d_y, x], _narrowed(weight, x))


linear.defvjp(lambda x, weight: (linear(x, _narrowed(weight, x)), (x, weight)), _linear_backward)


@jax.custom_vjp
def grouped_linear(x: Array, weight: Array, sizes: Array) -> Array:
    return _multiply(x, weight, sizes)


def _grouped_backward(kept: Arrays, d_y: Array) -> tuple[Array, Array, None]:
    x, weight, sizes = kept
    return *_differentiate(d_y, x, weight, sizes, sizes, weight.dtype), None


grouped_linear.defvjp(lambda *inputs: (grouped_linear(*inputs), inputs), _grouped_backward)


@jax.custom_vjp
def linear_in_stack(x: Array, weight: Array, stack: Array, layer: Array, sizes: Array) -> Array:
    """`weight` is `stack[layer]`, whose matrices have `sizes` rows. It is never read, and gets the gradient."""
    return _multiply(flat(x), *_as_groups(stack, layer, sizes)).reshape(*x.shape[:-1], -1)


def _in_stack_backward(kept: Arrays, d_y: Array) -> tuple[Array | None, ...]:
    x, stack, layer, sizes = kept
    d_x, d_weight = _differentiate(flat(d_y), flat(x), *_as_groups(stack, layer, sizes), sizes, stack.dtype)
    return d_x.reshape(x.shape), d_weight.reshape(stack.shape[1:]), None, None, None


linear_in_stack.defvjp(
    lambda x, weight, *place: (linear_in_stack(x, weight, *place), (x, *place)), _in_stack_backward
)


def _as_groups(stack: Array, layer: Array, sizes: Array) -> tuple[Array, Array]:
    """All the stack's matrices, and their rows: none for those of other layers."""
    is_own = np.arange(len(stack))[:, None] == layer
    return stack.reshape(-1, *stack.shape[-2:]), jnp.where(is_own, sizes, 0).ravel()


def _one_group(x: Array) -> Array:
    return jnp.full(1, x.size // x.shape[-1], jnp.int32)


def _multiply(x: Array, weight: Array, sizes: Array) -> Array:
    return call("linear", [x, weight, sizes], [((len(x), weight.shape[1]), x.dtype)])[0]


def _differentiate(
    d_y: Array, x: Array, weight: Array, sizes: Array, d_weight_sizes: Array, d_weight_type: DTypeLike
) -> tuple[Array, Array]:
    """Two calls, so that XLA drops the second where the weight is frozen."""
    (d_x,) = call("linear_input_gradient", [d_y, weight, sizes], [like(x)])
    shape = len(d_weight_sizes), *weight.shape[1:]
    (d_weight,) = call("linear_weight_gradient", [d_y, x, d_weight_sizes], [(shape, d_weight_type)])
    return d_x, d_weight
