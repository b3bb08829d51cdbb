"""From the state that a start finds, through the loop with its hooks, to the last state."""

from collections.abc import Sequence

import jax

from headway import interpreter
from headway.checkpoint.best import STANDING, Standing
from headway.checkpoint.catalogue import Tier
from headway.errors import HeadwayError, Tell, tell_nobody
from headway.events import Recorder
from headway.plan import hardware
from headway.step.state import Arrays, State
from headway.training import announcing, judging, processes
from headway.training.branching import Parent
from headway.training.callbacks import Callback, Callbacks
from headway.training.hooks import Hook, Step
from headway.training.loop import Loop
from headway.training.measuring import ENDED, UNEVALUATED, Evaluation, Metrics
from headway.training.preparing import Prepared
from headway.training.profiling import Profiler
from headway.training.progress import Progress
from headway.training.recording import record_start
from headway.training.reference import Reference
from headway.training.resuming import Earlier
from headway.training.saving import Saving
from headway.training.signals import StopRequest
from headway.training.snapshotting import Snapshotting
from headway.training.spikes import Guard, RollBack, Update
from headway.training.starting import (
    first_state_of,
    first_weights,
    fixed_weights,
    mended_tables,
    saved_layout,
)
from headway.training.tiers import Notes, Restored, Tiers


