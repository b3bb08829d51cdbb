"""Opening a run's data, while other threads compile its step and load its weights."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import jax

# Grain and Orbax import this, which changes tables of JAX's that another thread's tracing would be reading.
import jax.extend.core

from headway import hf
from headway.errors import Tell
from headway.step.state import Arrays, State
from headway.training import announcing, judging
from headway.training.branching import Parent
from headway.training.compiled import start_compiling
from headway.training.inputs import Inputs, open_inputs
from headway.training.job import Job
from headway.training.resuming import Earlier
from headway.training.sampling import Sampler
from headway.training.starting import can_load_ahead, load_ahead


@dataclass(frozen=True)
class Prepared:
    job: Job
    """With the settings that follow from the data's size."""
    inputs: Inputs
    sampler: Sampler | None
    compiling: Future[jax.stages.Compiled]
    loading: list[Future[tuple[Arrays, State]]]
    """The fixed weights and the first state, if they are under way. Whoever takes them removes them."""


def prepare(job: Job, earlier: Earlier | None, parent: Parent | None, tell: Tell) -> Prepared | None:
    """None if the earlier start has left nothing to do."""
    with _in_background() as background, ExitStack() as on_refusal:
        may_be_finished = earlier and earlier.folder.model.exists()
        compiling = None if may_be_finished else start_compiling(job, background, tell)
        is_new = not (earlier or parent)
        loading = [background.submit(load_ahead, job)] if is_new and can_load_ahead(job) else []
        # A notebook keeps the traceback, which would keep the state on the devices during the next try.
        on_refusal.callback(loading.clear)

        inputs = _open_data(job, earlier, parent, tell)
        job = replace(job, config=inputs.config)
        if earlier and earlier.is_finished(job.config, inputs.steps):
            return None
        _check_what_follows(job, inputs, earlier, parent)
        sampler = Sampler.open(job, inputs)

        compiling = compiling or start_compiling(job, background, tell)
        background.submit(import_module, "grain")  # The first batch needs it.
        on_refusal.pop_all()
    announcing.plan(job, inputs.steps, tell)
    return Prepared(job, inputs, sampler, compiling, loading)


@contextmanager
def _in_background() -> Iterator[Executor]:
    """Its work goes on after the block."""
    threads = ThreadPoolExecutor(3)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False)


def _open_data(job: Job, earlier: Earlier | None, parent: Parent | None, tell: Tell) -> Inputs:
    if parent:
        return open_inputs(job, tell, partial(parent.offset, job.config), parent.step)
    branch = (earlier and earlier.record.branch) or {}
    inputs = open_inputs(job, tell, lambda _: branch.get("offset", 0))
    if earlier and inputs.training:
        earlier.check_content(inputs.config, "data.train", inputs.training.fingerprint)
    return inputs


def _check_what_follows(job: Job, inputs: Inputs, earlier: Earlier | None, parent: Parent | None) -> None:
    """Refuse now what would fail in an evaluation, or at the end."""
    if parent:
        parent.check_length(inputs)
    judging.check_metric(job, inputs)
    if earlier:
        earlier.check_length(job.config, inputs.steps)
        hf.check_target(earlier.folder.model, job.source)
