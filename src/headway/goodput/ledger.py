"""The calculator: gives each second of a run to exactly one kind."""

from functools import cached_property
from typing import Any

import numpy as np

from headway.goodput.attempts import find_attempts, slowest_host
from headway.goodput.evidence import Evidence
from headway.goodput.marks import watched_tracks
from headway.goodput.results import KINDS, Account, Interruption, Span, Worker
from headway.goodput.steps import Judge, find_judges
from headway.goodput.stopping import Stint, end_of_work, find_faults, find_interruptions
from headway.goodput.timelines import Kinds, Timeline


class Ledger:
    """A run's time. Ask it about the whole run, an interval, or a rolling window."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._kinds = evidence, Kinds()
        supervisors = [track for track in evidence.tracks if track.identity["role"] != "worker"]
        self._supervisors = sorted(supervisors, key=lambda track: track.start)
        workers = [track for track in evidence.tracks if track.identity["role"] == "worker"]
        clocks = {note.get("host", ""): note.get("ahead", 0.0) for note in self._said("clock")}
        self._is_inferred = evidence.is_inferred or not workers
        self.attempts = (
            find_attempts(workers, clocks) if workers else find_attempts(watched_tracks(supervisors), {})
        )
        self._forget_idle_starts()
        self.running = evidence.now is not None
        writers = [*self._supervisors, *(attempt.lead for attempt in self.attempts)]
        self.start = min(track.start for track in writers)
        self.end = max(evidence.now or 0.0, *(track.end for track in writers))
        self.outcome: str | None = self.attempts[-1].outcome if self.attempts else None
        if self._supervisors and (self.running or self._supervisors[-1].end >= self.end - 1):
            self.outcome = self._supervisors[-1].ending.get("outcome")
        launches = self._said("attempt_start")
        self._pace, judges = find_judges(self.attempts, launches, self.running, self._is_inferred)
        self._stints = [self._stint(index, judge) for index, judge in enumerate(judges)]
        launch = self._stints[0].work.start if self._stints else self.end
        self._opening = self._idle(self.start, launch, "init")
        self._parts = [self._opening, *(part for stint in self._stints for part in (stint.work, stint.gap))]

    @property
    def step(self) -> int | None:
        """The last step that was finished."""
        for attempt in reversed(self.attempts):
            if len(numbers := attempt.lead.phases.numbers[attempt.lead.phases.finished]):
                return int(numbers[-1])
        return None

    @property
    def workers(self) -> list[Worker]:
        """Those of the latest attempt."""
        tracks = self.attempts[-1].tracks if self.attempts else []
        return [Worker(track.rank, track.host, track.identity.get("pid")) for track in tracks]

    def account(self, since: float | None = None, until: float | None = None) -> Account:
        """A run with no recorded end may be asked about a time after its last event."""
        end = self.end if until is None else until
        if self.outcome or self.running:
            end = min(end, self.end)
        end = max(end, self.start)
        start = self.start if since is None else min(max(since, self.start), end)
        totals = sum(part.seconds(len(self._kinds), start, end) for part in self._parts)
        kinds = dict(zip(self._kinds, np.asarray(totals).tolist(), strict=True))
        kinds["unattributed"] += max(0.0, end - max(start, self.end))
        steps = self._kept_steps(start, end)
        usual = self._pace.usual if self._pace else None
        return Account(
            start,
            end,
            {kind: seconds for kind, seconds in kinds.items() if seconds or kind in KINDS},
            [stop for stop in self._interruptions if start <= stop.at <= end],
            steps_kept=len(steps),
            step_seconds=usual,
            step_deviation=float(np.abs(steps - usual).mean()) if usual and len(steps) else None,
            reference_goodput=min(1.0, len(steps) * usual / (end - start)) if usual and end > start else None,
            slowest_host=slowest_host(
                [s.attempt for s in self._stints if s.work.end > start and s.work.start < end]
            ),
            mfu=ideal / usual if usual and (ideal := self._ideal_step_seconds()) else None,
            devices=max((a.setup.get("devices", 0) for a in self.attempts), default=0)
            or self._evidence.devices,
            notes=self._notes(),
        )

    def rolling(
        self, window_seconds: float, points: int = 200, since: float | None = None, until: float | None = None
    ) -> list[tuple[float, float]]:
        """At evenly spaced times, the goodput of the window that ends there."""
        whole = Timeline.join(self._parts)
        so_far = np.append(0, np.cumsum(np.diff(whole.edges) * (whole.kinds == self._kinds["productive"])))
        ends = np.linspace(since or self.start, until or self.end, points + 1)[1:]
        starts = np.maximum(ends - window_seconds, self.start)
        productive = np.interp(ends, whole.edges, so_far) - np.interp(starts, whole.edges, so_far)
        return list(zip(ends.tolist(), (productive / np.maximum(ends - starts, 1e-9)).tolist(), strict=True))

    def timeline(self, spans: int = 2000) -> dict[str, list[Span]]:
        """What each host did, by its lowest rank. A host has no spans while it is out of the run."""
        stays: dict[str, list[list[Timeline]]] = {}
        for stint in self._stints:
            for host, track in {track.host: track for track in reversed(stint.attempt.tracks)}.items():
                work = stint.judge.timeline(track, stint.work.start, stint.work.end, self._kinds)
                own = stays.setdefault(host, [])
                if not own or own[-1][-1].end != work.start:
                    own.append([self._opening] if stint is self._stints[0] else [])
                own[-1] += [work, stint.gap]
        names = list(self._kinds)
        return {
            host: [span for stay in own for span in Timeline.join(stay).spans(names, spans // len(own))]
            for host, own in sorted(stays.items())
        }

    def _said(self, event: str) -> list[dict[str, Any]]:
        """The supervisors' events of one name."""
        return [note for track in self._supervisors for note in track.notes(event)]

    def _forget_idle_starts(self) -> None:
        """Repeating the command of a finished run does nothing, and must not make the run longer."""
        attempts = self.attempts
        while (
            len(attempts) > 1
            and attempts[-2].outcome == "finished"
            and not len(attempts[-1].lead.phases.first)
        ):
            if attempts[-1].outcome is None:
                return
            attempts.pop()
        if attempts and attempts[-1].outcome == "finished" and self._evidence.now is None:
            self._supervisors = [track for track in self._supervisors if track.start <= attempts[-1].lead.end]

    def _stint(self, index: int, judge: Judge) -> Stint:
        attempt, is_last = self.attempts[index], index == len(self.attempts) - 1
        start, limit = attempt.lead.start, self.end if is_last else self.attempts[index + 1].lead.start
        reports = [
            note
            for note in self._reports
            if (note["timestamp"] > start or not index) and (note["timestamp"] <= limit or is_last)
        ]
        lost_controller = any(start < track.start <= limit for track in self._supervisors[1:])
        faults = find_faults(attempt, reports, lost_controller)
        # With no last word, the last attempt may simply be under way.
        is_open = is_last and not reports and attempt.outcome is None
        faults = [] if is_open else faults
        end = min(limit, max(start, limit if is_open and self.running else end_of_work(attempt, faults)))
        work = judge.timeline(attempt.lead, start, end, self._kinds, attempt.waits)
        after_finishing = "shutdown" if is_last and not lost_controller else "other"
        gap = self._idle(end, limit, "recovery" if faults else "unattributed" if is_open else after_finishing)
        for fault in faults:
            if fault.cause == "hang" and fault.noticed:
                gap = gap.painted(fault.at, fault.noticed, self._kinds["hang"])
        return Stint(attempt, judge, faults, work, gap)

    @cached_property
    def _reports(self) -> list[dict[str, Any]]:
        return self._said("interruption")

    @cached_property
    def _queue_waits(self) -> list[tuple[float, float]]:
        waits = []
        for track in self._supervisors:
            edges = [*track.phases.edges.tolist(), self.end if track is self._supervisors[-1] else track.end]
            waits += [(edges[at], edges[at + 1]) for at in np.flatnonzero(track.is_in("queue_wait"))]
        return waits

    def _idle(self, start: float, end: float, kind: str) -> Timeline:
        """A time with no workers."""
        idle = Timeline.flat(start, end, self._kinds[kind])
        for wait in self._queue_waits:
            idle = idle.painted(*wait, self._kinds["queue_wait"])
        return idle

    @cached_property
    def _interruptions(self) -> list[Interruption]:
        return find_interruptions(self._stints, self.end, self._kinds)

    def _kept_steps(self, start: float, end: float) -> np.ndarray:
        """The seconds of each kept step that ended within an interval."""
        parts = [np.empty(0)]
        for stint in self._stints:
            lead = stint.attempt.lead
            edges = np.searchsorted(lead.phases.edges, np.array([start, end]) + lead.ahead, "right")
            rows = slice(*np.searchsorted(lead.phases.last, edges))
            kept = stint.judge.kept(lead)
            parts.append(seconds := lead.phases.seconds[rows][kept[rows]])
            if len(seconds) and not rows.start and kept[0] and stint.judge.pace and not self._is_inferred:
                seconds[0] = min(seconds[0], stint.judge.pace.usual)  # The rest was compilation.
        return np.concatenate(parts)

    def _ideal_step_seconds(self) -> float | None:
        setups = [a.setup for a in self.attempts if a.setup.get("step_flops") and a.setup.get("peak_flops")]
        ideals = [setup["step_flops"] / setup["peak_flops"] for setup in setups]
        return min(ideals, default=self._evidence.ideal_step_seconds)

    def _notes(self) -> list[str]:
        tracks, notes = self._evidence.tracks, list(self._evidence.notes)
        if self._is_inferred:
            notes.append(
                "Only the times of steps are known. Time beyond a usual step is unattributed: it may be "
                "a save, an evaluation, a hang or a clean restart."
                if self._pace
                else "No step was seen, so the program's time is unattributed. Record steps with headway.goodput."
            )
        if not self.outcome and not self.running:
            notes.append("The run has no recorded end, so it is counted up to its last event.")
        if any(attempt.outcome == "finished" for attempt in self.attempts[:-1]):
            notes.append('The run finished and was later taken further. The time between is "other".')
        if any(stop.cause == "rollback" and stop.seconds_to_notice is None for stop in self._interruptions):
            notes.append("Step numbers went back within a process, which counts as lost progress.")
        if skews := [abs(t.ahead) for attempt in self.attempts for t in attempt.tracks if abs(t.ahead) >= 1]:
            notes.append(f"The hosts' clocks differ by up to {max(skews):,.0f} s, which was allowed for.")
        if unreadable := {track.log.source: track.log.unreadable for track in tracks if track.log.unreadable}:
            notes.append(
                f"{sum(unreadable.values()):,} line(s) are not events, as in {next(iter(unreadable))}."
            )
        if dropped := sum(note.get("events", 0) for track in tracks for note in track.notes("dropped")):
            notes.append(f"{dropped:,} events were dropped while the log could not be written.")
        return notes
