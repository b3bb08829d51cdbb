"""Causal self-attention with grouped key and value heads."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from headway import ops, sharding
from headway.layers.layer import Layer, Weights
from headway.layers.linear import Linear
from headway.layers.norm import RMSNorm
from headway.layers.rope import Rope
from headway.layers.scope import Scope
from headway.ops.attention import with_sinks
from headway.params import Constant, Param, Part


@dataclass(frozen=True)
class Attention(Layer):
    name: str
    width: int
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None = None
    # Multiplies the logits. The default is 1 / sqrt(head_size).
    scale: float | None = None
    # How many tokens a query sees, itself included.
    window: int | None = None
    soft_cap: float | None = None
    # A learned logit for each head, which takes probability and gives no value.
    sinks: bool = False
    bias: bool = False
    output_bias: bool = False
    # Before RoPE. A norm of the head's size acts on each head, a larger one on all heads together.
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None
    value_norm: RMSNorm | None = None
    # The key projection serves as the value projection too.
    value_from_key: bool = False
    # A sigmoid gate on the heads' outputs, which checkpoints hold in q_proj, after each head's query.
    output_gate: bool = False
    # The module, if any, in which checkpoints hold the query, key and value projections, in that order.
    fused: str | None = None
    # Keys of `Scope.shared`: this layer leaves its keys and values there, or takes them and makes none.
    lends: str | None = None
    borrows: str | None = None
    output_name: str = "o_proj"
    transposed: bool = False

    knows_axes = True

    def __call__(
        self, weights: Weights, x: Float[Array, "batch length embed"], scope: Scope
    ) -> Float[Array, "batch length embed"]:
        linear = self._projections
        own, x = x, sharding.gather(x, "stream", 1)
        query = self._split_heads(weights, linear["query"](weights, x), self.query_norm, "heads")
        if self.rope:
            query = scope.rotate(self.rope, query)
        key, value = (
            scope.shared[self.borrows] if self.borrows else self._keys_and_values(weights, own, x, scope)
        )
        if self.lends:
            scope.shared[self.lends] = key, value
        mixed = attend(
            scope,
            self.name,
            query,
            key,
            value,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=weights[f"{self.name}.sinks"] if self.sinks else None,
        ).reshape(*x.shape[:2], -1)
        if self.output_gate:
            mixed = mixed * jax.nn.sigmoid(linear["gate"](weights, x))
        return linear["output"](weights, mixed)

    def _keys_and_values(self, weights: Weights, own: Array, x: Array, scope: Scope) -> tuple[Array, Array]:
        # Where each device holds all the key heads' weights, they share the work by tokens instead.
        replicated = self.kv_heads % sharding.size("heads") != 0
        x = own if replicated else x
        key = self._projections["key"](weights, x)
        value = key if self.value_from_key else self._projections["value"](weights, x)
        key = self._split_heads(weights, key, self.key_norm, "kv_heads")
        value = self._split_heads(weights, value, self.value_norm, "kv_heads")
        if replicated:
            key, value = (self._needed_heads(sharding.gather(each, "stream", 1)) for each in (key, value))
        return scope.rotate(self.rope, key) if self.rope else key, value

    def _needed_heads(self, x: Float[Array, "batch length kv_heads head"]) -> Array:
        """The key heads of this device's queries, each as often as it takes for all to serve as many."""
        queries, group = self.heads // sharding.size("heads"), self.heads // self.kv_heads
        served = sharding.index("heads") * queries + np.arange(0, queries, math.gcd(queries, group))
        return jnp.stack(
            [jax.lax.dynamic_index_in_dim(x, head, 2, False) for head in served // group], axis=2
        )

    def _split_heads(self, weights: Weights, x: Array, norm: RMSNorm | None, axis: str) -> Array:
        rows = x.shape[:2]
        if norm and norm.size > x.shape[-1]:
            x = _norm_across_devices(norm, weights, x)
        elif norm:
            x = norm(weights, x.reshape(*rows, -1, norm.size))
        return sharding.place(x.reshape(*rows, -1, self.head_size), "batch", "length", axis, None)

    @cached_property
    def _projections(self) -> dict[str, Linear]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        linear = partial(Linear, transposed=self.transposed, unit=self.head_size)

        def opening(name: str, outputs: int, axis: str, module: str | None, part: Part) -> Linear:
            fused = (f"{self.name}.{module}", part) if module else None
            path = f"{self.name}.{name}"
            return linear(path, self.width, outputs, (axis, "embed"), self.bias, fused)

        sizes = (queries, keys, keys)
        found = {"query": opening("q_proj", queries, "heads", self.fused, Part(0, sizes))}
        if not self.borrows:
            found["key"] = opening("k_proj", keys, "kv_heads", self.fused, Part(1, sizes))
        if not self.borrows and not self.value_from_key:
            found["value"] = opening("v_proj", keys, "kv_heads", self.fused, Part(2, sizes))
        if self.output_gate:
            pair = (self.head_size, self.head_size)
            found["query"] = opening("q_proj", queries, "heads", "q_proj", Part(0, pair, self.heads))
            found["gate"] = opening("gate_proj", queries, "heads", "q_proj", Part(1, pair, self.heads))
        name = f"{self.name}.{self.output_name}"
        found["output"] = linear(name, queries, self.width, ("embed", "heads"), self.output_bias)
        return found

    def parts(self) -> list[Layer]:
        return [*self._projections.values(), *super().parts()]

    def params(self) -> dict[str, Param]:
        sinks = Param((self.heads,), ("heads",), init=Constant(0), decays=False)
        return super().params() | ({f"{self.name}.sinks": sinks} if self.sinks else {})

    def mixing_flops(self, lengths: np.ndarray) -> float:
        return 4.0 * self.heads * self.head_size * visible_pairs(lengths, self.window)

    def kept_values(self, selective: bool) -> float:
        if selective:
            return super().kept_values(selective)
        query_copies = 2 + bool(self.query_norm) + 2 * self.output_gate
        key_copies = 2 + bool(self.key_norm) + bool(self.value_norm)
        return (query_copies * self.heads + key_copies * self.kv_heads) * self.head_size


def _norm_across_devices(norm: RMSNorm, weights: Weights, x: Array) -> Array:
    """This device's part of a norm over all the heads."""
    wide = x.astype(jnp.float32)
    squares = sharding.total(jnp.sum(wide * wide, axis=-1, keepdims=True), "heads")
    wide *= jax.lax.rsqrt(squares / norm.size + norm.epsilon)
    if norm.scaled:
        scale = sharding.own(weights[f"{norm.name}.weight"], "heads", 0).astype(jnp.float32)
        wide *= norm.zero_centered + scale
    return wide.astype(x.dtype)


def visible_pairs(lengths: np.ndarray, window: int | None = None) -> float:
    """How many (query, key) pairs causal attention needs for examples of these lengths."""
    lengths = np.asarray(lengths, np.float64)
    reach = lengths if window is None else np.minimum(lengths, window)
    return float(np.sum(reach * (reach + 1) / 2 + (lengths - reach) * reach))


def attend(
    scope: Scope,
    name: str,
    query: Float[Array, "batch length heads head"],
    key: Float[Array, "batch length kv_heads head"],
    value: Float[Array, "batch length kv_heads value"],
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch length heads value"]:
    """`ops.attention` over whole rows, however `sequence` has split them.

    In decoding it also keeps its keys and values in the scope, under `name`.
    """
    whole = partial(ops.attention, scale=scale, window=window, soft_cap=soft_cap, sinks=sinks)
    if sharding.size("length") > 1:
        # One early stretch of queries and one late one: every device meets as many keys.
        key, value = (sharding.in_order(sharding.gather(each, "length", 1), 1) for each in (key, value))
        stretches = zip(jnp.split(query, 2, axis=1), sharding.stretch_starts(query.shape[1]), strict=True)
        outputs = [
            whole(part, key, value, scope.row_segments, query_offset=start) for part, start in stretches
        ]
        return jnp.concatenate(outputs, axis=1)
    past = scope.state.get(name)
    if scope.slots is None or past is None:
        if scope.slots is not None:
            room = ((0, 0), (0, scope.slots.segments.shape[1] - key.shape[1]), (0, 0), (0, 0))
            scope.state[name] = jnp.pad(key, room), jnp.pad(value, room)
        return whole(query, key, value, scope.segments)
    offset, filled = scope.slots
    keys = jax.lax.dynamic_update_slice_in_dim(past[0], key, offset, axis=1)
    values = jax.lax.dynamic_update_slice_in_dim(past[1], value, offset, axis=1)
    scope.state[name] = keys, values
    output, log_sum_exp = ops.attention_part(
        query,
        keys,
        values,
        scope.segments,
        filled,
        query_offset=offset,
        scale=scale,
        window=window,
        soft_cap=soft_cap,
    )
    return with_sinks(output, log_sum_exp, sinks)
