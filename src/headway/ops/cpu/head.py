"""The head and its loss on the target tokens alone, with the gradients found in the same pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from headway.native.arguments import head_workspace
from headway.ops.cpu.calls import Arrays, call, flat, on_rows

Options = tuple[float, float]  # The scale and the soft cap.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def head_loss(options: Options, hidden: Array, head: Array, targets: Array, weights: Array) -> Array:
    return by_token(options, 0, hidden, head, targets, weights)[0].sum(axis=1).sum()


def by_token(
    options: Options, gradients: int, hidden: Array, head: Array, targets: Array, weights: Array
) -> Arrays:
    """Each token's weighted loss, and the first `gradients` of the float32 gradients by `hidden` and `head`."""
    vocab, embed = head.shape

    def local(hidden: Array, targets: Array, weights: Array, head: Array) -> tuple[Arrays, Arrays]:
        tokens = targets.size
        workspace = head_workspace(tokens, vocab)
        shapes = (tokens,), (tokens * (gradients > 0), embed), (vocab * (gradients > 1), embed), workspace
        operands = flat(hidden), head, targets.ravel(), weights.ravel()
        results = [(shape, jnp.float32) for shape in shapes]
        losses, d_hidden, d_head, _ = call("head_loss", operands, results, *options)
        by_row = [losses.reshape(targets.shape)]
        if gradients > 0:
            by_row.append(d_hidden.reshape(hidden.shape))
        return by_row, [d_head] if gradients > 1 else []

    return on_rows(local, [hidden, targets, weights], head)


def _forward(options: Options, *arguments: Any) -> tuple[Array, Any]:
    hidden, head, targets, weights = (argument.value for argument in arguments)
    head_is_trained = arguments[1].perturbed
    losses, *gradients = by_token(options, 1 + head_is_trained, hidden, head, targets, weights)
    # The empty arrays carry the types to the backward pass.
    return losses.sum(axis=1).sum(), list(
        zip(gradients, (jnp.zeros(0, hidden.dtype), jnp.zeros(0, head.dtype)), strict=False)
    )


def _backward(options: Options, kept: Any, d_loss: Array) -> tuple[Array | None, ...]:
    if isinstance(d_loss, jax.custom_derivatives.SymbolicZero):
        return (None,) * 4
    gradients = [(d_loss * gradient).astype(empty.dtype) for gradient, empty in kept]
    return *gradients, *[None] * (4 - len(gradients))


head_loss.defvjp(_forward, _backward, symbolic_zeros=True)
