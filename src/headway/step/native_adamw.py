"""Clipping and AdamW on one CPU device, in two passes over memory."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from headway.config.optimizer import OptimizerSettings
from headway.ops.adamw import has_kernel, schedule_of
from headway.ops.cpu import optimizer as cpu
from headway.params import Param
from headway.step.state import Arrays

Pieces = dict[str, tuple[jax.Array, ...]]


def can_take(settings: OptimizerSettings, gradients: Arrays) -> bool:
    is_adamw = (settings.name, settings.moments) == ("adamw", "float32")
    return is_adamw and all(has_kernel(it, it) for it in gradients.values())


def in_pieces(params: Mapping[str, Param], gradients: Arrays, by_layer: bool) -> Pieces:
    """Unrolled layers make their gradients apart. Cut by layer again, XLA never copies them into a stack."""
    return {
        name: tuple(jnp.unstack(it)) if by_layer and params[name].layers else (it,)
        for name, it in gradients.items()
    }


def norm(gradients: Pieces) -> jax.Array:
    return cpu.norm(jax.tree.leaves(gradients))


def applied(
    params: Mapping[str, Param],
    settings: OptimizerSettings,
    before: tuple[Arrays, Any],
    gradients: Pieces,
    gradient_scale: float | jax.Array,
    rate: jax.Array,
) -> tuple[Arrays, optax.OptState]:
    """The weights and the state that `make_optimizer`'s AdamW would give next."""
    adam, *stateless = before[1]
    count, betas = optax.safe_increment(adam.count), (settings.beta1, settings.beta2)
    schedule = schedule_of(count, rate, betas, gradient_scale)
    weights, means, variances = dict(before[0]), dict(adam.mu), dict(adam.nu)
    for name, pieces in gradients.items():
        options = *betas, settings.epsilon, settings.weight_decay * params[name].decays
        own = weights[name], means[name], variances[name]
        weights[name], means[name], variances[name] = cpu.adamw(options, own, schedule, pieces)
    return weights, (optax.ScaleByAdamState(count, means, variances), *stateless)
