"""A stretch of time in which every moment has exactly one kind."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from headway.goodput.results import KINDS, Span

_BLOCK = 1 << 15
"""So many spans are added up at a time, which keeps them in the processor's cache."""


class Kinds(dict[str, int]):
    """Numbers the kinds: the standard ones first, then the user's as they come."""

    def __init__(self) -> None:
        super().__init__({kind: number for number, kind in enumerate(KINDS)})

    def __missing__(self, kind: str) -> int:
        return self.setdefault(kind, len(self))

    def numbers(self, kinds: list[str]) -> np.ndarray:
        return np.array([self[kind] for kind in kinds], np.uint16)


@dataclass(frozen=True)
class Timeline:
    """`kinds[i]` holds from `edges[i]` to `edges[i + 1]`. Edges never go back, so the parts add up to the whole."""

    edges: np.ndarray
    kinds: np.ndarray

    @classmethod
    def flat(cls, start: float, end: float, kind: int) -> "Timeline":
        return cls(np.array([start, end]), np.array([kind], np.uint16))

    @classmethod
    def join(cls, parts: list["Timeline"]) -> "Timeline":
        """Each part starts where the one before it ends."""
        edges = np.concatenate([*(part.edges[:-1] for part in parts), parts[-1].edges[-1:]])
        return cls(edges, np.concatenate([part.kinds for part in parts]))

    @property
    def start(self) -> float:
        return float(self.edges[0])

    @property
    def end(self) -> float:
        return float(self.edges[-1])

    def painted(self, start: float, end: float, kind: int) -> "Timeline":
        """With `kind` from `start` to `end`, as far as those lie within the timeline."""
        start, end = max(start, self.start), min(end, self.end)
        if start >= end:
            return self
        before, after = np.searchsorted(self.edges, start, "left"), np.searchsorted(self.edges, end, "right")
        edges = np.concatenate([self.edges[:before], [start, end], self.edges[after:]])
        return Timeline(
            edges, np.concatenate([self.kinds[:before], [kind], self.kinds[after - 1 :]]).astype("u2")
        )

    def repainted(self, spans: np.ndarray, old: int, new: int) -> "Timeline":
        """With `new` in place of `old`, within each row of a start and an end."""
        if not len(cuts := np.sort(spans[(self.start < spans) & (spans <= self.end)])):
            return self
        at = np.searchsorted(self.edges, cuts)
        edges, kinds = np.insert(self.edges, at, cuts), np.insert(self.kinds, at, self.kinds[at - 1])
        for first, last in np.searchsorted(edges, spans):
            kinds[first:last][kinds[first:last] == old] = new
        return Timeline(edges, kinds)

    def seconds(self, count: int, since: float = -np.inf, until: float = np.inf) -> np.ndarray:
        """Of each of `count` kinds, within an interval."""
        if since <= self.start and self.end <= until:
            return np.append(self._totals, np.zeros(count - len(self._totals)))
        return self._add_up(count, since, until)

    @cached_property
    def _totals(self) -> np.ndarray:
        return self._add_up(int(self.kinds.max(initial=0)) + 1, -np.inf, np.inf)

    def _add_up(self, count: int, since: float, until: float) -> np.ndarray:
        totals = np.zeros(count)
        first = max(0, int(np.searchsorted(self.edges, since, "right")) - 1)
        last = min(len(self.kinds), int(np.searchsorted(self.edges, until)))
        for at in range(first, last, _BLOCK):
            to = min(last, at + _BLOCK)
            edges = self.edges[at : to + 1]
            edges = edges.clip(since, until) if at == first or to == last else edges
            totals += np.bincount(self.kinds[at:to], edges[1:] - edges[:-1], count)
        return totals

    def spans(self, names: list[str], most: int) -> list[Span]:
        """Too many are gathered in bins of equal length, within which each kind keeps its share."""
        filled = np.flatnonzero(np.diff(self.edges) > 0)
        changes = filled[np.diff(self.kinds[filled].astype(np.int32), prepend=-1) != 0]
        if len(changes) <= most:
            edges = pairwise([*self.edges[changes].tolist(), self.end])
            return [Span(*ends, names[kind]) for ends, kind in zip(edges, self.kinds[changes], strict=True)]
        bins = most // 2
        while True:
            starts = np.linspace(self.start, self.end, max(1, bins) + 1)
            totals = np.array([self.seconds(len(names), *ends) for ends in pairwise(starts)])
            if (count := int(np.count_nonzero(totals))) <= most or bins <= 1:
                break
            bins = bins * most // count
        ends = starts[:-1, None] + totals.cumsum(axis=1)
        return [
            Span(float(ends[at, kind] - totals[at, kind]), float(ends[at, kind]), names[kind])
            for at, kind in zip(*np.nonzero(totals), strict=True)
        ]
