"""Any loss of a token's logits, fused with the head so that all logits never exist at once.

Targets are sorted to the front and taken a chunk at a time, and the gradients are found in the same pass. Under
`tensor`, devices with the same tokens each hold a run of the vocabulary, and exchange no logits.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway import sharding
from headway.ops.accelerators.blocks import padded
from headway.ops.accelerators.head import TOKENS_AT_A_TIME
from headway.ops.backend import runs_natively
from headway.ops.linear import grouped_linear

Logits = Float[Array, "tokens own_vocab"]
Terms = dict[str, Array]
# From a chunk's logits, its part of `by_token` and each frozen model's logits, to each term for each token, and
# the gradient of the term "loss" by the first logits. Logits are float32, and -inf past the vocabulary's end.
OfChunk = Callable[..., tuple[Terms, Logits]]

# Half of `head_loss`'s, since a teacher's logits may be in hand too.
CPU_TOKENS_AT_A_TIME = 256

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factors:
    """Stands for soft_cap(scale * hidden @ head.T). Past `vocab`, the last runs of the head are padding."""

    hidden: Float[Array, "*tokens embed"]
    head: Float[Array, "own_vocab embed"]
    vocab: int = field(metadata={"static": True})
    scale: float = field(default=1.0, metadata={"static": True})
    soft_cap: float | None = field(default=None, metadata={"static": True})


def tokens_at_a_time(platform: str) -> int:
    return CPU_TOKENS_AT_A_TIME if platform == "cpu" else TOKENS_AT_A_TIME


def loss_on_targets(
    of_chunk: OfChunk,
    own: Factors,
    weights: Float[Array, "batch length"],
    by_token: Any,
    frozen: Sequence[Factors] = (),
    *,
    size: int,
) -> Terms:
    """The sum of `weights` times each term, from `size` tokens at a time. Only "loss" has a gradient, by `own`.

    `by_token` is any tree of arrays that start with the axes of `weights`.
    """

    def flat(array: Array) -> Array:
        return array.reshape(weights.size, *array.shape[weights.ndim :])

    with jax.named_scope("head_loss_on_targets"):
        own, *others = (replace(it, hidden=flat(it.hidden)) for it in (own, *frozen))
        constants = jax.lax.stop_gradient((flat(weights), jax.tree.map(flat, by_token), others))
        sums = _sums(of_chunk, min(size, weights.size), own, *constants)
    # Every device has the whole loss, but only the gradient through its own logits.
    whole = jax.lax.stop_gradient(sums)
    return whole | {"loss": whole["loss"] + sharding.total(sums["loss"] - whole["loss"], "vocab")}


def terms_on_targets(
    of_chunk: OfChunk, own: Factors, weights: Array, targets: Array, wanted: int, *, size: int
) -> tuple[Terms, list[Array]]:
    """Each token's weighted terms and, if `wanted` is 1, its gradient by its hidden state. Not to be differentiated."""
    flat = replace(own, hidden=own.hidden.reshape(weights.size, -1))
    with jax.named_scope("head_loss_on_targets"):
        found = _run(
            of_chunk, min(size, weights.size), wanted, flat, jnp.ravel(weights), jnp.ravel(targets), ()
        )
    return jax.tree.map(lambda each: each.reshape(*weights.shape, *each.shape[1:]), found)


def own_tokens(run: int) -> Int[Array, " own_vocab"]:
    """The ids that this device's logits are for."""
    return sharding.index("vocab") * run + jnp.arange(run)


def log_totals(*logits: Logits) -> Float[Array, "each tokens 1"]:
    """The log-sum-exp of each over the whole vocabulary, in one exchange."""
    own = jnp.stack([jax.nn.logsumexp(each, axis=1, keepdims=True) for each in logits])
    return jax.nn.logsumexp(sharding.gather(own[None], "vocab", 0), axis=0)


def cross_entropy(
    logits: Logits, log_total: Float[Array, "tokens 1"], targets: Int[Array, " tokens"], vocab: int
) -> tuple[Float[Array, " tokens"], Logits]:
    """With its gradient by the logits. It is NaN for a target outside the vocabulary."""
    is_chosen = targets[:, None] == own_tokens(logits.shape[1])
    chosen = sharding.total(jnp.where(is_chosen, logits, 0).sum(axis=1), "vocab")
    losses = jnp.where((targets >= 0) & (targets < vocab), log_total[:, 0] - chosen, jnp.nan)
    return losses, jnp.exp(logits - log_total) - is_chosen


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sums(of_chunk: OfChunk, size: int, own: Factors, *constants: Any) -> Terms:
    return jax.tree.map(jnp.sum, _run(of_chunk, size, 0, own, *constants)[0])


