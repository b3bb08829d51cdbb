"""One process's events, as the phase that it was in at each moment and a table of its steps."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from headway.goodput.parsing import END, EVENT, NO_PHASE, PROGRESS, START, STEP, Parser


class Phases(NamedTuple):
    """From `edges[i]` until the next edge, the innermost open phase was `labels[i]`. The rest is by step."""

    edges: np.ndarray
    labels: np.ndarray
    first: np.ndarray
    last: np.ndarray
    """The edges at which a step began and ended. One that is still open ends past the last edge."""
    numbers: np.ndarray
    finished: np.ndarray
    seconds: np.ndarray
    """Without the phases inside it."""
    delays: np.ndarray
    delay_labels: np.ndarray
    """The longest stretch of another phase since the step before, for which other hosts may have waited."""

    def followed_by(self, later: "Phases") -> "Phases":
        if not len(self.edges) or not len(later.edges):
            return later if len(later.edges) else self
        later = later._replace(first=later.first + len(self.edges), last=later.last + len(self.edges))
        return Phases(*map(np.concatenate, zip(self, later, strict=True)))

    def settled(self) -> "Phases":
        """Up to the last step that ended with no phase open. No later event can change that part."""
        closing = np.flatnonzero(self.finished)
        closing = closing[self.labels[self.last[closing]] == NO_PHASE]
        steps = closing[-1] + 1 if len(closing) else 0
        return self.until(steps)

    def until(self, steps: int) -> "Phases":
        """Up to the end of so many steps."""
        edges = self.last[steps - 1] + 1 if steps else 0
        return Phases(self.edges[:edges], self.labels[:edges], *(column[:steps] for column in self[2:]))


@dataclass(frozen=True)
class Track:
    """All that one writer recorded, by its own clock."""

    phases: Phases
    log: Parser
    marks: np.ndarray = field(default_factory=lambda: np.empty(0, EVENT))
    """Steps that a supervisor saw done."""
    ahead: float = 0.0
    """How far its clock is ahead of the run's."""

    @classmethod
    def of(cls, events: Iterable[dict[str, Any]]) -> Self:
        log = Parser("")
        rows = np.array([row for event in events for row in log.take(event)], EVENT)
        return cls(find_phases(in_order(rows)), log)

    def notes(self, event: str) -> list[dict[str, Any]]:
        """Oldest first and each once, by the run's clock."""
        found = {str(sorted(note.items())): note for note in self.log.notes if note["event"] == event}
        ordered = sorted(found.values(), key=lambda note: note["timestamp"])
        return [note | {"timestamp": note["timestamp"] - self.ahead} for note in ordered]

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"host": "unknown", "rank": 0, "role": "worker"} | next(iter(self.notes("job_start")), {})

    @cached_property
    def ending(self) -> dict[str, Any]:
        return next(reversed(self.notes("job_end")), {})

    @property
    def host(self) -> str:
        return self.identity["host"]

    @property
    def rank(self) -> int:
        return self.identity["rank"]

    @property
    def start(self) -> float:
        return self.log.first - self.ahead

    @property
    def end(self) -> float:
        return self.log.last - self.ahead

    @property
    def last_progress(self) -> float:
        return float(self.phases.edges[-1]) - self.ahead if len(self.phases.edges) else self.start

    def is_in(self, phase: str) -> np.ndarray:
        """For each of its edges, whether this was the innermost phase from there on."""
        return np.array([name == phase for name in self.log.phase_names])[self.phases.labels]

    def shifted(self, ahead: float) -> Self:
        return replace(self, ahead=ahead)


