"""What would save the most time, by the run's own figures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headway.goodput.estimating import Scenario, estimate
from headway.goodput.ledger import Ledger
from headway.goodput.results import Account, Advice, duration

_LEAST_SHARE = 0.005
"""Of the wall clock. Advice that saves less is noise."""
_PLANNED = ("interrupted", "preemption", "time_limit", "resize", "rollback")
"""Stops that a save precedes, or that no save interval helps with."""
_HOST_LOSSES = ("host_lost", "gpu_fault", "straggler", "check")


@dataclass(frozen=True)
class _Saves:
    seconds: float
    """The mean time for which one holds up the loop."""
    interval: float
    lag: float
    """How much later one is whole."""
    count: int
    is_background: bool | None


def advise(ledger: Ledger, account: Account | None = None) -> list[Advice]:
    """Best first. Each saving is what the advice, taken alone, would have saved of `account` or the run."""
    account = account or ledger.account()
    found = [*_on_saves(ledger, account), *_on_faults(account), *_on_steps(ledger, account)]
    worthwhile = [advice for advice in found if advice.seconds_saved > _LEAST_SHARE * account.seconds]
    return sorted(worthwhile, key=lambda advice: -advice.seconds_saved)


def measured_scenario(ledger: Ledger, account: Account) -> Scenario:
    """The run's own figures, for `estimate`."""
    faults = [stop for stop in account.interruptions if stop.cause not in _PLANNED or stop.steps_lost]
    faults = [stop for stop in faults if stop.cause != "rollback"]
    durable, snapshots = (
        _saves(ledger, account, of_snapshots=False),
        _saves(ledger, account, of_snapshots=True),
    )
    kinds = account.kinds
    overhead = sum(
        kinds[kind] for kind in ("data_loading", "evaluation", "slow_steps", "reduced_capacity", "other")
    )
    return Scenario(
        between_faults=account.seconds / len(faults) if faults and account.seconds else math.inf,
        save=durable.seconds if durable else 0.0,
        save_interval=durable.interval if durable else max(account.seconds, 1e-6),
        save_lag=durable.lag if durable else 0.0,
        snapshot_lag=snapshots.lag if snapshots else 0.0,
        snapshot=snapshots.seconds if snapshots else None,
        snapshot_interval=snapshots.interval if snapshots else None,
        notice=_mean([stop.seconds_to_notice for stop in faults]),
        recover=_mean([stop.seconds_to_recover for stop in faults]),
        step=account.step_seconds or 0.0,
        overhead=overhead / max(overhead + kinds["productive"] + kinds["lost_progress"], 1e-9),
    )


def _saves(ledger: Ledger, account: Account, *, of_snapshots: bool) -> _Saves | None:
    lengths, gaps, lags, backgrounds = [], [], [], set()
    for track in (attempt.lead for attempt in ledger.attempts):
        phases, labels = track.phases, track.log.labels
        is_wanted = [
            name == "checkpoint_save" and (tier == "snapshot") == of_snapshots for name, tier, _ in labels
        ]
        edges, places = phases.edges, np.flatnonzero(np.array(is_wanted)[phases.labels[:-1]])
        began = edges[places] - track.ahead
        places = places[(account.start <= began) & (began < account.end)]
        # With no step between them, two waits belong to one save.
        _, which = np.unique(np.searchsorted(phases.first, places), return_inverse=True)
        lengths += np.bincount(which, edges[places + 1] - edges[places]).tolist()
        gaps += (edges[places[1:]] - edges[places[:-1] + 1])[np.diff(which) > 0].tolist()
        backgrounds |= {labels[label][2] for label in set(phases.labels[places].tolist())}
        for note in track.notes("saved"):
            rows = np.flatnonzero((phases.numbers == note.get("step")) & phases.finished)
            if len(rows) and (note.get("tier") == "snapshot") == of_snapshots:
                lags.append(note["timestamp"] + track.ahead - edges[phases.last[rows[0]]])
    if not lengths:
        return None
    training = account.kinds["productive"] + account.kinds["lost_progress"]
    interval = max(_mean(gaps) or training / len(lengths), 1e-6)
    is_background = True if True in backgrounds else False if False in backgrounds else None
    return _Saves(
        _mean(lengths), interval, max(0.0, float(_mean(lags)) - _mean(lengths)), len(lengths), is_background
    )


