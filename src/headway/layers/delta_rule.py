"""The gated delta rule: each head keeps a matrix that maps keys to values, in place of a cache of both.

For each token the matrix decays, moves by `rate` towards giving the token's value for its key, and is read
with its query. It starts from zero at each example. So a row cannot be split, and devices that hold parts of
it exchange their length for heads.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from headway import ops, sharding
from headway.layers.block import Stream
from headway.layers.layer import Layer, Weights
from headway.layers.linear import Linear
from headway.layers.norm import RMSNorm
from headway.layers.scope import Scope
from headway.ops.delta_rule import delta_rule
from headway.ops.reference.delta_rule import CHUNK
from headway.params import Constant, Param


@dataclass(frozen=True)
class GatedDelta(Layer):
    name: str
    width: int
    heads: int
    # Queries and keys have this many heads, each shared by several of the values' `heads`.
    key_heads: int
    key_size: int
    value_size: int
    # How many tokens the convolution before the rule sees.
    taps: int
    epsilon: float
    activation: ops.Activation = "silu"

    knows_axes = True

    def __call__(self, weights: Weights, x: Stream, scope: Scope) -> Stream:
        opening, gate, rate, decay, norm, closing = self.parts()
        # Queries, keys and values share one matrix, which no even cut divides by heads. So each device
        # multiplies its own tokens by all of it.
        inputs = _for_length(sharding.exchange(self._by_device(opening(weights, x)), "stream", 2, 1))
        kernel = self._by_device(weights[f"{self.name}.conv1d.weight"][:, 0].T)
        kernel = sharding.own(sharding.own(kernel, "heads", 1), "length", 1)
        x = sharding.gather(x, "stream", 1)
        steps = jax.nn.softplus(decay(weights, x).astype(jnp.float32) + weights[f"{self.name}.dt_bias"])
        rates = _for_length(_padded(jax.nn.sigmoid(rate(weights, x).astype(jnp.float32)), 2))
        log_decays = _for_length(_padded(-jnp.exp(weights[f"{self.name}.A_log"]) * steps, 2))

        (rows, length, heads), segments = rates.shape, scope.row_segments
        # In decoding, the last inputs and the memory of the one example in each row.
        recent, memory = scope.state.get(self.name) or (
            jnp.zeros((rows, self.taps - 1, inputs.shape[2]), x.dtype),
            jnp.zeros((rows, heads, self.key_size, self.value_size), jnp.float32),
        )
        if scope.slots is not None:
            inputs = jnp.concatenate([recent, inputs], axis=1)
        mixed, memory = delta_rule(inputs, kernel, rates, log_decays, segments, memory, self.activation)
        if scope.slots is not None:
            is_token = jnp.pad(segments != 0, ((0, 0), (self.taps - 1, 0)), constant_values=True)
            scope.state[self.name] = jnp.where(is_token[..., None], inputs, 0)[:, length:], memory

        mixed = sharding.exchange(sharding.balanced(mixed, 1), "length", 1, 2)[:, :, : steps.shape[2]]
        mixed = norm(weights, mixed, scope).reshape(*x.shape[:2], -1)
        return closing(weights, ops.gated(gate(weights, x), mixed, "silu"))

    def _by_device(self, x: Float[Array, "... channels"]) -> Float[Array, "... dealt"]:
        """Each device's queries, keys and values side by side. Key heads that do not divide are repeated."""
        tensor, sequence = sharding.size("heads"), sharding.size("length")
        if tensor * sequence == 1:
            return x
        copies = self.heads // self.key_heads if self.key_heads % (tensor * sequence) else 1
        keys, others = self.key_heads * self.key_size, x.shape[:-1]
        query, key, value = jnp.split(x, [keys, 2 * keys], axis=-1)
        query, key = (
            each.reshape(*others, -1, self.key_size).repeat(copies, axis=-2) for each in (query, key)
        )
        parts = [
            _padded(each.reshape(*others, tensor, -1, size), -2).reshape(*others, tensor * sequence, -1)
            for each, size in ((query, self.key_size), (key, self.key_size), (value, self.value_size))
        ]
        return jnp.concatenate(parts, axis=-1).reshape(*others, -1)

    @cached_property
    def _channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    def parts(self) -> tuple[Linear, Linear, Linear, Linear, RMSNorm, Linear]:
        values = self.heads * self.value_size
        return (
            Linear(f"{self.name}.in_proj_qkv", self.width, self._channels, ("channels", "embed")),
            Linear(f"{self.name}.in_proj_z", self.width, values, ("heads", "embed"), unit=self.value_size),
            Linear(f"{self.name}.in_proj_b", self.width, self.heads, ("heads", "embed"), wide=True),
            Linear(f"{self.name}.in_proj_a", self.width, self.heads, ("heads", "embed"), wide=True),
            RMSNorm(f"{self.name}.norm", self.value_size, self.epsilon),
            Linear(f"{self.name}.out_proj", values, self.width, ("embed", "heads"), unit=self.value_size),
        )

    def params(self) -> dict[str, Param]:
        return super().params() | {
            f"{self.name}.conv1d.weight": Param((self._channels, 1, self.taps), ("channels", None, None)),
            f"{self.name}.dt_bias": Param((self.heads,), ("heads",), init=Constant(1), decays=False),
            f"{self.name}.A_log": Param((self.heads,), ("heads",), init=_log_uniform, decays=False),
        }

    def mixing_flops(self, lengths: np.ndarray) -> float:
        # What the recurrence needs, token by token: two reads of the memory and a write.
        return 6.0 * self.heads * self.key_size * self.value_size * float(np.sum(lengths))

    def kept_values(self, selective: bool) -> float:
        if selective:
            return super().kept_values(selective)
        # A memory for each chunk and two weights for each pair in it, in float32: twice bfloat16's room.
        # The CPU's kernel keeps none of these.
        of_chunks = 2 * self.heads * (self.key_size * self.value_size / CHUNK + 2 * CHUNK)
        return 2 * self._channels + 4 * self.heads * self.value_size + of_chunks


def _padded(x: Array, dim: int) -> Array:
    """With heads of zeros, until `sequence` divides them."""
    extra = [(0, 0)] * x.ndim
    extra[dim] = 0, -x.shape[dim] % sharding.size("length")
    return jnp.pad(x, extra)


def _for_length(x: Float[Array, "batch stretches heads"]) -> Float[Array, "batch length own_heads"]:
    return sharding.in_order(sharding.exchange(x, "length", 2, 1), 1)


def _log_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, jnp.float32, 0.01, 16))
