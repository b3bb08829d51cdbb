"""Which processes ran together, and by what clock."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from headway.goodput.results import SlowHost
from headway.goodput.tracks import Phases, Track, median

_SMALLEST_SKEW_SECONDS = 0.25


class Waits(NamedTuple):
    """For each step: how long it waited for a host that was in another phase, and which of `names` that was."""

    seconds: np.ndarray
    causes: np.ndarray
    names: list[str]


@dataclass(frozen=True)
class Attempt:
    """One start of the program, on all of its hosts."""

    tracks: list[Track]
    """By rank."""

    @cached_property
    def lead(self) -> Track:
        """The process that stands for the rest: the first of those whose log goes furthest."""
        return max(self.tracks, key=lambda track: np.count_nonzero(track.phases.finished))

    @property
    def outcome(self) -> str | None:
        outcomes = {track.ending.get("outcome") for track in self.tracks}
        if "failed" in outcomes:
            return "failed"
        return self.lead.ending.get("outcome")

    @cached_property
    def setup(self) -> dict[str, Any]:
        return next((note for track in self.tracks for note in reversed(track.notes("setup"))), {})

    @cached_property
    def waits(self) -> Waits | None:
        """The lead's, or None if it ran alone.

        The host that comes last has the shortest step. Only durations are compared, so clocks do not matter.
        """
        if len(self.tracks) == 1:
            return None
        own = self.lead.phases
        seconds, causes, names = np.zeros(len(own.first)), np.zeros(len(own.first), np.int32), list[str]()
        for track in self.tracks:
            if track is not self.lead:
                ours, theirs = _shared_steps(own, track.phases)
                waited = np.minimum(
                    own.seconds[ours] - track.phases.seconds[theirs], track.phases.delays[theirs]
                )
                # Less than a hundredth of a step is the jitter of recording.
                longer = waited > np.maximum(seconds[ours], own.seconds[ours] / 100)
                seconds[ours[longer]] = waited[longer]
                causes[ours[longer]] = track.phases.delay_labels[theirs[longer]].astype(np.int32) + len(names)
                names += track.log.phase_names
        return Waits(seconds, causes, names)

    def warm_step_seconds(self) -> np.ndarray:
        """Of the lead's finished steps, less their waits. The first is left out, as it may hold the compilation."""
        phases = self.lead.phases
        return (phases.seconds - self.waits.seconds if self.waits else phases.seconds)[phases.finished][1:]


def find_attempts(workers: list[Track], clocks: dict[str, float]) -> list[Attempt]:
    """Oldest first, on one clock. `clocks` says how far ahead some hosts are known to be."""
    copies = sorted(workers, key=lambda track: track.end)
    distinct = {(track.host, track.rank, track.identity.get("pid"), track.start): track for track in copies}
    tracks = [track.shifted(clocks.get(track.host, 0.0)) for track in distinct.values()]
    ranked = _started_together(tracks)
    clocks = dict(clocks)
    for members in sorted(
        ranked, key=lambda members: (members[0].identity.get("attempt", 0), members[0].start)
    ):
        _compare_clocks(members, clocks)
    attempts = [Attempt([track.shifted(clocks.get(track.host, 0.0)) for track in group]) for group in ranked]
    return sorted(attempts, key=lambda attempt: attempt.lead.start)


def slowest_host(attempts: list[Attempt]) -> SlowHost | None:
    """The host whose steps take longest or, where hosts end steps together, that keeps the others waiting."""
    lags: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for attempt in attempts:
        tracks = [track for track in attempt.tracks if np.count_nonzero(track.phases.finished) > 1]
        if len({track.host for track in tracks}) < 2:
            continue
        delays = np.array([median(track.phases.delays[track.phases.finished]) for track in tracks])
        busy = delays + [median(track.phases.seconds[track.phases.finished]) for track in tracks]
        behind = np.maximum(busy - median(busy), delays - median(delays))
        for track, lag in zip(tracks, behind, strict=True):
            lags[track.host].append((lag / max(median(busy), 1e-9), lag, len(track.phases.first)))
    means = []
    for host, rows in lags.items():
        slowdowns, seconds, steps = zip(*rows, strict=True)
        means.append(SlowHost(host, *np.average([slowdowns, seconds], axis=1, weights=steps).tolist()))
    return max(means, key=lambda host: host.slowdown, default=None)


def _started_together(tracks: list[Track]) -> list[list[Track]]:
    """Each attempt's tracks, by rank. A supervisor numbers the attempts; otherwise they must be told apart."""
    # Where every rank started equally often, counting does that whatever the clocks say.
    is_regular = len(set(Counter(track.rank for track in tracks).values())) == 1
    starts: Counter[int] = Counter()
    groups: dict[Any, list[dict[int, Track]]] = defaultdict(list)
    for track in sorted(tracks, key=lambda track: track.start):
        starts[track.rank] += 1
        key = track.identity.get("attempt", ("count", starts[track.rank]) if is_regular else None)
        group = groups[key][-1] if groups[key] else {}
        is_later = key is None and all(other.end < track.start for other in group.values())
        if not group or track.rank in group or is_later:
            groups[key].append(group := {})
        group[track.rank] = track
    return [[group[rank] for rank in sorted(group)] for some in groups.values() for group in some]


def _compare_clocks(tracks: list[Track], clocks: dict[str, float]) -> None:
    """Hosts end a step together, which shows how far ahead each new host's clock is."""
    known = next((track for track in tracks if track.host in clocks), tracks[0])
    ahead = clocks.setdefault(known.host, 0.0)
    for track in tracks:
        if track.host not in clocks:
            ours, theirs = _shared_steps(known.phases, track.phases)
            if len(ours):
                own_ends = track.phases.edges[track.phases.last[theirs]]
                skew = median(own_ends - known.phases.edges[known.phases.last[ours]])
                clocks[track.host] = ahead + (skew if abs(skew) > _SMALLEST_SKEW_SECONDS else 0)


def _shared_steps(one: Phases, other: Phases) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the steps that both finished."""
    count = min(len(one.numbers), len(other.numbers))
    ours = theirs = np.arange(count)
    if not np.array_equal(one.numbers[:count], other.numbers[:count]):
        _, ours, theirs = np.intersect1d(one.numbers, other.numbers, return_indices=True)
    both = one.finished[ours] & other.finished[theirs]
    return ours[both], theirs[both]
