"""Two more losses that are fused with the head: z-loss, and any function of one token's logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway import sharding
from headway.ops.accelerators.blocks import padded
from headway.ops.backend import target_platform
from headway.ops.on_targets import (
    Factors,
    Logits,
    Terms,
    cross_entropy,
    log_totals,
    loss_on_targets,
    tokens_at_a_time,
)

OfToken = Callable[[Float[Array, " vocab"], Int[Array, ""]], Terms]


def with_z_loss(
    own: Factors, targets: Int[Array, "batch length"], weights: Float[Array, "batch length"], *, weight: float
) -> Terms:
    """The sums of the cross-entropy, "loss", and of `weight` times the squared log-sum-exp, "z_loss".

    One pass finds the gradient of both together, and "loss" carries it.
    """

    def of_chunk(logits: Logits, targets: Array) -> tuple[Terms, Logits]:
        log_total = log_totals(logits)[0]
        losses, d_logits = cross_entropy(logits, log_total, targets, own.vocab)
        d_logits += 2 * weight * log_total * jnp.exp(logits - log_total)
        return {"loss": losses, "z_loss": weight * log_total[:, 0] ** 2}, d_logits

    return loss_on_targets(of_chunk, own, weights, targets, size=tokens_at_a_time(target_platform()))


def token_loss(
    of_token: OfToken,
    own: Factors,
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
) -> Terms:
    """The sums of its terms. It sees whole logits, so the devices of `tensor` each take a share of a chunk's tokens."""

    def loss_and_terms(logits: Array, target: Array) -> tuple[Array, Terms]:
        terms = of_token(logits[: own.vocab], target)
        return terms["loss"], terms

    def of_chunk(logits: Logits, by_token: tuple[Array, Array]) -> tuple[Terms, Logits]:
        (targets, is_target), devices = by_token, sharding.size("vocab")
        whole = sharding.exchange(padded(logits, devices), "vocab", 0, 1)
        own_targets = sharding.own(padded(targets, devices), "vocab", 0)
        d_whole, terms = jax.vmap(jax.grad(loss_and_terms, has_aux=True))(whole, own_targets)
        terms = {name: sharding.gather(it, "vocab", 0)[: len(logits)] for name, it in terms.items()}
        # What fills a chunk may give the function no gradient that is a number.
        return terms, jnp.where(
            is_target[:, None], sharding.exchange(d_whole, "vocab", 1, 0)[: len(logits)], 0
        )

    size = tokens_at_a_time(target_platform())
    return loss_on_targets(of_chunk, own, weights, (targets, weights != 0), size=size)
