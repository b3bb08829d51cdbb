"""How arrays are split over devices: the table, the mesh, each weight's place, and the collectives."""

from headway.config.sharding import MESH_AXES
from headway.sharding.collectives import (
    exchange,
    gather,
    index,
    mesh_axes,
    on_shards,
    own,
    scatter,
    shift,
    size,
    total,
)
from headway.sharding.mesh import abstract_mesh, make_mesh
from headway.sharding.padding import length_multiple, rounds, row_multiple
from headway.sharding.placement import Placement, placements, shard
from headway.sharding.stretches import balanced, in_order, own_stretches, stretch_starts
from headway.sharding.table import RULES, Axes, named, place, spec

__all__ = [
    "MESH_AXES",
    "RULES",
    "Axes",
    "Placement",
    "abstract_mesh",
    "balanced",
    "exchange",
    "gather",
    "in_order",
    "index",
    "length_multiple",
    "make_mesh",
    "mesh_axes",
    "named",
    "on_shards",
    "own",
    "own_stretches",
    "place",
    "placements",
    "rounds",
    "row_multiple",
    "scatter",
    "shard",
    "shift",
    "size",
    "spec",
    "stretch_starts",
    "total",
]
