"""A device's part of a weight, and how it becomes what a layer computes with."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from headway.sharding.collectives import gather_over, is_over_gloo, mesh_axes, mesh_sizes
from headway.sharding.table import Split, parts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shard:
    """It stands for the weight, also inside a record, until `fetch`. A scan may have taken its first axis."""

    array: Array
    stored: Split = field(metadata={"static": True})
    seen: Split = field(metadata={"static": True})
    # The type that it travels in, if not its own. Its gradient travels back in its own.
    travels_as: DTypeLike | None = field(default=None, metadata={"static": True})
    # Its collectives bear this name in the compiled program, and so in a profile and in `plan --compile`.
    name: str = field(default="weight", metadata={"static": True})

    @property
    def moves(self) -> bool:
        return self.stored[-self.array.ndim :] != self.seen[-self.array.ndim :]


def fetch(tree: Any) -> Any:
    """Each `Shard` in the tree as its layer is to see it."""

    def of_shard(shard: Shard) -> Array:
        if not shard.moves:
            return shard.array
        dims = slice(-shard.array.ndim, None)
        move = partial(_moved, stored=shard.stored[dims], wanted=shard.seen[dims])
        with jax.named_scope(shard.name):
            if shard.travels_as in (None, shard.array.dtype):
                return move(shard.array)
            return _move_rounded(move, jax.typeof(shard.array), shard.travels_as, shard.array)

    return jax.tree.map(lambda leaf: of_shard(leaf) if _is_shard(leaf) else leaf, tree, is_leaf=_is_shard)


def own_layers(tree: Any, staged: bool) -> Any:
    """Of arrays with a first axis over layers, all the layers or those of this stage, padded with zeros."""
    first = mesh_axes("layer") if staged else ()

    def of_leaf(leaf: Any) -> Any:
        if not _is_shard(leaf):
            return _own_part(leaf, 0, first)
        wanted = (first, *(tuple(takewhile(lambda axis: axis not in first, it)) for it in leaf.stored[1:]))
        with jax.named_scope(leaf.name):
            return replace(leaf, array=_moved(leaf.array, leaf.stored, wanted), stored=wanted)

    return jax.tree.map(of_leaf, tree, is_leaf=_is_shard)


def gathered_again(tree: Any) -> Callable[..., bool] | None:
    """A remat policy that keeps everything but what was gathered, and what is made of the tree's weights alone.

    Without it, a device would hold every layer's whole weights by the end of the forward pass, and a pipeline
    their rounded copies for every tick.
    """
    shards = list(filter(_is_shard, jax.tree.leaves(tree, is_leaf=_is_shard)))
    if not (any(shard.moves for shard in shards) or mesh_axes("stream") or mesh_axes("layer")):
        return None
    shapes = {tuple(sorted(it.shape)) for it in jax.tree.leaves((shards, jax.eval_shape(fetch, shards)))}
    gathering = (jax.lax.concatenate_p, jax.lax.all_to_all_p) if is_over_gloo() else (jax.lax.all_gather_p,)

    def is_kept(primitive: Any, *operands: Any, **_: Any) -> bool:
        matrices = [tuple(sorted(it.shape)) for it in operands if sum(size > 1 for size in it.shape) > 1]
        return primitive not in gathering and not (matrices and shapes.issuperset(matrices))

    return is_kept


def _is_shard(node: Any) -> bool:
    return isinstance(node, Shard)


def _moved(array: Array, stored: Split, wanted: Split) -> Array:
    """This device's part as `wanted` splits the array: trade a split, gather what is too fine, and cut the rest."""
    now = list(stored)
    for dim, entry in enumerate(wanted):
        # A vocabulary or layers that do not divide are stored split along another dimension.
        source = next((other for other, held in enumerate(now) if entry and held[-1:] == entry), dim)
        if source != dim and not now[dim]:
            array = jax.lax.all_to_all(_padded(array, dim, entry), entry, dim, source, tiled=True)
            now[dim], now[source] = entry, now[source][:-1]
    for dim, entry in enumerate(wanted):
        kept = entry if now[dim][: len(entry)] == entry else ()
        if surplus := now[dim][len(kept) :]:
            array, now[dim] = gather_over(array, surplus, dim), kept
    for dim, entry in enumerate(wanted):
        array = array if now[dim] == entry else _own_part(array, dim, entry)
    return array


def _padded(array: Array, dim: int, axes: tuple[str, ...]) -> Array:
    missing = -array.shape[dim] % parts(axes, mesh_sizes())
    return (
        jnp.pad(array, [(0, missing * (other == dim)) for other in range(array.ndim)]) if missing else array
    )


def _own_part(array: Array, dim: int, axes: tuple[str, ...]) -> Array:
    if not axes:
        return array
    array = _padded(array, dim, axes)
    part = array.shape[dim] // parts(axes, mesh_sizes())
    return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index(axes) * part, part, dim)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _move_rounded(move: Callable[[Array], Array], like: Any, dtype: DTypeLike, array: Array) -> Array:
    """The weight travels in `dtype`, and its gradient back in the type of `like`."""
    return move(array.astype(dtype))


def _move_gradient(
    move: Callable[[Array], Array], like: Any, dtype: DTypeLike, _: None, back: Array
) -> tuple[Array]:
    return jax.linear_transpose(move, like)(back.astype(like.dtype))


_move_rounded.defvjp(lambda move, like, dtype, array: (move(array.astype(dtype)), None), _move_gradient)
