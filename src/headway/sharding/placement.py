"""Where each weight of a tree lies: by the table, by the user's rules, or by columns where neither covers it."""

import difflib
import fnmatch
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from headway.config.sharding import MESH_AXES, ShardingSettings
from headway.errors import InputError, Tell
from headway.params import Param
from headway.sharding.collectives import OUTSIDE_LAYERS
from headway.sharding.table import RULES, Sizes, Split, as_spec, parts, split

DEFAULTS = ShardingSettings()
# A layer computes with its own part of these. Every other dimension is gathered for it.
COMPUTED_APART = ("heads", "kv_heads", "mlp", "expert", "vocab", "layer")
# Where these do not divide, the step pads them. The stored array is split along another dimension instead.
PADDED = ("vocab", "layer")
HEADS = ("heads", "kv_heads")


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    stored: Split
    seen: Split
    """How it is split when its layer computes with it."""
    sizes: tuple[tuple[str, int], ...]
    """The mesh's axes that have several devices."""
    unmatched: bool = False
    """It is a matrix that no rule splits."""
    by_columns: bool = False
    """`shard_unmatched` has split its outputs over `tensor`."""

    @property
    def spec(self) -> PartitionSpec:
        return as_spec(self.stored)

    @property
    def device_shape(self) -> tuple[int, ...]:
        return self._part(self.stored)

    @property
    def seen_shape(self) -> tuple[int, ...]:
        return self._part(self.seen)

    @property
    def copied_over(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.sizes if not any(name in entry for entry in self.stored))

    def _part(self, entries: Split) -> tuple[int, ...]:
        sizes = dict(self.sizes)
        return tuple(-(-size // parts(entry, sizes)) for size, entry in zip(self.shape, entries, strict=True))


def placements(
    tree: Any, sizes: Sizes, settings: ShardingSettings = DEFAULTS, *, whole: bool = False
) -> dict[str, Placement]:
    """For each leaf, by its dotted name. Leaves are `Param`s, or anything with a shape, which has no logical axes.

    With `whole`, layers are given whole weights.
    """
    params = described(tree)
    # In a tree with no such axis, "mlp" or "embed" is a part of a name like any other.
    logical = RULES.keys() & {axis for param in params.values() for axis in param.axes}
    _check_names(params, sizes, settings, logical)
    sizes = {name: size for name, size in sizes.items() if size > 1}
    return {name: _place(name, param, sizes, settings, logical, whole) for name, param in params.items()}


def shard(
    tree: Any,
    mesh: Mesh,
    *,
    rules: Mapping[str, Sequence[str | Sequence[str]]] | None = None,
    shard_unmatched: bool = False,
    unmatched_filter: str | None = None,
    tell: Tell = warnings.warn,
) -> Any:
    """Any tree of arrays, split over `mesh` as the `sharding` settings of these names say.

    `tell` is given the list of the weights that stay whole. Leaves that are no arrays are left as they are.
    """
    chosen = {"rules": rules or {}, "shard_unmatched": shard_unmatched, "unmatched_filter": unmatched_filter}
    placed = placements(tree, mesh.shape, ShardingSettings.model_validate(chosen))
    if unmatched := {name: it.shape for name, it in placed.items() if it.unmatched}:
        tell(f"No rule splits these weights, so they stay whole: {listed(unmatched)}.")

    def put(path: Any, leaf: Any) -> Any:
        placement = placed.get(_name(path))
        return jax.device_put(leaf, NamedSharding(mesh, placement.spec)) if placement else leaf

    return jax.tree.map_with_path(put, tree)


def described(tree: Any) -> dict[str, Param]:
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if (name := _name(path)) in found:
            raise ValueError(f"Two leaves of the tree have the name {name}. Rename one of them.")
        if hasattr(leaf, "shape"):
            shape = tuple(leaf.shape)
            found[name] = leaf if isinstance(leaf, Param) else Param(shape, (None,) * len(shape))
    return found


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def listed(shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Largest first, each with its size in float32."""
    ordered = sorted(shapes.items(), key=lambda item: -math.prod(item[1]))
    return ", ".join(f"{name} {list(shape)} ({in_bytes(4 * math.prod(shape))})" for name, shape in ordered)


def in_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def matches(pattern: str, name: str) -> bool:
    """A regular expression that is found in the name, or a glob of all of it."""
    try:
        return fnmatch.fnmatchcase(name, pattern) or bool(re.search(pattern, name))
    except re.error:
        return False


def units(param: Param) -> tuple[int, ...]:
    """The shape, with heads counted whole."""
    return tuple(
        n // param.unit if axis in HEADS else n for n, axis in zip(param.shape, param.axes, strict=True)
    )


def is_vector(param: Param) -> bool:
    """An adapter, and a weight's scales, are thin enough to count as vectors."""
    return len(param.shape) - (param.layers is not None) < 2 or param.belongs_to is not None


def _place(
    name: str, param: Param, sizes: Sizes, settings: ShardingSettings, logical: Set[str], whole: bool
) -> Placement:
    apart = {axis: RULES[axis] for axis in COMPUTED_APART if not whole or axis in OUTSIDE_LAYERS}
    # Zero divides by everything, as a padded size does.
    counts = [0 if axis in PADDED else count for count, axis in zip(units(param), param.axes, strict=True)]
    seen = split(param.axes, counts, sizes, apart)
    if whole and param.layers is not None:
        seen = (seen[0], *[()] * (len(seen) - 1))
    table = {**RULES, **{axis: _flat(entries) for axis, entries in settings.rules.items() if axis in logical}}
    stored = split(param.axes, units(param), sizes, table)
    placement = Placement(param.shape, stored, seen, tuple(sizes.items()))
    patterns = (pattern for pattern in settings.rules if pattern not in logical and matches(pattern, name))
    if (pattern := next(patterns, None)) is not None:
        return replace(
            placement, stored=_by_rule(name, param, stored, sizes, pattern, settings.rules[pattern])
        )
    if is_vector(param):
        return placement
    for axis in PADDED:
        for mesh_axis in table[axis] if axis in param.axes else ():
            placement = _also_split(placement, mesh_axis, range(len(stored)))
    return _split_or_mark(name, param, placement, settings)


def _split_or_mark(name: str, param: Param, placement: Placement, settings: ShardingSettings) -> Placement:
    """A matrix that stays whole over the axis that should split it is marked so, or split by columns if asked."""
    sizes, rank = dict(placement.sizes), len(param.shape)
    foreign = (axis for axis in reversed(list(sizes)) if axis not in MESH_AXES)
    splitter = next((axis for axis in ("tensor", "fsdp", *foreign) if axis in sizes), None)
    is_covered = any(axis in settings.rules for axis in param.axes if axis) or (
        splitter == "tensor" and "kv_heads" in param.axes
    )
    if splitter is None or splitter not in placement.copied_over or is_covered:
        return placement
    if settings.shard_unmatched and matches(settings.unmatched_filter or "", name):
        # PyTorch's weights are [outputs, inputs], and JAX's kernels [inputs, outputs].
        columns = rank - (2 if name.endswith("weight") else 1)
        placement = _also_split(placement, splitter, [columns, *range(rank)], first=True)
        placement = replace(
            placement, by_columns=splitter == "tensor" and splitter in placement.stored[columns]
        )
    return replace(placement, unmatched=splitter in placement.copied_over)


def _also_split(placement: Placement, axis: str, dims: Iterable[int], first: bool = False) -> Placement:
    """Over `axis` too, along the first of `dims` that it divides and that is gathered for the layer."""
    sizes = dict(placement.sizes)
    for dim in dims if axis in placement.copied_over else ():
        if not placement.seen[dim] and placement.device_shape[dim] % sizes[axis] == 0:
            entry = (axis, *placement.stored[dim]) if first else (*placement.stored[dim], axis)
            return replace(placement, stored=(*placement.stored[:dim], entry, *placement.stored[dim + 1 :]))
    return placement


def _by_rule(
    name: str, param: Param, default: Split, sizes: Sizes, pattern: str, rule: Sequence[Any]
) -> Split:
    """A rule may leave out the axis over layers, and an empty one splits nothing."""
    stacked = int(param.layers is not None)
    place = f"sharding.rules: {pattern!r} matches {name} {list(param.shape)}"
    entries = [tuple(axis for axis in _flat([entry]) if axis in sizes) for entry in rule]
    entries = entries or [()] * (len(param.shape) - stacked)
    if stacked and len(entries) == len(param.shape) - 1:
        entries.insert(0, tuple(axis for axis in default[0] if axis not in _flat(entries)))
    if len(entries) != len(param.shape):
        raise InputError(
            f"{place}, and gives {len(rule)} dimension(s). Give one entry for each of its "
            f'{len(param.shape) - stacked}, with "" for one that stays whole, or narrow the pattern.'
        )
    for size, entry in zip(param.shape, entries, strict=True):
        if size % parts(entry, sizes):
            raise InputError(
                f"{place}, whose {size:,} does not divide by {' x '.join(entry)} = {parts(entry, sizes)}. "
                "Split another dimension, or choose another size."
            )
    return tuple(entries)


def _flat(entries: Iterable[str | Sequence[str]]) -> list[str]:
    return [axis for entry in entries for axis in ([entry] if isinstance(entry, str) else entry) if axis]


def _check_names(
    params: Mapping[str, Param], sizes: Sizes, settings: ShardingSettings, logical: Set[str]
) -> None:
    known = list(dict.fromkeys([*MESH_AXES, *sizes]))
    for pattern, rule in settings.rules.items():
        axes = _flat(rule)
        if wrong := [axis for axis in axes if axis not in known or axes.count(axis) > 1]:
            raise InputError(
                f"sharding.rules: {pattern!r} cannot be split over {wrong[0]!r}. "
                f"Name each of {', '.join(known)} at most once."
            )
        if pattern not in logical:
            _check_pattern("sharding.rules", pattern, params)
    if settings.unmatched_filter:
        _check_pattern("sharding.unmatched_filter", settings.unmatched_filter, params)


def _check_pattern(setting: str, pattern: str, names: Mapping[str, Param]) -> None:
    if not any(matches(pattern, name) for name in names):
        nearest = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
        raise InputError(
            f"{setting}: {pattern!r} matches no weight. Give a part of a name, a regular expression or a glob. "
            f"The nearest names are {', '.join(nearest)}."
        )
