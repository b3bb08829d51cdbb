"""The hook that saves durable steps."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import jax

from headway import assignment, goodput
from headway.checkpoint.best import ONLY_AS_BEST, Retention
from headway.checkpoint.patience import Patience
from headway.checkpoint.writing import Save, Status
from headway.config.checkpoint import duration_seconds
from headway.errors import HeadwayError, tell
from headway.events import Recorder
from headway.shelf import Away, cause
from headway.step.state import State
from headway.training import intervals, processes
from headway.training.hooks import Hook, Step
from headway.training.tiers import Notes, Tiers

POLL_SECONDS = 0.02


class Saving(Hook):
    """Unsupervised, a save that fails stops the run. Supervised, the run goes on, and so do its snapshots."""

    def __init__(
        self, tiers: Tiers, notes: Notes, events: Recorder, in_place: bool = False, reach: int = 0
    ) -> None:
        """`in_place` is for a run with no room for a copy of its state. Its steps wait for each save.

        `reach` is the number of steps that a rollback undoes.
        """
        self._retention = Retention(tiers.folder, reach)
        self._is_of_best = self._is_only_as_best = False
        self._tiers, self._notes, self._events, self._in_place = tiers, notes, events, in_place
        self._settings, self._assignment = tiers.settings, assignment.current()
        self._seconds_between_faults = self._assignment.seconds_between_faults if self._assignment else None
        self._save: Save | None = None
        self._blocked, self._started, self._began = 0.0, 0.0, time.monotonic()
        # Carried by snapshots, so that frequent restarts cannot put a durable save off for ever.
        self._last = time.monotonic() - notes.get("unsaved_seconds", 0.0)

    def __enter__(self) -> Self:
        is_resumed_by_hand = self._tiers.has_started_before and not self._assignment
        if self._settings.every == "auto" and is_resumed_by_hand and processes.is_leader():
            threading.Thread(target=self._count_faults, daemon=True).start()
        return self

    def vote(self, step: Step) -> dict[str, float]:
        waited = self._notes["unsaved_seconds"] = time.monotonic() - self._last
        cost, has_snapshots = self._notes.get("save_seconds"), self._tiers.memory is not None
        if between := self._seconds_between_faults:
            between = intervals.time_between_faults(between, time.monotonic() - self._began)
        auto = intervals.durable_interval(cost, between, has_snapshots)
        is_due = intervals.is_due(self._settings.every, step.number, waited, waited >= auto)
        status = self._status()
        is_saving_best = self._is_of_best and status == Status.WRITING
        return {"save_is_due": is_due, "save_status": status, "is_saving_best": is_saving_best}

    def between_steps(self, step: Step) -> None:
        self._settle(Status(int(step.votes["save_status"].max())))
        is_best = step.is_best and self._settings.keep_best
        # A save by the clock can be put off while the last one goes on. One that names its step cannot.
        is_due = step.votes["save_is_due"][0] and (not self._save or isinstance(self._settings.every, int))
        if step.signal or step.is_last:
            self.save_and_wait(step.number, step.state, step.is_last)
        elif is_due or is_best:
            behind = not self._in_place
            with self._events.phase("checkpoint_save", step=step.number, tier="durable", background=behind):
                self._wait(unless_troubled=True)
                if is_best:
                    self._give_up()
                if not self._save:
                    self._is_of_best, self._is_only_as_best = is_best, not is_due
                    self._begin(step.number, step.state, self._in_place)
                if self._in_place:
                    self._wait()

    def save_and_wait(self, step: int, state: State, is_last: bool = False) -> None:
        with self._events.phase("checkpoint_save", step=step, tier="durable", background=False):
            # At the end there is time to wait for the best step's store.
            self._wait(unless_troubled=not (is_last and self._is_of_best))
            self._give_up()
            self._is_of_best = self._is_only_as_best = False
            if is_last:
                self._retention.reach = 0
            self._begin(step, state, in_place=True)  # No step runs meanwhile, so a copy would gain nothing.
            self._wait(is_needed=True)

    def _give_up(self) -> None:
        """On a save that is waiting for its store, for the sake of one that matters more."""
        if self._save:
            self._save.cancel()
            self._save = None
            processes.barrier()

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        """A run that fails still finishes the save that it had begun, which holds a good step."""
        if self._save and kind is not KeyboardInterrupt:
            with self._events.phase("checkpoint_save", tier="durable", background=False):
                deadline = time.monotonic() + duration_seconds(self._settings.patience)
                while self._status() == Status.WRITING and time.monotonic() < deadline:
                    self._save.join(POLL_SECONDS)
                self._save.cancel()

    def _status(self) -> Status:
        return self._save.status if self._save else Status.DONE

    def _begin(self, step: int, state: State, in_place: bool) -> None:
        def say(error: OSError) -> None:
            self._report(step, error, f" Trying again for up to {self._settings.patience}.")

        started, tiers = time.monotonic(), self._tiers
        patience = Patience(
            duration_seconds(self._settings.patience), say, OSError if self._assignment else Away
        )
        notes = self._notes | {"run": tiers.run, "unsaved_seconds": 0.0, ONLY_AS_BEST: self._is_only_as_best}
        self._save = Save(
            tiers.shelf,
            step,
            state,
            notes,
            start=tiers.start,
            settings=self._settings,
            patience=patience,
            on_end=self._ended,
            in_place=in_place,
            retention=self._retention,
        )
        self._save.start()
        self._started, self._blocked = started, time.monotonic() - started
        if not self._is_only_as_best:
            self._last = started + self._blocked

    def _wait(self, *, unless_troubled: bool = False, is_needed: bool = False) -> None:
        while self._save:
            self._save.join(POLL_SECONDS)
            status = Status(int(processes.from_all(self._status()).max()))
            self._settle(status, is_needed)
            if unless_troubled and status == Status.TROUBLED:
                return
            if self._save and not self._save.is_alive():
                time.sleep(POLL_SECONDS)

    def _settle(self, status: Status, is_needed: bool = False) -> None:
        """`status` is that of all hosts together."""
        if not (save := self._save) or status not in (Status.DONE, Status.FAILED):
            return
        error = save.error
        save.cancel()
        self._save = None
        if status == Status.DONE:
            # On an accelerator the background's work takes nothing from the steps.
            background = save.processor_seconds if jax.default_backend() == "cpu" else 0.0
            waited = time.monotonic() - self._started
            self._notes["save_seconds"] = waited if self._in_place else self._blocked + background
        elif is_needed or not self._assignment:
            raise HeadwayError(
                f"{self._describe(save.step, error)} Make room there, or mend it, and repeat the command. "
                f"{self._tiers.folder.what_is_safe()}"
            ) from error

    def _ended(self, save: Save) -> None:
        if not save.error:
            if processes.is_leader():
                self._events.record("saved", step=save.step, tier="durable")
            if save.was_troubled:
                tell(
                    f"{self._tiers.shelf} can be written again, and has this host's part of step {save.step}."
                )
        elif not save.was_cancelled:
            self._report(save.step, save.error, " That save is given up.")

    def _report(self, step: int, error: Exception, sequel: str) -> None:
        """From the background, as soon as it happens."""
        self._events.record("save_failed", step=step, tier="durable", error=cause(error))
        tell(self._describe(step, error) + sequel)

    def _describe(self, step: int, error: Exception | None) -> str:
        reason = cause(error) if error else "another process could not write its part"
        return f"{self._tiers.shelf}: step {step} could not be saved: {reason}."

    def _count_faults(self) -> None:
        with suppress(HeadwayError, OSError):
            self._seconds_between_faults = seconds_between_faults(self._tiers.folder.path)


def seconds_between_faults(run: Path) -> float | None:
    """From the log of earlier starts, which can be long."""
    account = goodput.read(run).account()
    stops = [stop for stop in account.interruptions if stop.cause != "rollback"]
    faults = sum(1 for stop in stops if stop.cause == "killed" or stop.steps_lost)
    away = sum(account.kinds.get(kind, 0.0) for kind in ("recovery", "queue_wait"))
    return (account.seconds - away) / faults if faults else None
