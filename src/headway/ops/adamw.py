"""One step of AdamW on one array."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway.ops.backend import runs_natively
from headway.ops.cpu import optimizer as cpu
from headway.ops.cpu.calls import is_on_one_device
from headway.ops.cpu.optimizer import Options, Stepped
from headway.ops.shapes import check_floats, check_integers
from headway.ops.varying import varying_alike


def adamw(
    weight: Float[Array, "*shape"],
    gradient: Float[Array, "*shape"],
    mean: Float[Array, "*shape"],
    variance: Float[Array, "*shape"],
    *,
    step: int | Int[Array, ""],
    learning_rate: float | Float[Array, ""],
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    gradient_scale: float | Float[Array, ""] = 1.0,
) -> Stepped:
    """The weight and its two float32 moments after `step`, which counts from 1. The moments start as zeros.

    Donate all three to `jax.jit`, and they are updated in place. `gradient_scale` clips in the same pass.
    """
    check_floats("adamw", weight=weight)
    check_floats("adamw", gradient=gradient)
    check_integers("adamw", step=jnp.asarray(step))
    for name, array in {"gradient": gradient, "mean": mean, "variance": variance}.items():
        if array.shape != weight.shape:
            raise ValueError(f"adamw: weight has the shape {weight.shape}, but {name} has {array.shape}.")
        if name != "gradient" and array.dtype != jnp.float32:
            raise TypeError(f"adamw: {name} must be float32, not {array.dtype}.")
    if jnp.ndim(step) or jnp.ndim(learning_rate) or jnp.ndim(gradient_scale):
        raise ValueError("adamw: gradient_scale, step and learning_rate must be single numbers.")
    if not isinstance(step, jax.core.Tracer) and step < 1:
        raise ValueError(f"adamw: step counts from 1, so it cannot be {step}.")
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"adamw: beta1 and beta2 must be at least 0 and below 1, not {beta1} and {beta2}.")

    schedule = schedule_of(step, learning_rate, (beta1, beta2), gradient_scale)
    options, arrays = (beta1, beta2, epsilon, weight_decay), (weight, gradient, mean, variance, schedule)
    if has_kernel(weight, gradient, others=arrays):
        return _native(options, *varying_alike(*arrays))
    return _reference(options, *arrays)


def schedule_of(
    step: int | Array, rate: float | Array, betas: tuple[float, float], gradient_scale: float | Array
) -> Float[Array, "4"]:
    """The numbers that change from step to step, as the kernel takes them."""
    # 1 - beta ** step would lose most of its digits in the first steps.
    corrections = [-1 / jnp.expm1(step * math.log(beta)) if beta else 1.0 for beta in betas]
    return jnp.array([rate, *corrections, gradient_scale], jnp.float32)


def has_kernel(weight: Array, gradient: Array, others: Any = ()) -> bool:
    return runs_natively("adamw", weight, gradient, others=others) and is_on_one_device(weight)


def _reference(
    options: Options, weight: Array, gradient: Array, mean: Array, variance: Array, schedule: Array
) -> Stepped:
    (beta1, beta2, epsilon, weight_decay), (rate, correction1, correction2, scale) = options, schedule
    wide, gradient = jnp.asarray(weight, jnp.float32), scale * jnp.asarray(gradient, jnp.float32)
    mean = beta1 * mean + (1 - beta1) * gradient
    variance = beta2 * variance + (1 - beta2) * gradient * gradient
    update = mean * correction1 / (jnp.sqrt(variance * correction2) + epsilon)
    return (wide - rate * (update + weight_decay * wide)).astype(weight.dtype), mean, variance


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _native(
    options: Options, weight: Array, gradient: Array, mean: Array, variance: Array, schedule: Array
) -> Stepped:
    return cpu.adamw(options, (weight, mean, variance), schedule, [gradient])


@_native.defjvp
def _differentiate(options: Options, arrays: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_reference, options), arrays, tangents)
