"""One start of a run: claim the folder, prepare, loop and export."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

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
from headway.training import announcing, judging, processes
from headway.training.branching import Parent
from headway.training.compile_times import recording_compilations
from headway.training.compiled import compiled_update
from headway.training.exporting import export_weights
from headway.training.inputs import open_inputs
from headway.training.job import plan_job, with_absolute_paths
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
    compiler = ThreadPoolExecutor(1)
    with events.phase("init", since=started):
        tiers = Tiers(folder, config.checkpoint, events)
        config = with_absolute_paths(config).replace({"checkpoint.path": tiers.settings.path})
        if earlier := Earlier.find(folder, tiers.newest.step if tiers.newest else None):
            config = earlier.inherit(config, hardware.describe_devices())
        parent = Parent.open(config.train.from_run, tell) if config.train.from_run and not earlier else None
        judging.check_settings(config)
        own.check(config, earlier)
        job = own.attach(plan_job(parent.inherit(config) if parent else config, tell), earlier, tell)
        if parent:
            parent.check(job)
        elif not earlier:
            announcing.older_exports(config, tell)
        # With snapshots, this is a restart by the supervisor, which reads no weights but the fixed ones.
        is_warm = tiers.newest is not None and tiers.newest.tier == Tier.SNAPSHOT
        if earlier:
            earlier.check_settings(job.config)
            if not is_warm or job.model.tuning.frozen or job.objective.teacher:
                earlier.check_weights(job.config, job.fingerprints())

    with events.phase("preparation"):
        # A run compiles while it opens its data, unless it may have nothing left to do.
        update = None if earlier and folder.model.exists() else compiler.submit(compiled_update, job)
        if parent:
            inputs = open_inputs(job, tell, partial(parent.offset, job.config), parent.step)
        else:
            branch = (earlier and earlier.record.branch) or {}
            inputs = open_inputs(job, tell, lambda _: branch.get("offset", 0))
        job = replace(job, config=inputs.config)
        if earlier and inputs.training:
            earlier.check_content(job.config, "data.train", inputs.training.fingerprint)
        if earlier and earlier.is_finished(job.config, inputs.steps):
            last = earlier.record.exported_step or inputs.steps
            remedy = "" if earlier.record.stopped_early else " Raise train.steps or train.epochs to go on."
            tell(f"{folder.path} has finished, at step {last}.{remedy}")
            announcing.ending(folder, None, tell)
            return folder.outcome(last)
        if parent:
            parent.check_length(inputs)
        judging.check_metric(job, inputs)
        sampler = Sampler.open(job, inputs)
        if earlier:
            earlier.check_length(job.config, inputs.steps)
            hf.check_target(folder.model, job.source)
        update = update or compiler.submit(compiled_update, job)
        compiler.shutdown(wait=False)
        announcing.plan(job, inputs.steps, tell)

    with jax.set_mesh(job.mesh):
        start = Start(job, inputs, earlier, parent, sampler, tiers, events, tell, own.callbacks)
        state = start.train(update)
        last, weights = int(state.step), state.weights
        del state  # The export needs the optimiser's room.
        with events.phase("export"):
            assignment.leave_if_stale()
            export_weights(
                weights, job.model, job.source, job.tokenizer, folder, folder.model, job.config.export.dtype
            )
            if processes.is_leader():
                reason = start.why_it_ends() if last < inputs.steps else None
                folder.write_record(replace(folder.read_record(), exported_step=last, stopped_early=reason))
            processes.barrier()
    tell(f"Finished at step {last}. The model is in {folder.model}.")
    if processes.is_leader():
        announcing.ending(folder, Standing.of(start.notes), tell)
    return folder.outcome(last)
