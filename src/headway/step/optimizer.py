"""The update rule, and the learning rate of each step."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from headway import models
from headway.config.optimizer import OptimizerSettings
from headway.config.sharding import ShardingSettings
from headway.models import Model
from headway.params import Param
from headway.sharding.collectives import mesh_sizes
from headway.sharding.placement import DEFAULTS
from headway.step.muon import matrices_for_muon, orthogonalize
from headway.step.unstacking import OwnOptimizer, at_rate, on_single_layers

# 2**16 over the golden ratio: its multiples spread evenly, over any run of steps.
GOLDEN_STRIDE = 40503


def make_optimizer(
    model: Model,
    settings: OptimizerSettings,
    learning_rate: float | jax.Array = 0.0,
    split: ShardingSettings = DEFAULTS,
    dtype: DTypeLike = jnp.float32,
    own: OwnOptimizer | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The rate is an input of the compiled step, so the step compiles before the run's length is known."""
    if own is not None:
        return on_single_layers(model, at_rate(own, learning_rate))
    params = model.params
    trained = {name: param for name, param in params.items() if param.is_trained}
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    momentum = settings.resolved_momentum or 0.0
    match settings.name:
        case "adamw":
            direction = adam
        case "muon":
            matrices, placed = matrices_for_muon(params), models.placements(model, mesh_sizes(), split)
            muon = optax.chain(optax.trace(momentum, nesterov=True), orthogonalize(placed, dtype))
            labels = {name: "muon" if name in matrices else "adamw" for name in trained}
            direction = optax.partition({"muon": muon, "adamw": adam}, labels)
        case "adafactor":
            direction = _adafactor(trained)
        case "sgd":
            direction = optax.trace(momentum) if momentum else optax.identity()
    # The chain of `optax.adamw`, whose order names the arrays of a checkpoint.
    return optax.chain(
        _in_bfloat16(direction) if settings.moments == "bfloat16" else direction,
        optax.add_decayed_weights(settings.weight_decay, {name: it.decays for name, it in trained.items()}),
        optax.scale_by_learning_rate(learning_rate),
    )


def _adafactor(params: dict[str, Param]) -> optax.GradientTransformation:
    """Each layer's and each expert's weight has factors, a clipping and a scale of its own."""

    def each_apart(method: str, name: str) -> Any:
        parts = [optax.scale_by_factored_rms(min_dim_size_to_factor=2), optax.clip_by_block_rms(1.0)]
        # Half of an adapter starts at zero, where steps in proportion to it would hardly move it.
        scaled = [] if params[name].belongs_to else [optax.scale_by_param_block_rms()]
        function = getattr(optax.chain(*parts, *scaled), method)
        for _ in range(params[name].stacked_axes):
            function = jax.vmap(function)
        return function

    def init(weights: Any) -> Any:
        return {name: each_apart("init", name)(weight) for name, weight in weights.items()}

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        both = {
            name: each_apart("update", name)(it, state[name], weights[name]) for name, it in gradients.items()
        }
        return {name: it[0] for name, it in both.items()}, {name: it[1] for name, it in both.items()}

    return optax.GradientTransformation(init, update)


class _Rounded(NamedTuple):
    steps: jax.Array
    inner: Any


def _in_bfloat16(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Moments are updated in float32, and rounded by a threshold that moves from step to step.

    Rounded to the nearest, 0.999 times a bfloat16 is that number again, so a second moment would never fall.
    """

    def on_moments(function: Any, state: Any) -> Any:
        return jax.tree.map(lambda it: function(it) if jnp.issubdtype(it.dtype, jnp.floating) else it, state)

    def init(weights: Any) -> _Rounded:
        return _Rounded(jnp.uint32(0), on_moments(lambda it: it.astype(jnp.bfloat16), inner.init(weights)))

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        def rounded(moment: jax.Array) -> jax.Array:
            bits = moment.view(jnp.uint32) + ((state.steps + 1) * GOLDEN_STRIDE & 0xFFFF)
            return (bits >> 16).astype(jnp.uint16).view(jnp.bfloat16)

        widened = on_moments(lambda it: it.astype(jnp.float32), state.inner)
        changes, moments = inner.update(gradients, widened, weights)
        return changes, _Rounded(state.steps + 1, on_moments(rounded, moments))

    return optax.GradientTransformation(init, update)


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. No step has a rate of zero unless `final_fraction` says so."""
    peak, warmup = settings.learning_rate, settings.warmup_steps
    assert peak is not None and warmup is not None, "derived when a run starts"
    if step <= warmup:
        return peak * step / warmup
    at_peak = max(warmup, 1, steps - (settings.decay_steps or steps))
    done = max(step - at_peak, 0) / max(steps - at_peak, 1)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "wsd": 1 - done, "constant": 1}
    return peak * (settings.final_fraction + (1 - settings.final_fraction) * left[settings.schedule])
