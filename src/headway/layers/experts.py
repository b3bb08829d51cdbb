"""Dropless experts: tokens are sorted by expert, and each expert multiplies just its own."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from headway import ops, sharding
from headway.layers.block import Stream
from headway.layers.dispatch import Rows, dispatch
from headway.layers.frozen import multiply, where_it_lies
from headway.layers.layer import Layer, Weights
from headway.layers.linear import PRODUCT, Linear
from headway.layers.routing import Route, Router, on_own_tokens
from headway.layers.scope import Scope
from headway.ops.experts import gated_rows
from headway.params import Constant, Param, Part, Stored

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Clamped:
    """gate * sigmoid(slope * gate) * (up + 1), with the gate held below `limit`, and up within it."""

    slope: float
    limit: float

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.slope * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


@dataclass(frozen=True)
class Experts(Layer):
    """Gated MLPs, of which `router` chooses some for each token. Padding goes to none, and gives zeros."""

    name: str
    router: Router
    hidden: int
    activation: ops.Activation | Clamped = "silu"
    bias: bool = False
    # Checkpoints hold all experts in `gate_up_proj` and `down_proj`, or each apart, in modules of these names.
    apart: tuple[str, str, str] = PROJECTIONS
    # The way that the family's published checkpoints take, and so a new one.
    published_apart: bool = True
    # The stacked tensors are [experts, inputs, outputs], and gate and up alternate.
    interleaved: bool = False

    knows_axes = True

    def __call__(self, weights: Weights, x: Stream, scope: Scope) -> Stream:
        return self.follow(weights, x, self.router.route(weights, x, scope), scope)

    def follow(self, weights: Weights, x: Stream, route: Route, scope: Scope) -> Stream:
        """The sum of the outputs of each token's experts, each multiplied by its share."""
        own = {name: where_it_lies(weights, f"{self.name}.{name}") for name in self._own_params()}
        is_token = sharding.own(scope.segments, "stream", 1)[..., None] != 0
        tokens = x, jnp.where(is_token, route.experts, self.router.experts), route.shares
        output = on_own_tokens(self._mix, tuple(sharding.gather(each, "stream", 1) for each in tokens), own)
        return checkpoint_name(sharding.scatter(output, "stream", 1), PRODUCT)

    def _mix(self, tokens: tuple[Stream, Array, Array], own: Weights) -> Stream:
        flat = (each.reshape(-1, each.shape[-1]) for each in tokens)
        return dispatch(self._multiply, own, self.router.experts, *flat).reshape(tokens[0].shape)

    def _multiply(
        self, own: Weights, rows: Rows, shares: Float[Array, "rows 1"], sizes: Int[Array, " experts"]
    ) -> Rows:
        def bias(name: str) -> Array:
            experts = (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)).sum(axis=1)
            return jnp.asarray(own[f"{name}.bias"]).at[experts].get(mode="fill", fill_value=0)

        def opening(name: str) -> Array:
            product = multiply(rows, own[f"{name}.weight"], sizes)
            if self.bias:
                product = (product + bias(name)).astype(rows.dtype)
            return checkpoint_name(product, PRODUCT)

        # With the shares applied before the last product, the backward pass needs none of its outputs.
        hidden = gated_rows(self.activation, opening("gate_proj"), opening("up_proj"), shares)
        output = multiply(hidden, own["down_proj.weight"], sizes)
        if not self.bias:
            return output
        # The devices that share an expert add up their outputs.
        return (output + shares / sharding.size("mlp") * bias("down_proj")).astype(rows.dtype)

    def _own_params(self) -> dict[str, Param]:
        count, width = self.router.experts, self.router.width
        active = self.router.active / count
        found = {}
        for index, (name, apart) in enumerate(zip(PROJECTIONS, self.apart, strict=True)):
            if name == "down_proj":
                tensor, part, shape, axes = name, None, (width, self.hidden), ("embed", "mlp")
            else:
                part = (
                    Part(index, (1, 1), self.hidden) if self.interleaved else Part(index, (self.hidden,) * 2)
                )
                tensor, shape, axes = "gate_up_proj", (self.hidden, width), ("mlp", "embed")
            ways = (
                Stored(f"{self.name}.{{expert}}.{apart}.weight"),
                Stored(f"{self.name}.{tensor}", self.interleaved, part),
            )
            ways = ways if self.published_apart else ways[::-1]
            found[f"{name}.weight"] = Param((count, *shape), ("expert", *axes), ways, active=active)
            if self.bias:
                stored = Stored(f"{self.name}.{tensor}_bias", part=part and replace(part, axis=-1))
                axis = None if name == "down_proj" else "mlp"
                found[f"{name}.bias"] = Param(
                    (count, shape[0]), ("expert", axis), (stored,), Constant(0), decays=False, active=active
                )
        return found

    def params(self) -> dict[str, Param]:
        return super().params() | {f"{self.name}.{name}": it for name, it in self._own_params().items()}

    def kept_values(self, selective: bool) -> float:
        active, width = self.router.active, self.router.width
        own = 2 * active * self.hidden if selective else active * (width + 3 * self.hidden)
        return own + super().kept_values(selective)


@dataclass(frozen=True)
class Mixture(Layer):
    """Routed experts, plus a shared one that every token takes, through a sigmoid gate if there is one."""

    name: str
    routed: Experts
    shared: Layer | None = None
    shared_gate: Linear | None = None

    knows_axes = True

    def __call__(self, weights: Weights, x: Stream, scope: Scope) -> Stream:
        output = self.routed(weights, x, scope)
        if self.shared is None:
            return output
        shared = self.shared(weights, x, scope)
        if self.shared_gate:
            shared *= jax.nn.sigmoid(self.shared_gate(weights, x))
        return output + shared

    def kept_values(self, selective: bool) -> float:
        return super().kept_values(selective) + (self.routed.router.width if self.shared_gate else 0)
