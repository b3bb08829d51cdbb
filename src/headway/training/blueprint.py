"""All that the step is traced from.

The cache knows a step by these fields, and tracing is given nothing else. So no setting can shape the program and
miss its key.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from headway.config.optimizer import OptimizerSettings
from headway.config.settings import Remat
from headway.config.sharding import ShardingSettings
from headway.layers import Precision
from headway.models import Model
from headway.step.objective import Objective
from headway.step.optimizer import make_optimizer
from headway.step.state import TEACHER, State, fixed_layout, shardings, state_layout
from headway.step.unstacking import OwnOptimizer
from headway.step.update import update
from headway.training.job import Job, precision_of
from headway.training.spikes import skipping

# These reach the step only as its input, the learning rate.
SCHEDULE = ("learning_rate", "schedule", "warmup_steps", "decay_steps", "final_fraction")


@dataclass(frozen=True)
class Blueprint:
    model: Model
    objective: Objective
    settings: OptimizerSettings
    optimizer: OwnOptimizer | None
    precision: Precision
    split: ShardingSettings
    mesh: Mesh
    remat: Remat
    microbatches: int
    skips_bad_steps: bool
    batch: dict[str, jax.ShapeDtypeStruct]

    @classmethod
    def of(cls, job: Job) -> Self:
        config = job.config
        return cls(
            model=job.model,
            objective=job.objective,
            settings=config.optimizer.model_copy(update=dict.fromkeys(SCHEDULE)),
            optimizer=job.optimizer,
            precision=precision_of(config),
            split=config.sharding,
            mesh=job.mesh,
            remat=job.layout.remat,
            microbatches=job.layout.microbatches,
            skips_bad_steps=config.train.on_bad_loss == "skip",
            batch=job.feeder().layout(),
        )

    def state(self) -> State:
        optimizer = make_optimizer(self.model, self.settings, own=self.optimizer)
        return state_layout(self.model, optimizer, self.mesh, self.precision, self.split)

    def trace(self) -> jax.stages.Traced:
        """The mesh must be active, and may be abstract."""
        bound = partial(
            update,
            model=self.model,
            settings=self.settings,
            precision=self.precision,
            remat=self.remat,
            microbatches=self.microbatches,
            split=self.split,
            objective=self.objective,
            optimizer=self.optimizer,
            in_place=not self.skips_bad_steps,
        )
        state, fixed = self.state(), fixed_layout(self.model, self.mesh, self.split)
        if teacher := self.objective.teacher:
            fixed |= {TEACHER + name: it for name, it in fixed_layout(teacher, self.mesh).items()}
        rate = ceiling = jax.ShapeDtypeStruct((), jnp.float32)
        guarded, results = skipping(bound, self.skips_bad_steps), (shardings(state), state.step.sharding)
        # With every argument kept, the program's text says which of them it reads.
        step = jax.jit(guarded, donate_argnums=0, out_shardings=results, keep_unused=True)
        return step.trace(state, self.batch, rate, ceiling, fixed)