def _on_saves(ledger: Ledger, account: Account) -> Iterator[Advice]:
    now, saves = measured_scenario(ledger, account), _saves(ledger, account, of_snapshots=False)
    lost = account.kinds["lost_progress"]
    if saves is None:
        if now.snapshot is None and any(stop.steps_lost for stop in account.interruptions):
            detail = f"{duration(lost)} of progress was lost and no save was recorded. Set checkpoint.every."
            yield Advice("Save more often", detail + " Up to all of that would be kept.", lost)
        return
    spent = saves.seconds * saves.count
    if saves.count > 1 and saves.is_background is not True:
        verb = "Write" if saves.is_background is False else "If you do not yet, write"
        yield Advice(
            "Save in the background",
            f"Each of {saves.count:,} saves held up the loop for {duration(saves.seconds)}. "
            f"{verb} from a copy in host memory while training goes on, which saves up "
            "to all of that.",
            spent,
        )
    # A run that never failed gives only a bound: it is taken to fail once in its own length.
    assumed = replace(now, between_faults=min(now.between_faults, max(account.seconds, 1e-6)))
    best = estimate(replace(assumed, save_interval=None))
    is_sooner = best.save_interval < saves.interval
    saved = (best.goodput - estimate(assumed).goodput) * account.seconds
    if not 0.67 < best.save_interval / saves.interval < 1.5 and (is_sooner or saves.count > 1):
        faults = f"a fault came every {duration(now.between_faults)}" if now == assumed else "no fault came"
        yield Advice(
            f"Save every {duration(best.save_interval)}",
            f"Saves were {duration(saves.interval)} apart and cost {duration(saves.seconds)} each, and {faults}. "
            f'Set checkpoint.every = "{max(1, round(best.save_interval))}s".',
            min(saved, lost if is_sooner else spent),
        )


def _on_faults(account: Account) -> Iterator[Advice]:
    stops, kinds = account.interruptions, account.kinds
    losses = [stop.seconds_to_recover or 0.0 for stop in stops if stop.cause in _HOST_LOSSES]
    others = [
        s.seconds_to_recover
        for s in stops
        if s.cause not in (*_HOST_LOSSES, *_PLANNED) and s.seconds_to_recover
    ]
    beyond_restart = sum(max(0.0, seconds - min(others, default=0.0)) for seconds in losses)
    waiting = min(beyond_restart, kinds["queue_wait"] + kinds["recovery"])
    if losses or kinds["reduced_capacity"]:
        costs = {
            "Replacing hosts took {} beyond a restart. ": waiting,
            "Going on with fewer hosts cost {}. ": kinds["reduced_capacity"],
        }
        yield Advice(
            "Keep a spare host",
            "".join(words.format(duration(seconds)) for words, seconds in costs.items() if seconds)
            + "Raise cluster.spares, if that is worth an idle host.",
            waiting + kinds["reduced_capacity"],
        )
    if unwatched := [s for s in stops if s.seconds_to_notice is None and s.cause in ("killed", "failed")]:
        idle = min(kinds["recovery"], sum(stop.seconds_to_recover or 0.0 for stop in unwatched))
        yield Advice(
            "Restart automatically",
            f"After {len(unwatched):,} fault(s) that no supervisor saw, nothing ran for {duration(idle)}. "
            "`headway supervise -- COMMAND` restarts a program at once.",
            idle,
        )
    if hangs := [stop.seconds_to_notice or 0.0 for stop in stops if stop.cause == "hang"]:
        enough = max(10.0, 10 * (account.step_seconds or 0.0))
        yield Advice(
            "Notice hangs sooner",
            f"{len(hangs):,} hang(s) went unnoticed for {duration(_mean(hangs))} on average. "
            f"With these steps, a deadline of {duration(enough)} is enough.",
            sum(max(0.0, seconds - enough) for seconds in hangs),
        )


def _on_steps(ledger: Ledger, account: Account) -> Iterator[Advice]:
    waited = account.kinds["data_loading"]
    # More workers would not bring a start's first batch sooner.
    for track in (attempt.lead for attempt in ledger.attempts):
        if account.start <= track.start <= account.end and len(track.phases.first):
            lengths = np.diff(track.phases.edges[: track.phases.first[0] + 1])
            waited = max(0.0, waited - float(lengths[track.is_in("data_loading")[: len(lengths)]].sum()))
    if account.steps_kept > 1:
        yield Advice(
            "Add data workers",
            f"The loop waited {duration(waited)} for batches, {duration(waited / account.steps_kept)} a step. "
            "Give the loader more workers and a deeper prefetch, or put the data on a local disk.",
            waited,
        )
    if (slow := account.slowest_host) and slow.slowdown > 0.02:
        yield Advice(
            f"Replace {slow.host}",
            f"It needs {slow.slowdown:.0%} longer for a step than the usual host, and all wait for it.",
            slow.seconds * account.steps_kept,
        )


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else 0.0
