"""The table that maps logical axes onto the mesh, and the one helper that places an array by it."""

import math
from collections.abc import Iterable, Mapping, Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from headway.config.sharding import MESH_AXES

Axes = tuple[str | None, ...]
Sizes = Mapping[str, int]
# The mesh axes that split each dimension of an array, the slowest first.
Split = tuple[tuple[str, ...], ...]

# A logical axis that is absent here is never split. Within one array a mesh axis goes to the first
# dimension that asks for it, so `embed` is split in a weight and whole in an activation.
RULES: Mapping[str, tuple[str, ...]] = {
    # Outside the pipeline and the experts, their devices each take rows of their own.
    "batch": ("data", "stage", "fsdp", "expert"),
    "length": ("sequence",),
    # The tokens of `length` once more, between layers.
    "stream": ("tensor",),
    "embed": ("fsdp", "stage"),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    # Stored like `heads`, but gathered for a layer whose own part of it is not one run.
    "channels": ("tensor",),
    "expert": ("expert",),
    "layer": ("stage",),
}


def split(
    axes: Axes, shape: Sequence[int], sizes: Sizes, rules: Mapping[str, Sequence[str]] = RULES
) -> Split:
    """What the table gives each dimension. A mesh axis that does not divide it is passed over."""
    free = {name: size for name, size in sizes.items() if size > 1}
    entries = []
    for axis, left in zip(axes, shape, strict=True):
        entry = []
        for name in rules.get(axis or "", ()):
            if name in free and left % free[name] == 0:
                left //= free.pop(name)
                entry.append(name)
        entries.append(tuple(entry))
    return tuple(entries)


def parts(axes: Iterable[str], sizes: Sizes) -> int:
    return math.prod(sizes.get(name, 1) for name in axes)


def as_spec(entries: Split) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in entries))


def spec(axes: Axes, shape: Sequence[int], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    """How an array is split on `mesh` (by default the active one). A size that does not divide stays whole."""
    return as_spec(split(axes, shape, (mesh or jax.sharding.get_abstract_mesh()).shape))


def named(mesh: Mesh, axes: Axes, shape: Sequence[int]) -> NamedSharding:
    return NamedSharding(mesh, spec(axes, shape, mesh))


def place(array: jax.Array, *axes: str | None) -> jax.Array:
    """Lay `array` out as its logical axes say, on the mesh that `jax.set_mesh` made active, if any."""
    return lay_out(array, spec(axes, array.shape))


def lay_out(array: jax.Array, layout: PartitionSpec) -> jax.Array:
    """In auto mode and explicit mode alike. Inside a `shard_map` an array is one device's already."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1 or mesh.manual_axes:
        return array
    if mesh.explicit_axes:
        return jax.sharding.reshard(array, layout)
    return jax.lax.with_sharding_constraint(array, layout)


def describe(sizes: Sizes) -> str:
    return " x ".join(f"{name} {sizes[name]}" for name in MESH_AXES if sizes.get(name, 1) > 1) or "one device"
