"""What goodput to expect, from how often a cluster fails and what saving and recovering cost."""

import math
from dataclasses import asdict, dataclass

from headway.errors import InputError

FAILURES_PER_DEVICE_DAY = 419 / 54 / 16_384
"""Llama 3's: 419 unexpected interruptions in 54 days on 16,384 GPUs."""
_LONGEST_SECONDS = 1e12
"""It stands for infinity, which the sums cannot take."""


@dataclass(frozen=True)
class Scenario:
    """All in seconds. An interval is the training between two saves, and is the best one where it is None."""

    between_faults: float
    """Mean wall clock from one fault to the next."""
    save: float
    """How long a durable save holds up the loop."""
    recover: float
    """From noticing a fault until the next step begins."""
    notice: float = 0.0
    save_interval: float | None = None
    save_lag: float = 0.0
    """How much later a background save is whole."""
    snapshot: float | None = None
    """How long a snapshot holds up the loop, or None with no snapshots."""
    snapshot_interval: float | None = None
    snapshot_lag: float = 0.0
    durable_share: float = 0.0
    """The share of faults that no snapshot survives."""
    step: float = 0.0
    """Saves come only between steps."""
    overhead: float = 0.0
    """The share of the time in training that goes to data loading, evaluation, slow steps and the like."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and (wanted := _complaint(name, value)):
                raise InputError(
                    f"{name.replace('_', ' ')} cannot be {value:g}. Give a number that is {wanted}."
                )


def _complaint(name: str, value: float) -> str | None:
    """What a scenario's field should be, if it is not."""
    if name in ("durable_share", "overhead"):
        return None if 0 <= value <= 1 else "from 0 to 1"
    if name == "between_faults":
        return None if value > 0 else "above 0"
    if name in ("save_interval", "snapshot_interval"):
        return None if 0 < value <= _LONGEST_SECONDS else "above 0"
    return None if 0 <= value <= _LONGEST_SECONDS else "0 or more"


@dataclass(frozen=True)
class Estimate:
    goodput: float
    badput: dict[str, float]
    """Shares of the wall clock, which add up to 1 with `goodput`."""
    save_interval: float
    snapshot_interval: float | None


def best_interval(save_seconds: float, seconds_between_faults: float) -> float:
    """The seconds of training between two saves that lose least, by Daly's refinement of Young's rule."""
    if save_seconds >= 2 * seconds_between_faults or math.isinf(seconds_between_faults):
        return seconds_between_faults
    ratio = math.sqrt(save_seconds / (2 * seconds_between_faults))
    return 2 * seconds_between_faults * ratio * (1 - ratio / 3) ** 2


def estimate(scenario: Scenario) -> Estimate:
    """Each fault brings a time with no training, then the loss of all since the newest whole save or snapshot."""
    s = scenario
    between = min(s.between_faults, _LONGEST_SECONDS)
    down = min(s.notice + s.recover, between)
    up = max(between - down, 1e-9)
    durable = 1.0 if s.snapshot is None else s.durable_share
    # Even where every fault spares the snapshots, one in a hundred is provided for.
    best = best_interval(s.save, up / max(durable, 0.01))
    save_interval = _in_steps(s.save_interval or best, s.step, s.save_lag)
    saving = s.save / save_interval
    snapshot_interval = None
    if s.snapshot is not None:
        snapshot_interval = _in_steps(
            s.snapshot_interval or best_interval(s.snapshot, up), s.step, s.snapshot_lag
        )
        saving += s.snapshot / snapshot_interval
    training = 1 / (1 + saving)
    kept = _kept(save_interval / training, s.save_lag, up)
    if snapshot_interval:
        kept += (1 - durable) * max(0.0, _kept(snapshot_interval / training, s.snapshot_lag, up) - kept)
    alive = 1 - down / between
    badput = {
        "checkpoint_save": alive * kept * (1 - training),
        "lost_progress": alive * (1 - kept),
        "noticing": min(s.notice, down) / between,
        "recovery": max(0.0, down - s.notice) / between,
        "overhead": alive * kept * training * s.overhead,
    }
    return Estimate(alive * kept * training * (1 - s.overhead), badput, save_interval, snapshot_interval)


def _in_steps(interval: float, step: float, lag: float) -> float:
    """A save waits for the one before it, and for the end of a step."""
    interval = max(interval, lag, 1e-6)
    return max(1, round(interval / step)) * step if step else interval


def _kept(cycle: float, lag: float, up: float) -> float:
    """The share of an exponentially long time, of mean `up`, that lies in cycles whose save became whole."""
    ratio = min(cycle / up, 700)  # More would overflow.
    return math.exp(-lag / up) * ratio / math.expm1(ratio)
