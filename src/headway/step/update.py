"""The update: gradients summed over microbatches, clipped, and applied."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from headway import sharding
from headway.config.settings import OptimizerSettings, Remat
from headway.config.sharding import ShardingSettings
from headway.layers import Precision
from headway.models import Model
from headway.sharding.placement import DEFAULTS
from headway.step import native_adamw
from headway.step.devices import EVERYWHERE, Devices
from headway.step.objective import NEXT_TOKEN, Batch, Objective, Terms, term_counts, true_precision
from headway.step.optimizer import make_optimizer
from headway.step.state import Arrays, State
from headway.step.unstacking import OwnOptimizer


def update(
    state: State,
    batch: Batch,
    learning_rate: jax.Array,
    fixed: Arrays | None = None,
    *,
    model: Model,
    settings: OptimizerSettings,
    precision: Precision,
    remat: Remat,
    microbatches: int,
    split: ShardingSettings = DEFAULTS,
    objective: Objective = NEXT_TOKEN,
    optimizer: OwnOptimizer | None = None,
    in_place: bool = True,
) -> tuple[State, Terms]:
    """A caller that still needs `state` turns `in_place` off, which spares it a copy of the state."""
    arrays = state.trainable, state.frozen | (fixed or {}), state.statistics
    losses, gradients, statistics = differentiate(
        model, *arrays, batch, precision, remat, microbatches, split, objective
    )
    before = state.trainable, state.optimizer
    if in_place and optimizer is None and native_adamw.can_take(settings, gradients):
        pieces = native_adamw.in_pieces(model.params, gradients, remat == "none" and microbatches == 1)
        norm = native_adamw.norm(pieces)
        scale = _clipping(settings, norm)
        trainable, moments = native_adamw.applied(
            model.params, settings, before, pieces, scale, learning_rate
        )
    else:
        norm = optax.tree.norm(gradients)
        rule = partial(make_optimizer, model, settings, split=split, dtype=precision.dtype, own=optimizer)
        with true_precision(precision.dtype):
            clipped = optax.tree.scale(_clipping(settings, norm), gradients)
            trainable, moments = applied(rule, before, clipped, learning_rate, losses["loss"])
    measured = {
        **losses,
        "grad_norm": norm,
        "tokens": jnp.count_nonzero(batch["segments"]),
        "target_tokens": jnp.count_nonzero(batch["weights"]),
    }
    return State(state.step + 1, trainable, state.frozen, moments, statistics), measured


def _clipping(settings: OptimizerSettings, norm: jax.Array) -> float | jax.Array:
    return jnp.minimum(1.0, settings.clip_norm / norm) if settings.clip_norm else 1.0


def applied(
    rule: Callable[[jax.Array], optax.GradientTransformationExtraArgs],
    before: tuple[Arrays, optax.OptState],
    gradients: Arrays,
    rate: jax.Array,
    loss: jax.Array,
) -> tuple[Arrays, optax.OptState]:
    """The next weights and optimiser state. An optimiser is not written for explicit axes, so it sees none."""

    def apply(before: Any, gradients: Arrays, rate: jax.Array, loss: jax.Array) -> Any:
        changes, moments = rule(rate).update(gradients, before[1], before[0], value=loss)
        return optax.apply_updates(before[0], changes), moments

    if axes := jax.sharding.get_abstract_mesh().explicit_axes:
        layout = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, before)
        return jax.sharding.auto_axes(apply, axes=axes, out_sharding=layout)(before, gradients, rate, loss)
    return apply(before, gradients, rate, loss)


def calibrate(
    state: State,
    batch: Batch,
    fixed: Arrays | None = None,
    *,
    model: Model,
    precision: Precision,
    remat: Remat,
    microbatches: int,
    split: ShardingSettings = DEFAULTS,
    objective: Objective = NEXT_TOKEN,
) -> Arrays:
    """The statistics after a pass with current scaling. With no history, a first step's gradients would underflow."""
    precision = replace(precision, scaling="current")
    arrays = state.trainable, state.frozen | (fixed or {}), state.statistics
    return differentiate(model, *arrays, batch, precision, remat, microbatches, split, objective)[2]


def differentiate(
    model: Model,
    trainable: Arrays,
    frozen: Arrays,
    statistics: Arrays,
    batch: Batch,
    precision: Precision,
    remat: Remat,
    microbatches: int,
    settings: ShardingSettings = DEFAULTS,
    objective: Objective = NEXT_TOKEN,
) -> tuple[Terms, Arrays, Arrays]:
    """Each term's mean over the whole batch, the gradient of their sum, and the next statistics."""
    devices = Devices.active(model, settings, objective)
    function = partial(_on_device, devices, precision, remat, microbatches)
    outputs = EVERYWHERE, devices.specs(trainable), EVERYWHERE
    return devices.run(function, outputs, microbatches, batch, trainable, frozen, statistics)


def _on_device(
    devices: Devices,
    precision: Precision,
    remat: Remat,
    microbatches: int,
    batch: Batch,
    trainable: Arrays,
    frozen: Arrays,
    statistics: Arrays,
) -> tuple[Terms, Arrays, Arrays]:
    counts = term_counts(devices.model, batch, devices.objective)
    rounds, in_flight = sharding.rounds(microbatches, sharding.size("layer"))

    def share_of_loss(trainable: Arrays, statistics: Arrays, part: Batch) -> tuple[jax.Array, Terms]:
        sums = devices.sums(trainable | frozen, part, precision, remat, in_flight, statistics)
        shares = {name: total / jnp.maximum(counts[name], 1) for name, total in sums.items()}
        minimised = (share for name, share in shares.items() if name not in devices.objective.measures)
        return sum(minimised, jnp.float32(0)), shares

    def of_part(part: Batch) -> tuple[Terms, Arrays, Arrays]:
        with true_precision(precision.dtype):
            (gradients, seen), shares = jax.grad(share_of_loss, (0, 1), has_aux=True)(
                trainable, statistics, part
            )
        return shares, gradients, seen

    def gather(total: tuple[Terms, Arrays, Arrays], part: Batch) -> tuple[tuple[Terms, Arrays, Arrays], None]:
        *sums, seen = of_part(part)
        shares, gradients = optax.tree.add(list(total[:2]), sums)
        return (shares, gradients, jax.tree.map(jnp.maximum, total[2], seen)), None

    if rounds == 1:
        shares, gradients, seen = of_part(batch)
    else:
        zeros = optax.tree.zeros_like((dict.fromkeys(counts, jnp.float32(0)), trainable, statistics))
        # Row `i` goes to part `i % rounds`.
        parts = {name: rows.reshape(-1, rounds, rows.shape[1]).swapaxes(0, 1) for name, rows in batch.items()}
        shares, gradients, seen = jax.lax.scan(gather, zeros, parts)[0]
    return devices.summed(shares), devices.summed_gradients(gradients), devices.largest(seen)
