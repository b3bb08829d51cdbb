"""Headway's side of a comparison: the model under test, run in float32."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from headway import models, ops
from headway.bringup.golden import EMBEDDINGS
from headway.layers import Weights
from headway.models import Model, stack


class Subject:
    """A model with its weights. Every row has one length, so that the forward pass compiles once."""

    def __init__(self, model: Model, weights: Weights, tokens: np.ndarray) -> None:
        self.model, self.weights, self.tokens = model, weights, tokens.astype(np.int32)
        self._trace = jax.jit(partial(_trace, model))
        self._logits = jax.jit(partial(models.logits, model))

    def row(self, *examples: np.ndarray) -> list[np.ndarray]:
        """Tokens, positions and segments. Padding holds real tokens, which would show if they leaked."""
        tokens, positions, segments = self.tokens.copy(), *np.zeros((2, len(self.tokens)), np.int32)
        start = 0
        for number, example in enumerate(examples, 1):
            span = slice(start, start + len(example))
            tokens[span], positions[span], segments[span] = example, np.arange(len(example)), number
            start = span.stop
        return [each[None] for each in (tokens, positions, segments)]

    def outputs(self, *examples: np.ndarray) -> dict[str, np.ndarray]:
        traced = self._trace(self.weights, *self.row(*examples))
        return {name: np.asarray(output)[0] for name, output in traced.items()}

    def logits(self, outputs: Mapping[str, np.ndarray], positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._logits(self.weights, [*outputs.values()][-1][positions]))

    def gradients(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Of the mean cross-entropy, computed as training computes it, without any balance loss."""
        shares = np.append(np.full(len(targets), 1 / len(targets)), 0).astype(np.float32)[None]
        wanted = np.append(targets, 0).astype(np.int32)[None]

        def loss(weights: Weights, row: list[jax.Array], wanted: jax.Array, shares: jax.Array) -> jax.Array:
            hidden, _ = models.forward(self.model, weights, *row, dtype=jnp.float32)
            head, scale, soft_cap = models.head(self.model, weights)
            if soft_cap is None:
                # A softmax ignores what all rows share. Trained rows share much, and it multiplies rounding.
                head = head - jax.lax.stop_gradient(head.mean(axis=0))
            return ops.head_loss(hidden, head, wanted, shares, scale=scale, soft_cap=soft_cap)

        return jax.device_get(jax.jit(jax.grad(loss))(self.weights, self.row(self.tokens), wanted, shares))


def _trace(model: Model, weights: Weights, *row: jax.Array) -> OrderedDict[str, jax.Array]:
    tokens, positions, segments = row
    _, *later = models.trace(model, weights, tokens, positions, segments, dtype=jnp.float32).items()
    return OrderedDict([(EMBEDDINGS, stack.embed(model, weights, tokens, positions, jnp.float32)), *later])