def _forward(of_chunk: OfChunk, size: int, marked: Any, *constants: Any) -> tuple[Terms, Any]:
    own, constants = jax.tree.map(lambda argument: argument.value, (marked, constants))
    terms, gradients = _run(of_chunk, size, 1 + marked.head.perturbed, own, *constants)
    d_head: Any = gradients[1].astype(own.head.dtype) if marked.head.perturbed else None
    return jax.tree.map(jnp.sum, terms), replace(own, hidden=gradients[0], head=d_head)


def _backward(of_chunk: OfChunk, size: int, gradients: Factors, d_sums: Any) -> tuple[Any, ...]:
    if isinstance(d_loss := d_sums["loss"], jax.custom_derivatives.SymbolicZero):
        return (None,) * 4
    return jax.tree.map(lambda each: (d_loss * each).astype(each.dtype), gradients), None, None, None


_sums.defvjp(_forward, _backward, symbolic_zeros=True)


def _run(
    of_chunk: OfChunk, size: int, wanted: int, own: Factors, weights: Array, by_token: Any, frozen: Any
) -> tuple[Terms, list[Array]]:
    """Each token's weighted terms, and the first `wanted` of the loss's gradients by the states and by the head."""
    is_target, factors = weights != 0, [own, *frozen]
    order, count = jnp.argsort(~is_target, stable=True), is_target.sum()
    states = [jnp.where(is_target[:, None], it.hidden, 0) for it in factors]
    tokens = jax.tree.map(lambda each: padded(each[order], size), (weights, by_token, states))
    heads = [it.head if _is_native(it.hidden, it.head) else it.head.astype(it.hidden.dtype) for it in factors]

    def of_index(index: Array) -> tuple[Terms, Sequence[Array]]:
        chunk = jax.tree.map(lambda each: jax.lax.dynamic_slice_in_dim(each, index * size, size), tokens)
        weights, by_token, states = chunk
        rows = jnp.clip(count - index * size, 0, size)
        (logits, backward), *others = map(functools.partial(_logits, rows), factors, states, heads)
        terms, d_logits = of_chunk(logits, by_token, *(each for each, _ in others))
        weighted = {name: jnp.where(weights != 0, weights * term, 0) for name, term in terms.items()}
        return weighted, backward(weights[:, None] * d_logits)[:wanted]

    def add_chunk(index: Array, totals: tuple[Terms, list[Array]]) -> tuple[Terms, list[Array]]:
        (terms, more), gradients = of_index(index), list(totals[1])
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0)
        if wanted > 0:
            gradients[0] = put(gradients[0], more[0])
        if wanted > 1:
            gradients[1] += more[1]
        return jax.tree.map(put, totals[0], terms), gradients

    chunks = -(-count // size)
    if sharding.size("vocab") > 1:
        # The loop holds a collective, so all devices go round it together.
        chunks = jax.lax.pmax(chunks, jax.sharding.get_abstract_mesh().manual_axes)
    terms = dict.fromkeys(jax.eval_shape(lambda: of_index(chunks)[0]), jnp.zeros(len(tokens[0]), jnp.float32))
    zeros = [jnp.zeros_like(tokens[2][0]), jnp.zeros(own.head.shape, jnp.float32)][:wanted]
    terms, gradients = jax.lax.fori_loop(0, chunks, add_chunk, (terms, zeros))
    terms, by_hidden = jax.tree.map(lambda each: each[jnp.argsort(order)], (terms, gradients[:1]))
    return terms, by_hidden + gradients[1:]


def _is_native(states: Array, head: Array) -> bool:
    """The kernel skips a chunk's empty rows and widens a head as it goes, but its logits have the states' type."""
    return states.dtype == jnp.float32 and runs_natively("linear", states, head)


def _logits(
    rows: Array, of: Factors, states: Array, head: Array
) -> tuple[Logits, Callable[[Logits], Sequence[Array]]]:
    """With the way from their gradient to those by `states` and `head`. The first `rows` states are targets."""

    def from_products(products: Array) -> Logits:
        scale, cap = of.scale, of.soft_cap
        logits = scale * products if cap is None else cap * jnp.tanh(scale / cap * products)
        has_padding = sharding.size("vocab") * len(head) > of.vocab
        return jnp.where(own_tokens(len(head)) < of.vocab, logits, -jnp.inf) if has_padding else logits

    if _is_native(states, head):
        return jax.vjp(lambda x, it: from_products(grouped_linear(x, it[None], rows[None])), states, head)
    logits, to_products = jax.vjp(from_products, _product("te,ve->tv", states, head))

    def backward(d_logits: Logits) -> Sequence[Array]:
        d_products = to_products(d_logits)[0].astype(states.dtype)
        d_states = _product("tv,ve->te", d_products, head).astype(states.dtype)
        return d_states, _product("tv,te->ve", d_products, states)

    return logits, backward
