"""One start of a run: claim the folder, prepare, loop and export."""

from contextlib import ExitStack
from dataclasses import replace

import jax

from headway import assignment, interpreter, native
from headway.checkpoint.best import Standing
from headway.checkpoint.catalogue import Tier
from headway.claiming import claim, folder_for_training
from headway.config import Config
from headway.errors import Tell, tell_nobody
from headway.events import Recorder
from headway.plan import hardware
from headway.report import reporting
from headway.rundir import Outcome, RunFolder
from headway.step.state import Arrays
from headway.training import announcing, judging, processes
from headway.training.branching import Parent
from headway.training.compile_times import recording_compilations
from headway.training.exporting import export_weights
from headway.training.job import Job, plan_job, with_absolute_paths
from headway.training.own import NOTHING, Own
from headway.training.preparing import prepare
from headway.training.resuming import Earlier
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
            say = tell if processes.is_leader() else tell_nobody
            return _train(config, folder, events, say, started, own)


def _train(
    config: Config, folder: RunFolder, events: Recorder, tell: Tell, started: float | None, own: Own
) -> Outcome:
    with interpreter.starting_up():
        with events.phase("init", since=started):
            tiers = Tiers(folder, config.checkpoint, events)
            job, earlier, parent = _plan(config, tiers, own, tell)
        with events.phase("preparation"):
            prepared = prepare(job, earlier, parent, tell)
    if prepared is None:
        return _leave_finished(folder, tell)
    start = Start(prepared, earlier, parent, tiers, events, tell, own.callbacks)
    with jax.set_mesh(job.mesh):
        weights, last = start.train()
        with events.phase("export"):
            _export(weights, start, last)
    return _finish(folder, last, Standing.of(start.notes), tell)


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


def _export(weights: Arrays, start: Start, step: int) -> None:
    job, folder = start.job, start.tiers.folder
    assignment.leave_if_stale()
    export_weights(
        weights, job.model, job.source, job.tokenizer, folder, folder.model, job.config.export.dtype
    )
    if processes.is_leader():
        stopped_early = start.why_it_ends() if step < start.inputs.steps else None
        folder.write_record(replace(folder.read_record(), exported_step=step, stopped_early=stopped_early))
    processes.barrier()


def _finish(folder: RunFolder, last: int, standing: Standing | None, tell: Tell) -> Outcome:
    tell(f"Finished at step {last}. The model is in {folder.model}.")
    if processes.is_leader():
        announcing.ending(folder, standing, tell)
    return folder.outcome(last)


def _leave_finished(folder: RunFolder, tell: Tell) -> Outcome:
    record = folder.read_record()
    last = record.exported_step or record.steps
    remedy = "" if record.stopped_early else " Raise train.steps or train.epochs to go on."
    tell(f"{folder.path} has finished, at step {last}.{remedy}")
    announcing.ending(folder, None, tell)
    return folder.outcome(last)
