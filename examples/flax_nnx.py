"""Headway's layers inside a Flax NNX model that learns to count, in FP8 with delayed scaling. Needs `flax`."""

from dataclasses import replace

import jax
import optax
from flax import nnx

from headway import layers

VOCAB, WIDTH = 32, 64
PRECISION = layers.Precision("fp8", scaling="delayed", amax_history=16)


class History(nnx.Variable):
    """Not an `nnx.Param`, so the optimiser leaves it alone."""


class Wrapped(nnx.Module):
    """Any Headway layer as an NNX module."""

    def __init__(self, layer: layers.Layer, rngs: nnx.Rngs):
        self.layer = layer
        self.weights = nnx.Param(layer.init(rngs.params()))
        self.histories = History(PRECISION.empty_histories(layer.params()))

    def __call__(self, x: jax.Array, precision: layers.Precision) -> jax.Array:
        weights, histories = self.weights.get_value(), self.histories.get_value()
        return self.layer.apply(weights, x, precision=precision, histories=histories)


class Counter(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.embedding = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.block = Wrapped(layers.transformer_block(WIDTH, hidden=128, heads=4), rngs)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def loss(self, tokens: jax.Array, precision: layers.Precision) -> jax.Array:
        logits = self.head(self.block(self.embedding(tokens[:, :-1]), precision))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@nnx.jit(static_argnames="precision")
def step(
    model: Counter, optimizer: nnx.Optimizer, tokens: jax.Array, precision: layers.Precision
) -> jax.Array:
    both = nnx.DiffState(0, nnx.Any(nnx.Param, History))
    loss, gradients = nnx.value_and_grad(Counter.loss, argnums=both)(model, tokens, precision)
    of_params, next_histories = nnx.split_state(gradients, nnx.Param, History)
    optimizer.update(model, of_params)
    nnx.update(model, next_histories)
    return loss


def train(steps: int = 30) -> tuple[Counter, list[float]]:
    model = Counter(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    tokens = (jax.numpy.arange(8)[:, None] * 4 + jax.numpy.arange(17)) % VOCAB
    # The first step has no history to take its scales from.
    precisions = [replace(PRECISION, scaling="current")] + [PRECISION] * (steps - 1)
    return model, [step(model, optimizer, tokens, precision).item() for precision in precisions]


if __name__ == "__main__":
    _, losses = train()
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
