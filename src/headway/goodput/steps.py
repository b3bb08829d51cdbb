"""What each step's time was good for: progress that was kept, progress that was lost, or nothing."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headway.goodput.attempts import Attempt, Waits
from headway.goodput.parsing import NO_PHASE, NO_STEP, STEP
from headway.goodput.timelines import Kinds, Timeline
from headway.goodput.tracks import Track, median, ranges

NEVER = np.iinfo(np.int64).max
HANG_FACTOR, SHORTEST_HANG_SECONDS = 5, 1.0


@dataclass(frozen=True)
class Pace:
    """How long a step takes on some set of hosts."""

    usual: float
    slow: float
    """A step longer than this is outside the usual scatter."""

    @classmethod
    def of(cls, seconds: np.ndarray) -> "Pace":
        usual = median(seconds)
        # 4.45 median deviations are three standard deviations of a normal scatter.
        return cls(usual, usual + max(4.45 * median(np.abs(seconds - usual)), usual / 20))

    @property
    def hang(self) -> float:
        return max(HANG_FACTOR * self.usual, self.usual + SHORTEST_HANG_SECONDS, self.slow)


@dataclass(frozen=True)
class Judge:
    """What the rest of the run says about one attempt's steps."""

    pace: Pace | None
    shortfall: float
    """The share of a usual step that is owed to missing hosts."""
    redone_from: int
    """The lowest step that a later attempt took."""
    is_restart: bool
    is_live: bool
    is_inferred: bool
    """Only the steps' ends are known, so the cause of any other time is not."""

    def kept(self, track: Track) -> np.ndarray:
        """A step is kept if it finished, was not skipped, and no step at or below it came later."""
        numbers, phases = track.phases.numbers, track.phases
        kept = phases.finished & (numbers < self.redone_from)
        if (numbers[1:] <= numbers[:-1]).any():
            later = np.minimum.accumulate(np.where(numbers == NO_STEP, NEVER, numbers)[::-1])[::-1]
            kept[:-1] &= numbers[:-1] < later[1:]
        # A step that went on for long enough after a skip took another batch, and made an update after all.
        rows, afterwards = skips(track)
        kept[rows[afterwards < (self.pace.usual / 2 if self.pace else np.inf)]] = False
        return kept

    def timeline(
        self, track: Track, start: float, end: float, kinds: Kinds, waits: Waits | None = None
    ) -> Timeline:
        """The track from `start` to `end`. `waits` are the parts of its steps that other hosts caused."""
        # A compiler in the background competes with the preparation, so their overlap is put down to it.
        spans = [(note["timestamp"] - note["seconds"], note["timestamp"]) for note in track.notes("compiled")]
        by_phase = self._by_phase(track, start, end, kinds, waits)
        return by_phase.repainted(np.array(spans), kinds["preparation"], kinds["compilation"])

    def _by_phase(
        self, track: Track, start: float, end: float, kinds: Kinds, waits: Waits | None
    ) -> Timeline:
        phases = track.phases
        names = track.log.phase_names
        names[STEP] = "productive"
        names[NO_PHASE] = "unattributed" if self.is_inferred else "other"
        labels = np.concatenate([np.array([NO_PHASE], np.uint16), phases.labels])
        edges = np.concatenate([[start + track.ahead], phases.edges, [end + track.ahead]])
        if track.ahead:
            edges -= track.ahead
        edges[: np.searchsorted(edges[1:-1], start) + 1] = start
        edges[np.searchsorted(edges[1:-1], end) + 1 :] = end
        found = kinds.numbers(names).take(labels)
        if self.is_restart and not self.is_inferred:
            before = phases.first[0] + 1 if len(phases.first) else len(labels)
            found[:before][labels[:before] == NO_PHASE] = kinds["recovery"]
        if not len(phases.first):
            return Timeline(edges, found)
        rows, shares, parts = self._divide(track, float(edges[-1] - edges[-2]), kinds, waits)
        places, which = ranges(phases.first[rows] + 1, phases.last[rows] + 1)
        places, which = places[labels[places] == STEP], which[labels[places] == STEP]
        # Each stretch of such a step is cut in the step's proportions.
        cuts = (
            edges[places, None]
            + (edges[places + 1] - edges[places])[:, None] * shares[which].cumsum(1)[:, :-1]
        )
        found[places] = parts[which, 0]
        after = np.repeat(places + 1, cuts.shape[1])
        cuts = np.minimum(cuts.ravel(), edges[after])
        return Timeline(np.insert(edges, after, cuts), np.insert(found, after, parts[which, 1:].ravel()))

    def _divide(
        self, track: Track, tail: float, kinds: Kinds, waits: Waits | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps that are not wholly productive, with the shares and kinds of their four parts.

        Those are a wait for another host or a skipped update, the work, what missing hosts added, and the excess.
        """
        phases, kept, pace = track.phases, self.kept(track), self.pace or Pace(np.inf, np.inf)
        odd = ~kept | (phases.seconds > pace.slow) | (self.shortfall > 0)
        retried, afterwards = skips(track)
        odd[0] = odd[retried] = True
        if waits:
            odd |= waits.seconds > 0
        rows = np.flatnonzero(odd)
        kept, total = kept[rows], phases.seconds[rows]
        is_open = phases.last[rows] == len(phases.edges)
        total = total + is_open * tail * (phases.labels[-1] == STEP)
        waited = waits.seconds[rows] if waits else np.zeros(len(rows))
        retried = np.searchsorted(rows, retried)
        waited[retried] = np.maximum(total[retried] - afterwards, 0) * kept[retried]
        own = total - waited
        is_first, is_hang = (rows == 0) & (not self.is_inferred), own > pace.hang
        is_slow = (kept | self.is_inferred) & (own > pace.slow)
        excess = np.where(is_first | is_hang | is_slow, np.maximum(own - pace.usual, 0), 0)
        missing = (own - excess) * kept * self.shortfall
        shares = np.stack([waited, own - excess - missing, missing, excess], axis=1)
        parts = np.empty(shares.shape, np.uint16)
        parts[:, 0] = kinds.numbers(waits.names)[waits.causes[rows]] if waits else kinds["other"]
        parts[retried, 0] = kinds["lost_progress"]
        parts[:, 1] = np.where(kept, kinds["productive"], kinds["lost_progress"])
        # Whether the step under way will be kept is not known yet.
        parts[is_open & self.is_live, 1] = kinds["unattributed"]
        parts[:, 2] = kinds["reduced_capacity"]
        parts[:, 3] = np.select(
            [is_first, is_hang], [kinds["compilation"], kinds["hang"]], kinds["slow_steps"]
        )
        if self.is_inferred:
            parts[:, 3] = kinds["unattributed"]
        return rows, np.maximum(shares, 0) / np.maximum(total, 1e-12)[:, None], parts


def find_judges(
    attempts: list[Attempt], launches: list[dict[str, Any]], is_running: bool, is_inferred: bool
) -> tuple[Pace | None, list[Judge]]:
    """The pace on the most hosts, and each attempt's judge. `launches` are a supervisor's `attempt_start` events."""
    capacities = _capacities(attempts, launches)
    paces = {}
    for level in set(capacities):
        alike = (attempt for attempt, capacity in zip(attempts, capacities, strict=True) if capacity == level)
        if len(seconds := np.concatenate([attempt.warm_step_seconds() for attempt in alike])):
            paces[level] = Pace.of(seconds)
    judges: list[Judge] = []
    redone_from = NEVER
    for index in reversed(range(len(attempts))):
        pace, full = paces.get(capacities[index]), paces.get(1.0)
        shortfall = 1 - capacities[index]
        if pace and full and pace.usual:
            shortfall = max(0.0, 1 - full.usual / pace.usual)
        is_restart = index > 0 and attempts[index - 1].outcome != "finished"
        is_live = is_running and index == len(attempts) - 1
        judges.append(Judge(pace, shortfall, redone_from, is_restart, is_live, is_inferred))
        numbers = attempts[index].lead.phases.numbers
        redone_from = int(numbers.min(initial=redone_from, where=numbers != NO_STEP))
    return paces[max(paces)] if paces else None, judges[::-1]


def _capacities(attempts: list[Attempt], launches: list[dict[str, Any]]) -> list[float]:
    """Each attempt's share of the hosts that were wanted or, with no supervisor, of the most devices so far."""
    capacities, most = [], 0
    for attempt in attempts:
        number, devices = attempt.lead.identity.get("attempt"), attempt.setup.get("devices", 0)
        own = [note for note in launches if note.get("attempt") == number] or launches
        launch = min(own, key=lambda note: abs(note["timestamp"] - attempt.lead.start), default={})
        most = max(most, devices)
        if launch.get("hosts") and launch.get("wanted", 0) > 0:
            capacities.append(min(1.0, len(launch["hosts"]) / launch["wanted"]))
        else:
            capacities.append(devices / most if devices > 0 else 1.0)
    return capacities


def skips(track: Track) -> tuple[np.ndarray, np.ndarray]:
    """The steps in which the loop threw an update away, and for how long each went on after the last such."""
    phases = track.phases
    times = np.array([note["timestamp"] + track.ahead for note in reversed(track.notes("step_skipped"))])
    rows = np.searchsorted(phases.first, np.searchsorted(phases.edges, times)) - 1
    rows, latest = np.unique(rows[rows >= 0], return_index=True) if len(rows) else (rows, rows)
    return rows, phases.edges[np.minimum(phases.last[rows], len(phases.edges) - 1)] - times[latest]
