"""The slow things that the first step waits for: the compiled update, the state and the fixed weights."""

from dataclasses import replace
from functools import partial

import jax
from jax.sharding import Mesh, Sharding

from headway import hf, hub, params
from headway.config import Config
from headway.config.sharding import ShardingSettings
from headway.data.untrained import check_chat_tokens
from headway.errors import Tell
from headway.hf.adapter import Adapter
from headway.models import Model
from headway.sharding.mesh import in_auto_mode, on_mesh
from headway.sharding.placement import DEFAULTS
from headway.step.objective import Batch
from headway.step.optimizer import make_optimizer
from headway.step.state import TEACHER, Arrays, State, first_state, fixed_layout, shardings
from headway.step.update import calibrate
from headway.training.blueprint import Blueprint
from headway.training.flags import compiler_options
from headway.training.inputs import Inputs
from headway.training.job import Job, precision_of

# Parameters. Loading cannot be stopped, and a larger model would fill the devices long after a refusal.
MOST_LOADED_AHEAD = 500_000_000


def compile_update(job: Job) -> jax.stages.Compiled:
    options = compiler_options(job.mesh, job.config.train.deterministic)
    with jax.set_mesh(job.mesh):
        return trace_update(job).lower().compile(dict(options))


def trace_update(job: Job) -> jax.stages.Traced:
    """For the job's mesh, which must be active and may be abstract."""
    return Blueprint.of(job).trace()


def saved_layout(job: Job) -> State:
    return Blueprint.of(job).state()


def fixed_weights(job: Job) -> Arrays:
    fixed = load_fixed(job.source, job.model, job.mesh, job.config.sharding)
    if job.teacher_source and (teacher := job.objective.teacher):
        fixed |= {
            TEACHER + name: it for name, it in load_fixed(job.teacher_source, teacher, job.mesh).items()
        }
    return fixed


def load_fixed(source: hub.Source, model: Model, mesh: Mesh, settings: ShardingSettings = DEFAULTS) -> Arrays:
    layout = fixed_layout(model, in_auto_mode(mesh), settings)
    return on_mesh(hf.load_weights(source, model, shardings(layout)), mesh) if layout else {}


def can_load_ahead(job: Job) -> bool:
    """Whether the first state may be made beside the data, which can yet be refused or change the weights.

    Several processes could not keep the collectives of two threads in one order.
    """
    models = [it for it in (job.model, job.objective.teacher) if it]
    sources = [job.teacher_source, None if job.config.model.init == "random" else job.source]
    return (
        jax.process_count() == 1
        and not job.config.data.initialize_chat_tokens
        and sum(param.size for model in models for param in model.params.values()) <= MOST_LOADED_AHEAD
        and all(hub.has_weights(source) for source in sources if source)
    )


def load_ahead(job: Job) -> tuple[Arrays, State]:
    with jax.set_mesh(job.mesh):
        return fixed_weights(job), first_state_of(job, _own_weights(job))


def first_state_of(job: Job, weights: Arrays) -> State:
    in_auto = replace(job, mesh=in_auto_mode(job.mesh))
    with jax.set_mesh(in_auto.mesh):
        optimizer = make_optimizer(job.model, job.config.optimizer, own=job.optimizer)
        state = first_state(job.model, on_mesh(weights, in_auto.mesh), optimizer, saved_layout(in_auto))
    return on_mesh(state, job.mesh)


def first_weights(job: Job, fixed: Arrays, inputs: Inputs, tell: Tell) -> Arrays:
    """Those of the first state."""
    weights = _own_weights(job)
    return weights | mended_tables(job, weights | fixed, inputs, tell)


def mended_tables(job: Job, weights: Arrays, inputs: Inputs, tell: Tell) -> Arrays:
    """Warns of chat tokens that the model never met, or returns new tables if the settings ask for that."""
    if job.config.model.init == "random":
        return {}
    names = f"{job.model.embedding.name}.weight", job.model.head_weight_name
    with jax.set_mesh(mesh := in_auto_mode(job.mesh)):
        tables = on_mesh({name: weights[name] for name in names}, mesh)
        mended = check_chat_tokens(tables, job.tokenizer, job.config.data, inputs.training, tell)
    return on_mesh(mended, job.mesh)


def _own_weights(job: Job) -> Arrays:
    # In explicit mode every device would draw each weight whole, and then keep its part.
    in_auto = replace(job, mesh=in_auto_mode(job.mesh))
    with jax.set_mesh(in_auto.mesh):
        placed = shardings(saved_layout(in_auto).weights)
        if job.config.model.init == "random":
            initialize = jax.jit(partial(params.initialize, job.model.params), out_shardings=placed)
            weights = initialize(jax.random.key(job.config.train.seed))
        else:
            weights = starting_weights(job.source, job.model, job.config, placed)
    return on_mesh(weights, job.mesh)


def starting_weights(source: hub.Source, model: Model, config: Config, placed: dict[str, Sharding]) -> Arrays:
    """Those in `placed`. A new adapter changes nothing yet."""
    described = model.params
    stored = {name: it for name, it in placed.items() if described[name].stored}
    weights = hf.load_weights(source, model, stored) if stored else {}
    if not (new := {name: it for name, it in placed.items() if name not in stored}):
        return weights
    if config.lora.adapter:
        return weights | Adapter.named(config.lora.adapter).weights(model, new)
    initialize = jax.jit(
        partial(params.initialize, {name: described[name] for name in new}), out_shardings=new
    )
    return weights | initialize(jax.random.key(config.train.seed))


def calibrated(state: State, batch: Batch, fixed: Arrays, job: Job) -> State:
    """Give delayed scaling a history before the first step, from that step's own batch."""
    config = job.config
    bound = partial(
        calibrate,
        model=job.model,
        precision=precision_of(config),
        remat=job.layout.remat,
        microbatches=job.layout.microbatches,
        split=config.sharding,
        objective=job.objective,
    )
    options = compiler_options(jax.sharding.get_mesh(), config.train.deterministic)
    measure = jax.jit(bound, out_shardings=shardings(state.statistics), compiler_options=dict(options))
    return state._replace(statistics=jax.block_until_ready(measure(state, batch, fixed)))
