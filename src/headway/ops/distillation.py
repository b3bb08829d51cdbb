"""The distillation loss, fused with the student's head and the teacher's."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway import sharding
from headway.ops.backend import target_platform
from headway.ops.on_targets import (
    Factors,
    Logits,
    Terms,
    cross_entropy,
    log_totals,
    loss_on_targets,
    own_tokens,
    tokens_at_a_time,
)


def distillation_loss(
    student: Factors,
    teacher: Factors,
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    *,
    weight: float,
    temperature: float,
    reverse: bool,
) -> Terms:
    """The sums of `weights` times "kl", "cross_entropy", and "loss", which mixes the two.

    The KL is that of the teacher's distribution from the student's, KL(teacher || student), unless `reverse`.
    Both are taken at the temperature, over the tokens that both heads have rows for.
    """
    shared, run = min(student.vocab, teacher.vocab), len(student.head)

    def of_chunk(logits: Logits, targets: Array, taught: Logits) -> tuple[Terms, Logits]:
        is_shared = own_tokens(run) < shared if sharding.size("vocab") * run > shared else True
        own, taught = jnp.where(is_shared, logits / temperature, -jnp.inf), taught / temperature
        totals = log_totals(logits, own, taught)
        entropy, d_entropy = cross_entropy(logits, totals[0], targets, student.vocab)
        own, taught = own - totals[1], taught - totals[2]
        gap = jnp.where(is_shared, own - taught, 0)
        kl = sharding.total((jnp.exp(own) * gap if reverse else -jnp.exp(taught) * gap).sum(axis=1), "vocab")
        d_kl = jnp.exp(own) * (gap - kl[:, None]) if reverse else jnp.exp(own) - jnp.exp(taught)
        loss = weight * temperature**2 * kl + (1 - weight) * entropy
        d_logits = weight * temperature * d_kl + (1 - weight) * d_entropy
        return {"loss": loss, "kl": kl, "cross_entropy": entropy}, d_logits

    aligned = replace(teacher, head=_in_runs_of(run, teacher.head), vocab=shared)
    size = tokens_at_a_time(target_platform())
    return loss_on_targets(of_chunk, student, weights, targets, [aligned], size=size)


def _in_runs_of(run: int, head: Float[Array, "own_vocab embed"]) -> Float[Array, "run embed"]:
    """A table with other padding is cut at other places, so a device takes some rows from its neighbours."""
    held, devices = len(head), sharding.size("vocab")
    if held == run:
        return head
    distances = {
        source - device
        for device in range(devices)
        for source in range(device * run // held, min(((device + 1) * run - 1) // held + 1, devices))
    }
    found = jnp.zeros((run, head.shape[1]), head.dtype)
    for distance in sorted(distances):
        theirs = sharding.shift(head, "vocab", -distance) if distance else head
        places = own_tokens(run) - (sharding.index("vocab") + distance) * held
        is_there = (places >= 0) & (places < held)
        found = jnp.where(is_there[:, None], theirs[places.clip(0, held - 1)], found)
    return found
