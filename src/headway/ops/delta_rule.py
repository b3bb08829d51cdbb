"""The gated delta rule, with the short convolution before it. `layers.GatedDelta` is its public form."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway.ops.backend import runs_natively
from headway.ops.cpu import delta_rule as cpu
from headway.ops.elementwise import Activation
from headway.ops.reference import delta_rule as reference
from headway.ops.varying import varying_alike


def delta_rule(
    inputs: Float[Array, "batch longer channels"],
    kernel: Float[Array, "taps channels"],
    rate: Float[Array, "batch length heads"],
    log_decay: Float[Array, "batch length heads"],
    segments: Int[Array, "batch length"],
    memory: reference.Memory,
    activation: Activation = "silu",
) -> tuple[Float[Array, "batch length heads value"], reference.Memory]:
    """The outputs and the last memory.

    Each channel is convolved over a token and those before it in its example. The channels are then the key heads'
    queries, their keys, and the heads' values. `inputs` may begin with up to `taps - 1` earlier tokens of the first
    example, and `memory` is that example's.
    """
    resets = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
    if activation != "silu" or not runs_natively(
        "delta_rule", inputs, others=(kernel, rate, segments, memory)
    ):
        query, key, value = reference.convolved(activation, memory.shape[1:], inputs, kernel, segments)
        return reference.in_chunks(query, key, value, rate, log_decay, resets, memory)
    earlier = inputs.shape[1] - segments.shape[1]
    owners = jnp.pad(segments.astype(jnp.int32), ((0, 0), (earlier, 0)), mode="edge")
    mixed = cpu.convolve(*varying_alike(inputs, kernel.astype(jnp.float32), owners))[:, earlier:]
    decay = jnp.where(resets[..., None], 0, jnp.exp(log_decay))
    return cpu.delta_rule(*varying_alike(mixed, rate, decay, memory))