class Start:
    def __init__(
        self,
        prepared: Prepared,
        earlier: Earlier | None,
        parent: Parent | None,
        tiers: Tiers,
        events: Recorder,
        tell: Tell,
        callbacks: Sequence[Callback],
    ) -> None:
        self.prepared, self.job, self.inputs = prepared, prepared.job, prepared.inputs
        self.earlier, self.parent, self.tiers = earlier, parent, tiers
        self.events, self.tell, self.callbacks = events, tell, callbacks
        self.basis = judging.basis_of(self.inputs)
        self.notes: Notes = {}
        self.fixed: Arrays = {}
        self.stop = StopRequest()

    def train(self) -> tuple[Arrays, int]:
        """From the newest saved state, or the first, to the last weights and step, whose checkpoint is then whole."""
        with interpreter.starting_up():
            state, done = self._find_state()
            with self.events.phase("compilation"):
                update: Update = self.prepared.compiling.result()
                processes.barrier()
        self._put_on_record()
        guard = Guard(self.job.config.train, self.notes, self.events, self.tell)
        scoring = self._score_pairs(guard, state, done)
        self._catch_up(state, done)
        if self.why_it_ends():
            return state.weights, int(state.step)
        with self.stop:
            while True:
                hooks = [*scoring, *self._hooks(done)]
                loop = Loop(self.job, update, self.fixed, self.inputs, guard, self.events, self.stop, hooks)
                try:
                    state = loop.run(state, done)
                    return state.weights, int(state.step)
                except RollBack as error:
                    # The traceback would keep the bad state on the devices.
                    request = error.with_traceback(None)
                state, done = self._roll_back(request, guard)

    def why_it_ends(self) -> str | None:
        """If the run is to take no more steps, whatever its length."""
        if (ended := self.notes.get(ENDED)) and ended["of_steps"] == self.inputs.steps:
            return ended["reason"]
        return judging.why_to_stop(Standing.of(self.notes), self.job.config.evaluation)

    def _find_state(self) -> tuple[State, int]:
        with self.events.phase("checkpoint_restore" if self.earlier else "preparation"):
            restored = self.tiers.restore(saved_layout(self.job))
            if processes.is_leader():
                self.tiers.catalogue.claim()
            if self.earlier:
                announcing.resume(
                    self.earlier, restored and restored.saved, self.job, self.inputs.steps, self.tell
                )
        with self.events.phase("preparation"):
            if self.prepared.loading and not restored:
                self.fixed, state = self.prepared.loading.pop().result()
                mended_tables(self.job, state.weights | self.fixed, self.inputs, self.tell)
                return state, 0
            self.prepared.loading.clear()
            self.fixed = fixed_weights(self.job)
        if self.parent:
            with self.events.phase("checkpoint_restore"):
                state, self.notes = self.parent.restore(self.job, self.inputs, self.tell)
            self._forget_another_basis()
            return state, self.parent.step
        with self.events.phase("preparation"):
            state, done = self._or_first(restored)
        if restored and self.earlier:
            self._take_notes(restored, self.earlier)
            self._make_durable(restored, self.earlier)
        return state, done

    def _take_notes(self, restored: Restored, earlier: Earlier) -> None:
        """Those that still hold."""
        self.notes |= restored.notes
        if restored.saved.tier != Tier.SNAPSHOT or earlier.record.devices != hardware.describe_devices():
            for measured in ("peak_flops", "snapshot_seconds"):
                self.notes.pop(measured, None)
        self._forget_another_basis()
        if self.notes.get(ENDED, {}).get("of_steps") != self.inputs.steps:
            self.notes.pop(ENDED, None)

    def _make_durable(self, restored: Restored, earlier: Earlier) -> None:
        """The record is about to forget a former path, and no step may be left that would save."""
        if processes.is_leader():
            self.tiers.carry_best()
        tier, done = restored.saved.tier, restored.saved.step
        is_last = done == self.inputs.steps or self.why_it_ends() is not None
        standing, kept = Standing.of(self.notes), earlier.record.best or {}
        is_unsaved_best = standing is not None and standing.step == done != kept.get("step")
        if tier == Tier.FORMER_PATH or (tier == Tier.SNAPSHOT and (is_last or is_unsaved_best)):
            processes.barrier()
            self._saving().save_and_wait(done, restored.state)

    def _put_on_record(self) -> None:
        with self.events.phase("preparation"):
            # Only now is it known which back ends passed their trials.
            announcing.kernels(self.job, self.tell)
            if processes.is_leader():
                record_start(self.job, self.inputs, self.tiers, self.earlier, self.parent, self.tell)
            # A CPU's peak is measured, and MFU must not jump when another process comes to lead.
            peaks = processes.from_all(self.notes.get("peak_flops") or hardware.peak_flops())
            peak = self.notes["peak_flops"] = float(peaks.max())
            self.events.record("setup", devices=jax.device_count(), peak_flops=peak, steps=self.inputs.steps)

    def _roll_back(self, request: RollBack, guard: Guard) -> tuple[State, int]:
        with self.events.phase("checkpoint_restore"):
            has_beginning = not self.job.config.train.from_run
            restored = self.tiers.roll_back(request.to, saved_layout(self.job), has_beginning)
            state, done = self._or_first(restored)
            notes = restored.notes if restored else {}
            guard.rolled_back(request, done, notes)
            self.notes[STANDING] = notes.get(STANDING)
            self._forget_another_basis()
        return state, done

    def _forget_another_basis(self) -> None:
        standing = Standing.of(self.notes)
        if standing and standing.basis != self.basis and self.inputs.evaluation_sets:
            self.tell(
                "The evaluation's data or metric has changed, so the best step and the patience start anew."
            )
            del self.notes[STANDING]

    def _catch_up(self, state: State, done: int) -> None:
        """Finish an evaluation that a signal cut short, and make a branch's first state its own."""
        step = Step(done, state, self.fixed, self.notes.pop(UNEVALUATED, {}), done == self.inputs.steps, 0.0)
        if step.metrics:
            self._evaluation().evaluate(step)
            if processes.is_leader():
                self.tiers.folder.append_metrics(step.metrics)
        if self.parent or step.ends_early or (step.is_best and self.job.config.checkpoint.keep_best):
            processes.barrier()
            self._saving().save_and_wait(done, state, step.is_last)

    def _or_first(self, restored: Restored | None) -> tuple[State, int]:
        if restored:
            return restored.state, restored.saved.step
        if self.job.config.train.from_run:
            raise HeadwayError(
                f"no saved step of the branch {self.tiers.folder.path} is whole. "
                "Repeat the command to branch off again."
            )
        return first_state_of(self.job, first_weights(self.job, self.fixed, self.inputs, self.tell)), 0

    def _score_pairs(self, guard: Guard, state: State, done: int) -> list[Hook]:
        """What DPO compares with, and the hook that keeps it complete."""
        if self.job.config.train.objective != "dpo":
            return []

        def load() -> Arrays:
            return first_weights(self.job, self.fixed, self.inputs, tell_nobody) | self.fixed

        with self.events.phase("preparation"):
            reference = Reference(
                self.job, self.inputs, guard, self.tiers.folder, load, self.events, self.tell
            )
            reference.read(self.parent.run.folder if self.parent else self.tiers.folder)
            reference.start(done, None if done else state.weights | self.fixed)
        return [reference]

    def _hooks(self, done: int) -> list[Hook]:
        config, folder, events, tell = self.job.config, self.tiers.folder, self.events, self.tell
        return [
            Profiler(config.metrics.profile_steps, folder.path, events, tell),
            Metrics(folder, self.notes["peak_flops"]),
            self._evaluation(),
            Progress(done, self.inputs.steps, visible=processes.is_leader()),
            Snapshotting(self.tiers, self.notes, config.cluster.hosts_on_a_machine, events, tell),
            self._saving(),
            Callbacks(self.callbacks, self.stop),
        ]

    def _evaluation(self) -> Evaluation:
        sampler = self.prepared.sampler
        return Evaluation(
            self.job, self.inputs, sampler, self.basis, self.notes, self.stop, self.events, self.tell
        )

    def _saving(self) -> Saving:
        train = self.job.config.train
        reach = train.rollback_steps if train.on_bad_loss == "rollback" else 0
        return Saving(self.tiers, self.notes, self.events, self.job.layout.saves_in_place, reach)
