"""One start of a run: claim the folder, prepare, loop and export."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module

import jax

from headway import assignment, hf, native
from headway.checkpoint.best import Standing
from headway.checkpoint.catalogue import Tier
from headway.claiming import claim, folder_for_training
from headway.config import Config
from headway.errors import Tell
from headway.events import Recorder
from headway.plan import hardware
from headway.report import reporting
from headway.rundir import Outcome, RunFolder
from headway.step.state import Arrays
from headway.training import announcing, judging, processes
from headway.training.branching import Parent
from headway.training.compile_times import recording_compilations
from headway.training.compiled import start_compiling
from headway.training.exporting import export_weights
from headway.training.inputs import Inputs, open_inputs
from headway.training.job import Job, plan_job, with_absolute_paths
from headway.training.own import NOTHING, Own
from headway.training.resuming import Earlier
from headway.training.sampling import Sampler
from headway.training.start import Start
from headway.training.tiers import Tiers


def train(config: Config, tell: Tell, started: float | None = None, own: Own = NOTHING) -> Outcome:
    """`started` is when the user asked, if that was before this call."""
    folder = folder_for_training(config)
    processes.connect(tell)
    hardware.require_devices()
    processes.check_settings(config)
    native.keep_memory()
    with ExitStack() as stack:
        # Under a supervisor, the controller holds the folder and reports on it.
        if not assignment.current():
            if processes.is_leader():
                stack.enter_context(claim(folder))
                stack.enter_context(reporting(folder.path, config, tell))
            processes.barrier()
        events = Recorder(folder.events, jax.process_index())
        with events.job(started), recording_compilations(events):
            return _train(
                config, folder, events, tell if processes.is_leader() else lambda text: None, started, own
            )


def _train(
    config: Config, folder: RunFolder, events: Recorder, tell: Tell, started: float | None, own: Own
) -> Outcome:
    with events.phase("init", since=started):
        tiers = Tiers(folder, config.checkpoint, events)
        job, earlier, parent = _plan(config, tiers, own, tell)

    with events.phase("preparation"), _in_background() as background:
        # A run compiles while it opens its data, unless it may have nothing left to do.
        update = None if earlier and folder.model.exists() else start_compiling(job, background, tell)
        inputs = _open_data(job, earlier, parent, tell)
        job = replace(job, config=inputs.config)
        if earlier and earlier.is_finished(job.config, inputs.steps):
            return _leave_finished(earlier, inputs.steps, tell)
        _check_what_follows(job, inputs, earlier, parent)
        sampler = Sampler.open(job, inputs)
        update = update or start_compiling(job, background, tell)
        background.submit(
            import_module, "grain"
        )  # The first batch needs it, and loading weights needs no Python.
        announcing.plan(job, inputs.steps, tell)

    with jax.set_mesh(job.mesh):
        start = Start(job, inputs, earlier, parent, sampler, tiers, events, tell, own.callbacks)
        state = start.train(update)
        last, weights = int(state.step), state.weights
        del state  # The export needs the optimiser's room.
        with events.phase("export"):
            _export(weights, job, folder, last, start.why_it_ends() if last < inputs.steps else None)

    tell(f"Finished at step {last}. The model is in {folder.model}.")
    if processes.is_leader():
        announcing.ending(folder, Standing.of(start.notes), tell)
    return folder.outcome(last)


def _plan(config: Config, tiers: Tiers, own: Own, tell: Tell) -> tuple[Job, Earlier | None, Parent | None]:
    """The job, with the earlier start that it resumes or the run that it branches off, once it fits them."""
    config = with_absolute_paths(config).replace({"checkpoint.path": tiers.settings.path})
    if earlier := Earlier.find(tiers.folder, tiers.newest.step if tiers.newest else None):
        config = earlier.inherit(config, hardware.describe_devices())
    parent = Parent.open(config.train.from_run, tell) if config.train.from_run and not earlier else None
    judging.check_settings(config)
    own.check(config, earlier)
    job = own.attach(plan_job(parent.inherit(config) if parent else config, tell), earlier, tell)
    if parent:
        parent.check(job)
    elif earlier:
        earlier.check_settings(job.config)
        # With snapshots, this is a restart by the supervisor, which reads no weights but the fixed ones.
        is_warm = tiers.newest is not None and tiers.newest.tier == Tier.SNAPSHOT
        if not is_warm or job.model.tuning.frozen or job.objective.teacher:
            earlier.check_weights(job.config, job.fingerprints())
    else:
        announcing.older_exports(config, tell)
    return job, earlier, parent


@contextmanager
def _in_background() -> Iterator[Executor]:
    """Its work goes on after the block."""
    threads = ThreadPoolExecutor(2)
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


def _leave_finished(earlier: Earlier, steps: int, tell: Tell) -> Outcome:
    last = earlier.record.exported_step or steps
    remedy = "" if earlier.record.stopped_early else " Raise train.steps or train.epochs to go on."
    tell(f"{earlier.folder.path} has finished, at step {last}.{remedy}")
    announcing.ending(earlier.folder, None, tell)
    return earlier.folder.outcome(last)


def _check_what_follows(job: Job, inputs: Inputs, earlier: Earlier | None, parent: Parent | None) -> None:
    """Refuse now what would fail in an evaluation, or at the end."""
    if parent:
        parent.check_length(inputs)
    judging.check_metric(job, inputs)
    if earlier:
        earlier.check_length(job.config, inputs.steps)
        hf.check_target(earlier.folder.model, job.source)


def _export(weights: Arrays, job: Job, folder: RunFolder, step: int, stopped_early: str | None) -> None:
    assignment.leave_if_stale()
    export_weights(
        weights, job.model, job.source, job.tokenizer, folder, folder.model, job.config.export.dtype
    )
    if processes.is_leader():
        folder.write_record(replace(folder.read_record(), exported_step=step, stopped_early=stopped_early))
    processes.barrier()
