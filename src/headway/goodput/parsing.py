"""Lines of an event log, as columns. Lines that differ only in their digits are read together, by NumPy."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headway.errors import refuse_later
from headway.events import VERSION

START, END, ABORT, PROGRESS = range(4)
NO_PHASE, STEP = 0, 1
"""The first two labels."""
NO_STEP = -1
EVENT = np.dtype([("time", "f8"), ("step", "i8"), ("label", "i4"), ("action", "i4")])

_ACTIONS = {"phase_start": START, "phase_end": END, "phase_abort": ABORT, "progress": PROGRESS}
# The few events that are kept whole.
_NOTES = {
    "job_start",
    "job_end",
    "setup",
    "attempt_start",
    "interruption",
    "clock",
    "step_skipped",
    "saved",
    "dropped",
    "compiled",
}
# Phases that are known only once they are over, and their kinds.
_LAPSES = {"pause": "hang", "compiled": "compilation"}
# The fields that a note keeps, and the types that they must have.
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("host", "role", "outcome", "error", "cause", "tier"), str),
    **dict.fromkeys(("pid", "rank", "attempt", "wanted", "spares", "devices", "step", "events"), int),
    **dict.fromkeys(("began", "seconds", "ahead", "peak_flops", "step_flops"), int | float),
    "hosts": list,
}
_TIME = re.compile(rb'"timestamp": ?(\d{1,10})(?:\.(\d{1,8}))?[,}]')
_STEP = re.compile(rb'"step": ?(\d{1,18})[,}]')
_FEWEST_ALIKE = 16
"""Fewer lines of one length are read one by one."""
_MOST_PATTERNS = 12
"""How many spellings are tried among the lines of one length."""
_SAMPLED_SAVES = 20
LATEST_TIME = 2e11
"""Past what a calendar can show."""


@dataclass
class Parser:
    """Turns the phases of one log into rows, and remembers the rest."""

    source: str
    labels: list[list[Any]] = field(default_factory=lambda: [["other", None, None], ["step", None, None]])
    """Each phase's name, tier, and whether it ran in the background."""
    notes: list[dict[str, Any]] = field(default_factory=list)
    first: float = np.inf
    last: float = -np.inf
    unreadable: int = 0
    saves: dict[str, int] = field(default_factory=dict)

    @property
    def phase_names(self) -> list[str]:
        """By label."""
        return [name for name, _, _ in self.labels]

    def parse(self, text: bytes) -> np.ndarray:
        """The `EVENT` rows of whole lines, in the lines' order."""
        data = np.frombuffer(text, np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.concatenate([[0], ends + 1])[:-1]
        lengths = ends - starts
        rows = np.zeros(len(ends), EVENT)
        rows["action"] = -1
        unread = np.ones(len(ends), bool)
        for length in np.flatnonzero(np.bincount(np.minimum(lengths, 1024))[:1024] >= _FEWEST_ALIKE):
            lines = np.flatnonzero(lengths == length)
            for _ in range(_MOST_PATTERNS):
                if len(lines) < _FEWEST_ALIKE or not length:
                    break
                alike = self._read_alike(sliding_window_view(data, int(length))[starts[lines]], rows, lines)
                unread[lines[alike]] = False
                lines = lines[~alike][0 if alike[0] else 1 :]
        lapses = []
        for line in np.flatnonzero(unread):
            if (spelled := text[starts[line] : ends[line]]).strip():
                found = self.take(_decode(spelled))
                if len(found) == 1:
                    rows[line] = found[0]
                else:
                    lapses += found
        if not (is_phase := rows["action"] >= 0).all():
            rows = np.take(rows, np.flatnonzero(is_phase))
        return join([rows, np.array(lapses, EVENT)])

    def take(self, event: Any) -> list[tuple[float, int, int, int]]:
        """The rows of one event."""
        if not is_event(event):
            self.unreadable += 1
            return []
        if isinstance(version := event.get("version"), int):
            refuse_later(self.source, version, VERSION)
        time, name = round(float(event["timestamp"]), 6), event["event"]
        self.first, self.last = min(self.first, time), max(self.last, time)
        if name in _ACTIONS:
            step = int(event["step"]) if _is_within(event.get("step"), 1e18) else NO_STEP
            return [(time, step, self._label(event), _ACTIONS[name])]
        if name in _LAPSES and not _is_within(event.get("seconds"), LATEST_TIME):
            self.unreadable += 1
            return []
        if name in _LAPSES and not event.get("background"):
            label = self._label({"phase": _LAPSES[name]})
            return [(time - event["seconds"], NO_STEP, label, START), (time, NO_STEP, label, END)]
        if name == "saved":
            # A few of each tier tell how long a save takes to become whole.
            tier = str(event.get("tier"))
            self.saves[tier] = self.saves.get(tier, 0) + 1
            if self.saves[tier] > _SAMPLED_SAVES:
                return []
        if name in _NOTES:
            fields = {key: value for key, value in event.items() if _is_usable(key, value)}
            self.notes.append(fields | {"event": name, "timestamp": time})
        return []

    def _label(self, event: dict[str, Any]) -> int:
        name = str(event.get("phase", "other"))
        label: list[Any] = [name, None, None]
        if name == "checkpoint_save":
            label[1:] = event.get("tier"), event.get("background")
        if label not in self.labels:
            self.labels.append(label)
        return self.labels.index(label)

    def _read_alike(self, spelled: np.ndarray, rows: np.ndarray, lines: np.ndarray) -> np.ndarray:
        """Fill the rows of the lines that are spelled like the first, and say which those are."""
        pattern = spelled[0].tobytes()
        event, time, step = _decode(pattern), _TIME.search(pattern), _STEP.search(pattern)
        is_plain = is_event(event) and event["event"] not in _NOTES and event["event"] not in _LAPSES
        if not is_plain or not time or pattern.count(b"{") > 1:
            return np.zeros(len(lines), bool)
        time_places = [*range(*time.span(1)), *range(*time.span(2))]
        step_places = list(range(*step.span(1))) if step else []
        # With unsigned bytes, one comparison checks both the fixed characters and the digits.
        lowest, reach = spelled[0].copy(), np.zeros(len(pattern), np.uint8)
        lowest[time_places + step_places], reach[time_places + step_places] = ord("0"), 9
        digits = np.subtract(spelled, lowest, out=spelled)
        alike = ~(digits > reach).any(axis=1)
        if not alike.all():
            digits, lines = digits[alike], lines[alike]
        times = np.round(_number(digits, time_places) / 10 ** len(time[2] or b""), 6)
        self.first, self.last = min(self.first, float(times.min())), max(self.last, float(times.max()))
        for _, number, label, action in self.take(event):
            rows["time"][lines], rows["label"][lines], rows["action"][lines] = times, label, action
            rows["step"][lines] = _number(digits, step_places) if step else number
        return alike


def is_event(event: Any) -> bool:
    return (
        isinstance(event, dict)
        and isinstance(event.get("event"), str)
        and _is_within(event.get("timestamp"), LATEST_TIME)
    )


def join(parts: list[np.ndarray]) -> np.ndarray:
    """`np.concatenate` for `EVENT` rows, which it would copy a field at a time."""
    parts = [part for part in parts if len(part)] or [np.empty(0, EVENT)]
    return (
        parts[0] if len(parts) == 1 else np.concatenate([part.view(np.uint8) for part in parts]).view(EVENT)
    )


def _is_usable(key: str, value: Any) -> bool:
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return isinstance(value, _FIELDS.get(key, ())) and is_finite


def _is_within(value: Any, limit: float) -> bool:
    return isinstance(value, int | float) and 0 <= value < limit


def _decode(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _number(digits: np.ndarray, places: list[int]) -> np.ndarray:
    return digits[:, places].astype(np.int64) @ 10 ** np.arange(len(places) - 1, -1, -1)
