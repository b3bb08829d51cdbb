"""A function of one device's own weights and rows, run on every device of the active mesh."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from headway import models, sharding
from headway.config.settings import Remat
from headway.config.sharding import ShardingSettings
from headway.layers import Precision, Weights
from headway.layers.linear import Columns
from headway.models import Model
from headway.sharding.collectives import mesh_sizes
from headway.sharding.placement import DEFAULTS
from headway.sharding.shards import Shard, fetch
from headway.step.objective import NEXT_TOKEN, Batch, Objective, Terms, term_sums
from headway.step.state import TEACHER, Arrays

EVERYWHERE = PartitionSpec()


@dataclass(frozen=True)
class Devices:
    """On one device there are no placements, and each method does nothing but call what it is given."""

    model: Model
    placements: dict[str, sharding.Placement]
    objective: Objective = NEXT_TOKEN
    teacher: "Devices | None" = None
    # The start of the names that its weights travel under.
    prefix: str = ""

    @classmethod
    def active(cls, model: Model, settings: ShardingSettings, objective: Objective = NEXT_TOKEN) -> "Devices":
        sizes = mesh_sizes()
        if faults := models.layout_faults(model, sizes, objective.teacher):
            raise ValueError(f"{'; '.join(faults)}.")
        # The user's rules name the weights of the model that is trained.
        teacher = (
            replace(cls.active(objective.teacher, DEFAULTS), prefix=TEACHER) if objective.teacher else None
        )
        return cls(model, models.placements(model, sizes, settings) if sizes else {}, objective, teacher)

    def run(
        self, function: Callable[..., Any], outputs: Any, microbatches: int, batch: Batch, *trees: Arrays
    ) -> Any:
        """`function(batch, *trees)` with whole rows. `outputs` is `specs` of its results, or a prefix of that."""
        if not self.placements:
            return function(batch, *trees)
        batch = {name: _padded(array, microbatches) for name, array in batch.items()}
        rows = dict.fromkeys(batch, sharding.spec(("batch", None), batch["tokens"].shape))
        inputs = rows, *map(self.specs, trees)
        return sharding.on_shards(function, inputs, outputs, whole=bool(self.model.unaware))(batch, *trees)

    def specs(self, arrays: Arrays) -> dict[str, PartitionSpec]:
        of_teacher = self.teacher.placements if self.teacher else {}
        placed = self.placements | {TEACHER + name: it for name, it in of_teacher.items()}
        return {name: placed[name].spec if name in placed else EVERYWHERE for name in arrays}

    def sums(
        self,
        held: Arrays,
        batch: Batch,
        precision: Precision,
        remat: Remat,
        microbatches: int,
        histories: Arrays | None = None,
    ) -> Terms:
        """This device's share of each term, from its parts of the model's weights and of any teacher's."""
        own = {name: it for name, it in held.items() if not name.startswith(TEACHER)}
        others = {name.removeprefix(TEACHER): it for name, it in held.items() if name not in own}
        weights = self.weights(own, precision, histories)
        teacher = self.teacher.weights(others, precision) if self.teacher else None
        return term_sums(
            self.model, weights, batch, precision.dtype, remat, microbatches, self.objective, teacher
        )

    def weights(self, own: Arrays, precision: Precision, histories: Arrays | None = None) -> Weights:
        """What the model is called with. The blocks' weights stay apart until their block fetches them."""
        described = self.model.params
        if not self.placements:
            return self.model.tuning.attach(described, own, precision, histories)
        shards = {}
        for name, array in own.items():
            param, placement = described[name], self.placements[name]
            is_rounded = param.is_rounded and array.dtype == jnp.float32
            shards[name] = Shard(
                array,
                placement.stored,
                placement.seen,
                precision.dtype if is_rounded else None,
                self.prefix + name,
            )
        weights = self.model.tuning.attach(described, shards, precision, histories)
        weights |= {name: Columns(it) for name, it in weights.items() if self.placements[name].by_columns}
        return weights | fetch({name: it for name, it in weights.items() if described[name].layers is None})

    def summed_gradients(self, gradients: Arrays) -> Arrays:
        """Over the devices that hold the same part. The others' shares came back the way the weight went."""
        copies = {name: it.copied_over for name, it in self.placements.items() if it.copied_over}
        return {
            name: jax.lax.psum(it, copies[name]) if name in copies else it for name, it in gradients.items()
        }

    def summed(self, shares: Any) -> Any:
        return jax.lax.psum(shares, tuple(mesh_sizes())) if self.placements else shares

    def largest(self, statistics: Arrays) -> Arrays:
        return jax.lax.pmax(statistics, tuple(mesh_sizes())) if self.placements else statistics


def _padded(array: jax.Array, microbatches: int) -> jax.Array:
    """With empty rows and padding tokens, until every axis divides it."""
    multiples = sharding.row_multiple(mesh_sizes(), microbatches), sharding.length_multiple(mesh_sizes())
    missing = [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    if missing == [(0, 0), (0, 0)]:
        return array
    return jnp.pad(sharding.place(array, None if missing[0][1] else "batch", None), missing)
