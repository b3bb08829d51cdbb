"""The gated delta rule, whose backward pass makes the memories again, and its convolution."""

import jax
import jax.numpy as jnp
from jax import Array

from headway.ops.cpu.calls import Arrays, call, like, on_rows


@jax.custom_vjp
def convolve(x: Array, kernel: Array, segments: Array) -> Array:
    def local(x: Array, segments: Array, kernel: Array) -> tuple[Arrays, Arrays]:
        return call("convolve", [x, kernel, segments], [like(x)]), []

    return on_rows(local, [x, segments], kernel)[0]


def _convolve_backward(kept: Arrays, d_y: Array) -> tuple[Array | None, ...]:
    def local(x: Array, segments: Array, d_y: Array, kernel: Array) -> tuple[Arrays, Arrays]:
        results = [like(x), ((len(x), *kernel.shape), jnp.float32)]
        d_x, d_kernel = call("convolve_gradient", [x, kernel, segments, d_y], results)
        return [d_x], [d_kernel.sum(axis=0)]

    x, kernel, segments = kept
    return *on_rows(local, [x, segments, d_y], kernel), None


convolve.defvjp(lambda *inputs: (convolve(*inputs), inputs), _convolve_backward)


@jax.custom_vjp
def delta_rule(mixed: Array, rate: Array, decay: Array, memory: Array) -> tuple[Array, Array]:
    def local(mixed: Array, rate: Array, decay: Array, memory: Array) -> tuple[Arrays, Arrays]:
        results = [((*rate.shape, memory.shape[3]), mixed.dtype), like(memory)]
        return call("delta_rule", [mixed, rate, decay, memory], results), []

    output, last_memory = on_rows(local, [mixed, rate, decay, memory])
    return output, last_memory


def _delta_rule_backward(kept: Arrays, gradients: Arrays) -> tuple[Array, ...]:
    def local(*arrays: Array) -> tuple[Arrays, Arrays]:
        return call("delta_rule_gradient", arrays, [like(each) for each in arrays[: len(kept)]]), []

    return on_rows(local, [*kept, *gradients])


delta_rule.defvjp(lambda *inputs: (delta_rule(*inputs), inputs), _delta_rule_backward)
