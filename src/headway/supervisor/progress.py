"""How far one worker has come, from its events or its output."""

import json
import re
from collections import defaultdict, deque
from contextlib import suppress
from statistics import median

REMEMBERED = 20


class Progress:
    def __init__(self, pattern: str | None) -> None:
        self.step: int | None = None
        self.marks = 0
        """How many signs of progress it has shown."""
        self.steps_done = 0
        self._pattern = re.compile(pattern) if pattern else None
        self._open: list[str] = []
        self._marked = 0.0
        self._spent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED))
        self._this_step: dict[str, float] = defaultdict(float)
        # Each step's seconds with its loading, and those of the loading alone.
        self._steps: deque[tuple[float, float]] = deque(maxlen=REMEMBERED)

    @property
    def phase(self) -> str | None:
        return None if not self.marks else self._open[-1] if self._open else ""

    def longest(self) -> float | None:
        """For the phase that is open. A step and the gap after it count as one, since waits move between them."""
        if self.phase not in ("step", ""):
            return max(self._spent[self.phase or ""], default=None)
        return max((whole - loading for whole, loading in self._steps), default=None)

    def pace(self) -> tuple[float | None, float]:
        """The median seconds of a step with its loading, and of the loading alone."""
        if len(self._steps) < REMEMBERED:
            return None, 0.0
        return median(whole for whole, _ in self._steps), median(loading for _, loading in self._steps)

    def read_events(self, text: str) -> None:
        for line in text.splitlines():
            with suppress(ValueError, KeyError, TypeError):
                event = json.loads(line)
                kind, phase = event["event"], event.get("phase")
                if kind not in ("job_start", "job_end", "phase_start", "phase_end", "phase_abort"):
                    continue
                # Unlike a durable save, it waits for no store.
                if phase == "checkpoint_save" and event.get("tier") == "snapshot":
                    phase = "snapshot"
                self._mark(float(event["timestamp"]))
                if kind in ("phase_start", "job_end"):
                    self._open.append(phase or "exit")
                elif phase in self._open:
                    while self._open.pop() != phase:  # The phases inside it end with it.
                        pass
                if (kind, phase) == ("phase_end", "step"):
                    self._finish(int(event["step"]))

    def read_output(self, text: str, timestamp: float) -> list[int]:
        """Returns the steps that it shows. A pattern without a number counts its matches."""
        steps = []
        for match in filter(None, map(self._pattern.search, text.splitlines())) if self._pattern else ():
            number = (match.groupdict().get("step") or match[1] or "") if match.re.groups else ""
            step = int(digits) if (digits := number.replace(",", "")).isdecimal() else (self.step or 0) + 1
            # A bar that is redrawn shows the same step again.
            if step != self.step:
                self._mark(timestamp)
                self._finish(step)
                steps.append(step)
        return steps

    def _mark(self, timestamp: float) -> None:
        if self.phase is not None:
            seconds = max(timestamp - self._marked, 0.0)
            self._spent[self.phase].append(seconds)
            self._this_step[self.phase] += seconds
        self._marked = timestamp
        self.marks += 1

    def _finish(self, step: int) -> None:
        spent = self._this_step
        # An attempt's first step also pays for warming up.
        if self.steps_done:
            self._steps.append((spent["step"] + spent[""] + spent["data_loading"], spent["data_loading"]))
        spent.clear()
        self.step = step
        self.steps_done += 1
