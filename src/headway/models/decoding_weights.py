"""A model's weights as decoding reads them. A step reads them all, so their bytes are its time."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from headway.layers import Weights
from headway.models import stack
from headway.models.model import Model
from headway.ops.backend import runs_natively


class LayerWeights(NamedTuple):
    weights: Weights
    place: int | None
    """Where the layer lies in them, if they are still stacked."""

    def own(self) -> Weights:
        if self.place is None:
            return self.weights
        take = partial(jax.lax.dynamic_index_in_dim, index=self.place, keepdims=False)
        return jax.tree.map(take, self.weights)


def outer_weights(model: Model, weights: Weights, dtype: DTypeLike) -> Weights:
    params, head = model.params, stack.head(model, weights).weight
    outer = {name: weight for name, weight in weights.items() if params[name].layers is None}
    return outer | {model.head_weight_name: head.astype(_narrowest(head, dtype))}


def layer_weights(model: Model, weights: Weights, dtype: DTypeLike) -> list[LayerWeights]:
    found: dict[int, LayerWeights] = {}
    for block, layers in (member for segment in model.segments for member in segment.members()):
        stacked = stack.stacked_weights(model, weights, layers)
        own = {layer: LayerWeights(stacked, place) for place, layer in enumerate(layers)}
        if jax.default_backend() == "cpu":
            # Here XLA copies a slice before it multiplies by it. Better once than at each step.
            types = tuple(
                (name, _narrowest(stacked[name], dtype) if param.is_rounded else dtype)
                for name, param in block.params().items()
                if param.decays and hasattr(stacked[name], "astype")
            )
            own = {layer: _unstacked(each, types) for layer, each in own.items()}
        found |= own
    return [found[layer] for layer in range(len(model.blocks))]


def _narrowest(weight: Array, dtype: DTypeLike) -> DTypeLike:
    """Most checkpoints are in bfloat16, which the CPU's kernel widens as it reads: half the bytes, the same sums."""
    if dtype != jnp.float32 or isinstance(weight, Tracer) or not runs_natively("linear", weight):
        return dtype
    return jnp.bfloat16 if _fits_bfloat16(weight) else dtype


@jax.jit
def _fits_bfloat16(weight: Float[Array, "..."]) -> Bool[Array, ""]:
    # By the bits, as XLA may drop a cast there and back.
    return (jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32) << 16).max() == 0


@partial(jax.jit, static_argnames="types")
def _unstacked(layer: LayerWeights, types: tuple[tuple[str, DTypeLike], ...]) -> LayerWeights:
    own = layer.own()
    return LayerWeights({**own, **{name: own[name].astype(dtype) for name, dtype in types}}, None)
