"""Taking tokens to their experts, on whichever device those lie, and bringing the outputs back.

A token makes a row for each of its experts, and a device multiplies its rows in the order of its experts. No row
is dropped. Room for the worst case would grow with the devices, so a device has room for `SLACK` times the even
load, and takes what exceeds that in further rounds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from headway import sharding
from headway.ops.backend import target_platform
from headway.ops.experts import sum_rows, take_rows

SLACK = 2

Tokens = Float[Array, "tokens embed"]
Rows = Float[Array, "rows embed"]
Choices = Int[Array, "tokens active"]
# (weights, rows, their shares, how many each of the device's experts has). Rows after the last must give zeros.
Compute = Callable[[Any, Rows, Float[Array, "rows 1"], Int[Array, " experts"]], Rows]
# The tokens, their shares and the weights.
Inputs = tuple[Tokens, Float[Array, "tokens active"], Any]


class Sorted(NamedTuple):
    """The choices in the order of their experts."""

    order: Int[Array, " rows"]  # The choice that each row is.
    places: Choices  # The row that each choice is.
    sizes: Int[Array, "*devices experts"]


def dispatch(
    compute: Compute,
    weights: Any,
    count: int,
    x: Tokens,
    experts: Choices,
    shares: Float[Array, "tokens active"],
) -> Tokens:
    """Each token's sum of `compute` over its experts. A choice of `count`, one past the last expert, is none."""
    devices = sharding.size("expert")
    own, (tokens, active) = count // devices, experts.shape
    most = devices * tokens * min(active, own)
    room = min(most, SLACK * tokens * active)

    def in_rounds(one_round: Callable[..., Tokens], rows: Array, plan: Sorted, inputs: Inputs) -> Tokens:
        run = partial(one_round, compute, room)
        return run(0, plan, inputs) if room == most else _in_rounds(run, -(-rows // room), plan, inputs)

    if devices > 1 and has_ragged_exchange():
        plan = _sort(experts, count)
        plan = plan._replace(sizes=sharding.gather(plan.sizes[None], "expert", 0))
        busiest = plan.sizes.reshape(devices, devices, own).sum(axis=(0, 2)).max()
        return in_rounds(_exchanged, busiest, plan, (x, shares, weights))
    x, experts, shares = (sharding.gather(each, "expert", 0) for each in (x, experts, shares))
    plan = _sort(jnp.where(experts // own == sharding.index("expert"), experts % own, own), own)
    return sharding.scatter(in_rounds(_at_hand, plan.sizes.sum(), plan, (x, shares, weights)), "expert", 0)


def has_ragged_exchange() -> bool:
    """XLA has none for a CPU. There, each device gathers all the tokens, and picks its own rows."""
    return target_platform() != "cpu"


def _sort(experts: Choices, count: int) -> Sorted:
    numbers = jnp.arange(experts.size)
    in_order, order = jax.lax.sort_key_val(experts.ravel(), numbers)
    places = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    return Sorted(order, places.reshape(experts.shape), jnp.bincount(in_order, length=count + 1)[:-1])


def _at_hand(compute: Compute, room: int, number: Array | int, plan: Sorted, inputs: Inputs) -> Tokens:
    """One round, on a device that holds all the tokens."""
    x, shares, weights = inputs
    first = number * room
    order = jax.lax.dynamic_slice_in_dim(jnp.pad(plan.order, (0, -len(plan.order) % room)), first, room)
    places = plan.places - first
    sizes = jnp.diff(jnp.clip(jnp.cumsum(plan.sizes) - first, 0, room), prepend=0)
    return _collect(
        compute(weights, *_rows(x, shares, order, places), sizes), order // shares.shape[1], places
    )


def _exchanged(compute: Compute, room: int, number: Array | int, plan: Sorted, inputs: Inputs) -> Tokens:
    """One round, in which each device sends the others just their rows."""
    x, shares, weights = inputs
    devices, here = len(plan.sizes), sharding.index("expert")
    # A run is what one device has for one expert. These tables are [sender, receiver, receiver's expert].
    whole = plan.sizes.reshape(devices, devices, -1)
    by_receiver = whole.transpose(1, 2, 0)
    starts = _starts(by_receiver.reshape(devices, -1)).reshape(by_receiver.shape).transpose(2, 0, 1)
    starts -= number * room
    targets = jnp.clip(starts, 0, room)
    sizes = jnp.clip(starts + whole, 0, room) - targets
    sources = _starts(plan.sizes).reshape(whole.shape) + jnp.clip(-starts, 0, whole)

    sent, received = sizes[here].ravel(), sizes[:, here].ravel()
    out = Runs(sources[here].ravel(), sent, targets[here].ravel(), received)
    back = Runs(targets[:, here].ravel(), received, sources[:, here].ravel(), sent)
    own = _rows(x, shares, plan.order, plan.places)
    rows, row_shares = (_send((len(each), room), each, out, back) for each in own)
    computed = compute(weights, rows, row_shares, sizes[:, here].sum(axis=0))
    outputs = _send((room, shares.size), computed, back, out)
    return _collect(outputs, plan.order // shares.shape[1], plan.places)


def _starts(sizes: Array) -> Array:
    return jnp.cumsum(sizes, axis=-1) - sizes


def _rows(x: Tokens, shares: Array, order: Array, places: Choices) -> tuple[Rows, Array]:
    return (
        _spread(x, order // shares.shape[1], places),
        _spread(shares.reshape(-1, 1), order, places.reshape(-1, 1)),
    )


class Runs(NamedTuple):
    """As `ragged_all_to_all` takes them, with as many runs for each device as it has experts."""

    sources: Array
    sent: Array
    targets: Array
    received: Array


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _send(lengths: tuple[int, int], rows: Rows, out: Runs, back: Runs) -> Rows:
    """JAX's own gradient would exchange the offsets again, to learn the way `back`."""
    empty = jnp.zeros((lengths[1], rows.shape[1]), rows.dtype)
    return jax.lax.ragged_all_to_all(rows, empty, *out, axis_name=sharding.mesh_axes("expert"))


_send.defvjp(
    lambda lengths, rows, out, back: (_send(lengths, rows, out, back), (back, out)),
    lambda lengths, ways, gradient: (_send(lengths[::-1], gradient, *ways), None, None),
)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_rounds(run: Callable[..., Tokens], rounds: Array, plan: Sorted, inputs: Inputs) -> Tokens:
    """The sum of the rounds. Only the first keeps values for the backward pass, which repeats the others."""
    return _rounds_forward(run, rounds, plan, inputs)[0]


def _rounds_forward(
    run: Callable[..., Tokens], rounds: Array, plan: Sorted, inputs: Inputs
) -> tuple[Tokens, Any]:
    first, of_first = jax.vjp(partial(run, 0, plan), inputs)
    total = jax.lax.fori_loop(1, rounds, lambda number, total: total + run(number, plan, inputs), first)
    return total, (of_first, rounds, plan, inputs)


def _rounds_backward(run: Callable[..., Tokens], kept: Any, gradient: Tokens) -> tuple[None, None, Inputs]:
    of_first, rounds, plan, inputs = kept

    def add(number: Array, totals: Inputs) -> Inputs:
        return jax.tree.map(jnp.add, totals, *jax.vjp(partial(run, number, plan), inputs)[1](gradient))

    return None, None, jax.lax.fori_loop(1, rounds, add, *of_first(gradient))


_in_rounds.defvjp(_rounds_forward, _rounds_backward)


# Each of these two is the other's gradient. JAX would derive a scatter, which is slow and adds in any order.
@jax.custom_vjp
def _spread(x: Tokens, sources: Int[Array, " rows"], places: Choices) -> Rows:
    return take_rows(x, sources)


@jax.custom_vjp
def _collect(x: Rows, sources: Int[Array, " rows"], places: Choices) -> Tokens:
    """A place outside the rows belongs to another round."""
    return sum_rows(x, places)


_spread.defvjp(
    lambda x, *moves: (_spread(x, *moves), moves), lambda moves, back: (_collect(back, *moves), None, None)
)
_collect.defvjp(
    lambda x, *moves: (_collect(x, *moves), moves), lambda moves, back: (_spread(back, *moves), None, None)
)
