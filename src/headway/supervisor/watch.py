"""An agent's watch on one worker: its exit, its progress, its output and its activity."""

import json
import os
import signal
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from headway.supervisor.activity import QUIET_SECONDS, Activity
from headway.supervisor.facts import Worker
from headway.supervisor.program import Program
from headway.supervisor.progress import REMEMBERED, Progress
from headway.supervisor.tail import Tail

LAST_WORDS = 4000
# Listing a worker's processes is slow, so it is done only this often while the worker makes progress.
LISTING_SECONDS = 10.0
SHELLS = ("sh", "bash", "dash", "zsh")

# A folder of the run, a file in it, and text to append.
Entry = tuple[str, str, str]


class _Reading(NamedTuple):
    """The CPU seconds that a worker had used when it was first seen to have done so many steps, or marks."""

    done: int
    cpu: float


class Watch:
    def __init__(self, rank: int, folder: Path, program: Program, now: float) -> None:
        self.rank, self.folder = rank, folder
        self.events = folder / "events"
        self.report_file, self.stack_file = folder / "report", folder / "stack"
        self.output = {name: Tail(folder / name) for name in ("stdout", "stderr")}
        self.events.mkdir(parents=True)
        self.pid: int | None = None
        self.status: int | None = None
        self.entries: list[Entry] = []
        self.steps_shown: list[tuple[int, float]] = []
        self._program, self._progress = program, Progress(program.pattern)
        self._tails: dict[str, Tail] = {}
        self._error, self._explained = "", False
        self._activity, self._moved = Activity(now), now
        self._at_mark = self._at_step = _Reading(0, 0.0)
        self._step_cpu: deque[float] = deque(maxlen=REMEMBERED)

    def read(self, now: float, is_last: bool = False) -> None:
        """Take up what the worker has written."""
        marks = self._progress.marks
        if self.status is None and self.report_file.exists():
            self.status, self._error, self._explained = json.loads(self.report_file.read_bytes())
        for path in self.events.glob("*.jsonl"):
            tail = self._tails.setdefault(path.name, Tail(path))
            while text := tail.take():
                self._progress.read_events(text)
                self.entries.append(("events", path.name, text))
        for name, tail in self.output.items():
            while text := tail.take(whole_lines=not is_last):
                seen = time.time()
                self.steps_shown += [(step, seen) for step in self._progress.read_output(text, seen)]
                self.entries.append((name, f"rank-{self.rank}.log", text))
                if name == "stderr":
                    self._error = (self._error + text)[-LAST_WORDS:]
        if self._progress.marks != marks:
            self._moved = now

    def ended(self, status: int, now: float) -> None:
        self.read(now, is_last=True)
        if self.status is None:
            self.status = status
            self._error = self._error or self.stack()[:LAST_WORDS]

    def stack(self) -> str:
        with suppress(OSError):
            return self.stack_file.read_text(errors="replace")
        return self._error

    def sense(self, now: float) -> Worker:
        progress, quiet = self._progress, now - self._moved
        if self.status is not None or self.pid is None:
            error = self._error if self.status else ""
            return Worker(self.rank, self.pid, self.status, error, self._explained, progress.step)
        activity, is_quiet = self._activity, quiet > QUIET_SECONDS
        if is_quiet or now - activity.listed > LISTING_SECONDS:
            activity.list_processes(self.pid, now)
        activity.measure(now)
        pace, loading = progress.pace()
        return Worker(
            self.rank,
            self.pid,
            step=progress.step,
            phase=progress.phase,
            quiet=quiet,
            longest=progress.longest(),
            frozen=activity.frozen_seconds,
            active=activity.uses_cpu() or not is_quiet or activity.waits_to_run(now),
            quiet_cpu=self._cpu_since_progress(activity.cpu),
            step_cpu=max(self._step_cpu, default=0.0),
            pace=pace,
            loading=loading,
        )

    def notify(self, number: int) -> None:
        """A shell would not pass the signal on, and a program's own helpers should not die of it."""
        with suppress(OSError, psutil.Error):
            if self.pid is not None and self.status is None:
                (os.killpg if psutil.Process(self.pid).name() in SHELLS else os.kill)(self.pid, number)

    def freeze(self, now: float) -> None:
        if self.pid is not None:
            self._activity.list_processes(self.pid, now)
        self._signal_all(signal.SIGSTOP)

    def abort(self) -> None:
        """Python's fault handler writes every thread's stack, even with the interpreter's lock held."""
        for process in self._activity.processes:
            with suppress(psutil.Error, AttributeError):
                process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        self._signal_all(signal.SIGABRT)
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number: int) -> None:
        """Another program may do its work in processes of its own."""
        processes = self._activity.processes
        for process in processes[:1] if self._program.is_trainer else processes:
            with suppress(psutil.Error):
                process.send_signal(number)

    def _cpu_since_progress(self, cpu: float) -> float:
        """Also notes the CPU time that the steps since the last look took, each."""
        marks, steps = self._progress.marks, self._progress.steps_done
        if steps > self._at_step.done:
            if self._at_step.done:
                self._step_cpu.append((cpu - self._at_step.cpu) / (steps - self._at_step.done))
            self._at_step = _Reading(steps, cpu)
        if marks > self._at_mark.done:
            self._at_mark = _Reading(marks, cpu)
        return cpu - self._at_mark.cpu
