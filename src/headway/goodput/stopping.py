"""Why and when each attempt stopped, and what that cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from headway.goodput.attempts import Attempt
from headway.goodput.parsing import NO_STEP
from headway.goodput.results import Interruption
from headway.goodput.steps import Judge, skips
from headway.goodput.timelines import Kinds, Timeline
from headway.goodput.tracks import Track


@dataclass(frozen=True)
class Fault:
    at: float
    cause: str
    host: str | None = None
    error: str | None = None
    noticed: float | None = None

    def costing(self, resumed: float | None, idle_until: float, steps: int, seconds: float) -> Interruption:
        """`resumed` is when the next step began, and `steps` and `seconds` are the progress that was lost."""
        since = self.at if self.noticed is None else self.noticed
        return Interruption(
            self.at,
            self.cause,
            self.host,
            self.error,
            seconds_to_notice=None if self.noticed is None else self.noticed - self.at,
            seconds_to_recover=None if resumed is None else max(0.0, resumed - since),
            steps_lost=steps,
            seconds_lost=seconds + max(0.0, idle_until - self.at),
        )


@dataclass(frozen=True)
class Stint:
    """An attempt's work, and the time until the next one."""

    attempt: Attempt
    judge: Judge
    faults: list[Fault]
    work: Timeline
    gap: Timeline


def find_faults(attempt: Attempt, reports: list[dict[str, Any]], lost_controller: bool) -> list[Fault]:
    """From a supervisor's `reports` while this was the latest attempt, or else from the workers' last words."""
    faults: list[Fault] = []
    for report in reports:
        noticed, cause = report["timestamp"], report.get("cause", "unknown")
        began = report.get("began", attempt.lead.last_progress if cause == "hang" else noticed)
        at = min(max(began, attempt.lead.start, *(fault.noticed or 0 for fault in faults)), noticed)
        faults.append(Fault(at, cause, report.get("host"), report.get("error"), noticed))
    if faults or attempt.outcome == "finished":
        return faults
    # Whoever stopped first is the likeliest cause: the others failed, or were killed, for want of it.
    silent = [track for track in attempt.tracks if not track.ending]
    first = min(silent or attempt.tracks, key=lambda track: track.end)
    if not silent and attempt.outcome == "failed":
        first = min((t for t in attempt.tracks if t.ending.get("outcome") == "failed"), key=lambda t: t.end)
    cause = first.ending.get("outcome") or ("controller" if lost_controller else "killed")
    is_alone = len({track.host for track in silent or attempt.tracks}) == 1 or cause == "failed"
    host = first.host if is_alone and first.host != "unknown" and cause != "controller" else None
    at = max(first.end, attempt.lead.last_progress) if len(silent) < len(attempt.tracks) else attempt.lead.end
    return [Fault(at, cause, host, first.ending.get("error"))]


def end_of_work(attempt: Attempt, faults: list[Fault]) -> float:
    """From then on, nothing that the attempt's processes did was of use."""
    lead = attempt.lead
    if not faults or lead.ending.get("outcome") in ("finished", "interrupted"):
        return lead.end
    return max(lead.last_progress, faults[0].at)


def find_interruptions(stints: list[Stint], end: float, kinds: Kinds) -> list[Interruption]:
    """Every fault and rollback with its cost, oldest first. A fault's idle time ends with the next step or fault."""
    found: list[Interruption] = []
    resumed, following = None, end
    for stint in reversed(stints):
        lead, phases = stint.attempt.lead, stint.attempt.lead.phases
        rollbacks = list(_rollbacks(lead))
        ends = phases.last[stint.judge.kept(lead)] if stint.faults else []
        last_step_end = float(phases.edges[ends[-1]]) - lead.ahead if len(ends) else 0.0
        for fault in reversed(stint.faults):
            steps, seconds = 0, 0.0
            if fault is stint.faults[0]:  # The later ones found nothing left to lose.
                redone = phases.finished & (phases.numbers >= stint.judge.redone_from)
                steps = len(set(phases.numbers[redone].tolist()))
                lost = float(stint.work.seconds(len(kinds), until=fault.at)[kinds["lost_progress"]])
                seconds = max(0.0, lost - sum(rollback.seconds_lost for rollback in rollbacks))
            # What a clean stop did after its notice, such as a last step, was not lost.
            useful = max(0.0, min(last_step_end, following) - fault.at)
            found.append(fault.costing(resumed, following - useful, steps, seconds))
            following = fault.at
        found += rollbacks
        if len(phases.first):
            resumed = following = float(phases.edges[phases.first[0]]) - lead.ahead
    return sorted(found, key=lambda stop: stop.at)


def _rollbacks(track: Track) -> Iterator[Interruption]:
    """Where a process went back to an earlier step by itself."""
    phases = track.phases
    numbers, skipped = phases.numbers, set(skips(track)[0].tolist())
    for row in np.flatnonzero((numbers[1:] <= numbers[:-1]) & (numbers[1:] != NO_STEP)):
        if row in skipped and numbers[row] == numbers[row + 1]:
            continue
        lost = slice(max(0, row - (numbers[row] - numbers[row + 1])), row + 1)
        at, resumed = (phases.edges[[phases.last[row], phases.first[row + 1]]] - track.ahead).tolist()
        steps, seconds = int(phases.finished[lost].sum()), float(phases.seconds[lost].sum())
        yield Fault(at, "rollback").costing(resumed, resumed, steps, seconds)
