"""Records that stand for a weight: frozen in eight bits, left in its stack, or with a low-rank adapter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway import ops
from headway.ops.cpu.linear import linear_in_stack
from headway.ops.varying import varying_alike

# After a matrix's name, the name of its `InStack`. A layer that reads the matrix itself still finds an array.
IN_STACK = ".in_stack"


class Packed(NamedTuple):
    """Held in eight bits, and multiplied in the activations' type."""

    weight: ops.Quantized


class InStack(NamedTuple):
    """A layer's matrix, which the CPU's kernel reads where it lies. XLA would first copy it out."""

    stack: Float[Array, "layers *experts outputs inputs"]
    layer: Int[Array, ""]
    # The same matrix apart, which takes the gradient.
    weight: Float[Array, "*experts outputs inputs"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
    """Stands for base + scale * up @ down."""

    base: Any
    down: Float[Array, "*stack rank inputs"]
    up: Float[Array, "*stack outputs rank"]
    scale: float = field(metadata={"static": True})


def multiply(x: Array, weight: Any, sizes: Int[Array, " groups"] | None = None) -> Array:
    """`ops.linear`, or with `sizes` `ops.grouped_linear`, for these records too."""
    product: Callable = ops.linear if sizes is None else partial(ops.grouped_linear, group_sizes=sizes)
    if isinstance(weight, Adapted):
        low = product(x, weight.down) * jnp.asarray(weight.scale, x.dtype)
        return multiply(x, weight.base, sizes) + product(low, weight.up)
    if isinstance(weight, Packed):
        # Or every layer's widened weight would wait for the backward pass.
        return jax.checkpoint(lambda x, held: product(x, held.dequantize(x.dtype)))(x, weight.weight)
    if isinstance(weight, InStack):
        sizes = jnp.asarray([x.size // x.shape[-1]] if sizes is None else sizes, jnp.int32)
        return linear_in_stack(*varying_alike(x, weight.weight, weight.stack, weight.layer, sizes))
    return product(x, weight)


def where_it_lies(weights: Mapping[str, Any], name: str) -> Any:
    """That weight, in its stack if it has one and no layer has changed it on the way here."""
    weight, place = weights[name], weights.get(name + IN_STACK)
    if place is None or place.weight is not base_of(weight):
        return weight
    return replace(weight, base=place) if isinstance(weight, Adapted) else place


def base_of(weight: Any) -> Any:
    return weight.base if isinstance(weight, Adapted) else weight


def as_array(weight: Any) -> Array:
    """The matrix that a record stands for, where no product will do."""
    if isinstance(weight, Adapted):
        return as_array(weight.base) + weight.scale * jnp.matmul(weight.up, weight.down, precision="highest")
    if isinstance(weight, Packed):
        return as_array(weight.weight)
    if isinstance(weight, ops.Fp8Weight | ops.Int8Weight):
        return weight.array
    return weight.dequantize() if isinstance(weight, ops.Quantized) else weight