def in_order(events: np.ndarray) -> np.ndarray:
    """Sorted by time, without repeats. At one instant, ends come before starts."""
    gaps = np.diff(events["time"])
    if (gaps < 0).any():
        events = np.take(events, np.argsort(events["time"], kind="stable"))
        gaps = np.diff(events["time"])
    if gaps.all():
        return events
    places = np.flatnonzero(np.concatenate([gaps == 0, [False]]) | np.concatenate([[False], gaps == 0]))
    tied = np.take(events, places)
    order = np.lexsort((tied["action"], tied["step"], tied["label"], tied["time"]))
    time, step, label, action = (tied[name][order] for name in ("time", "step", "label", "action"))
    same = (np.diff(time) == 0) & (np.diff(step) == 0) & (np.diff(label) == 0)
    # A phase that starts and ends at one instant is empty, or goes on: either way, both events can go.
    group = np.concatenate([[0], np.cumsum(~same)])
    cancels = (np.bincount(group, action == START) > 0) & (np.bincount(group, action != START) > 0)
    staying = np.sort(order[np.concatenate([[True], ~same]) & ~cancels[group]])
    kept = np.take(tied, staying)
    sources = np.arange(len(events))
    sources[places] = -1
    by_rule = np.lexsort((kept["action"] == START, kept["time"]))
    sources[places[staying]] = places[staying][by_rule]
    return np.take(events, sources[sources >= 0])


def find_phases(events: np.ndarray) -> Phases:
    """`events` are in order. A step lasts until the next event of a step."""
    if (is_mark := events["action"] == PROGRESS).any():
        events = events[~is_mark]
    edges, names, opens = events["time"].copy(), events["label"].copy(), events["action"] == START
    count = len(edges)
    # The innermost open phase is the one that began last.
    opener = np.where(opens, np.arange(count, dtype=np.int32), np.int32(-1))
    first = last = np.empty(0, np.int64)
    for label in np.flatnonzero(np.bincount(names)):
        places = np.flatnonzero(names == label)
        begins, ends = places[opens[places]], np.append(places[1:], count)[opens[places]]
        if label == STEP:
            first, last = begins, ends
        elif (opens[places[1:]] & opens[places[:-1]]).any():
            begins, ends = _outermost(places, opens[places], count)
        outer = ends - begins > 1
        inside, which = ranges(begins[outer], ends[outer])
        opener[inside] = np.maximum(opener[inside], begins[outer][which])
    labels = np.where(opener >= 0, names[opener], NO_PHASE).astype(np.uint16)
    finished = (last < count) & (events["action"][np.minimum(last, count - 1)] == END)
    seconds, delays, delay_labels = np.zeros(len(first)), np.zeros(len(first)), labels[first]
    if len(first):
        lengths = np.append(np.diff(edges), 0.0)
        seconds = np.add.reduceat(lengths * (labels == STEP), first)
        # A length in microseconds with the label in its lowest bits, so that one maximum finds both.
        packed = (np.minimum(lengths, 1e8) * (labels > STEP) * 1e6).astype(np.int64) << 16 | labels
        longest = np.maximum.reduceat(packed[: last[-1]], np.append(0, last[:-1]))
        delays, delay_labels = (longest >> 16) / 1e6, longest.astype(np.uint16)
    numbers = events["step"][first]
    return Phases(edges, labels, first, last, numbers, finished, seconds, delays.astype("f4"), delay_labels)


def _outermost(places: np.ndarray, opens: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where a phase that nests in itself begins and ends. An end with no start is passed over."""
    depth = np.cumsum(np.where(opens, 1, -1))
    is_open = depth > np.minimum.accumulate(np.minimum(depth, 0))
    changes = np.append(places[is_open != np.append(False, is_open[:-1])], count)
    return changes[:-1:2], changes[1::2]


def ranges(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every index of each range, and which range it is in."""
    sizes = ends - begins
    which = np.repeat(np.arange(len(sizes)), sizes)
    return np.arange(len(which)) + (begins - np.cumsum(sizes) + sizes)[which], which


def median(values: np.ndarray) -> float:
    """The lower one, which is a value that occurred. Of very many, that of a scattered sample."""
    if len(values) > 100_000:
        values = values[np.arange(50_000) * 2_654_435_761 % len(values)]
    return float(np.partition(values, (len(values) - 1) // 2)[(len(values) - 1) // 2])
