"""`headway goodput`: where a run's time went, and what to expect of another."""

import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cyclopts import App

from headway.cli.options import Json, Text, print_json
from headway.durations import seconds_of
from headway.errors import InputError

if TYPE_CHECKING:
    from headway.goodput.ledger import Ledger

app = App(name="goodput", help="Show where a run's time went, and what would save the most.")


@app.default
def show(
    run: Path,
    /,
    *,
    since: Text | None = None,
    until: Text | None = None,
    window: str | None = None,
    price: float | None = None,
    devices: int | None = None,
    job: str | None = None,
    json: Json = False,
) -> None:
    """Show where a run's time went, and what would save the most.

    Parameters
    ----------
    run
        A run folder, events, ml-goodput-measurement entries, TensorBoard files, or a table of steps and times.
    since
        Count from this date (2026-01-31T09:00), epoch second, time into the run (90m) or before its end (-2h).
    until
        Count up to this moment, written as for --since.
    window
        Also show the goodput of a rolling window of this length, such as 1h.
    price
        The price of one device for an hour, to show the money lost.
    devices
        How many devices the price is paid for, if the run does not say.
    job
        The job_name to read, where ml-goodput-measurement entries hold several.
    """
    from headway.cli import goodput_output

    _require_positive(price=price, devices=devices)
    ledger = _read(run, job)
    from headway.goodput.advice import advise

    start, end = _moment("--since", since, ledger), _moment("--until", until, ledger)
    account = ledger.account(start, end)
    if not account.seconds and (since or until):
        raise InputError(
            f"{run} ran from {goodput_output.date(ledger.start)} to {goodput_output.date(ledger.end)}, and "
            "--since and --until leave none of that. Give an interval that overlaps it."
        )
    account = replace(account, devices=devices or account.devices)
    if price and not account.devices:
        raise InputError(f"{run} does not say how many devices it ran on. Give --devices beside --price.")
    rate = price * account.devices / 3600 if price and account.devices else None
    advice = advise(ledger, account)
    length = _seconds("--window", window)
    _require_positive(window=length)
    rolling = ledger.rolling(length, 200 if json else 20, account.start, account.end) if length else None
    if json:
        print_json(goodput_output.as_json(ledger, account, advice, rate, rolling))
    else:
        goodput_output.print_account(ledger, account, advice, rate, rolling)


@app.command
def estimate(
    *,
    like: Path | None = None,
    devices: int | None = None,
    failure_rate: float | None = None,
    between_faults: str | None = None,
    save: str | None = None,
    save_interval: str | None = None,
    save_lag: str | None = None,
    snapshot: str | None = None,
    snapshot_interval: str | None = None,
    snapshot_lag: str | None = None,
    durable_share: float | None = None,
    notice: str | None = None,
    recover: str | None = None,
    step: str | None = None,
    overhead: float | None = None,
    price: float | None = None,
    json: Json = False,
) -> None:
    """Predict goodput from a cluster's size, its failure rate, and what saving and recovering cost.

    Times are seconds, or durations such as 10m.

    Parameters
    ----------
    like
        A run whose measured figures stand for those not given.
    devices
        The number of devices in the cluster.
    failure_rate
        Faults per device and day. Default: 0.00047, as in the training of Llama 3.
    between_faults
        The mean time between faults, in place of --devices and --failure-rate.
    save
        How long a durable save holds up the loop.
    save_interval
        The time of training between two saves, or best (the default).
    save_lag
        How much later a background save is whole.
    snapshot
        How long a snapshot in memory holds up the loop. Default: no snapshots.
    snapshot_interval
        The time of training between two snapshots, or best (the default).
    snapshot_lag
        How much later a snapshot is whole.
    durable_share
        The share of faults that no snapshot survives, from 0 to 1.
    notice
        The time from a fault until it is noticed.
    recover
        The time from noticing a fault until the next step begins.
    step
        The length of a step.
    overhead
        The share of training time lost to data loading, evaluation and the like, from 0 to 1.
    price
        The price of one device for an hour, to show the money lost.
    """
    from headway.cli import goodput_output
    from headway.goodput import estimating

    _require_positive(devices=devices, failure_rate=failure_rate, price=price)
    times = {"between_faults": between_faults, "save": save, "save_lag": save_lag, "snapshot": snapshot}
    times |= {"snapshot_lag": snapshot_lag, "notice": notice, "recover": recover, "step": step}
    intervals = {"save_interval": save_interval, "snapshot_interval": snapshot_interval}
    given: dict[str, Any] = {
        name: None if text == "best" and name in intervals else _seconds(f"--{name.replace('_', '-')}", text)
        for name, text in (times | intervals).items()
        if text is not None
    }
    given |= {
        k: v for k, v in {"durable_share": durable_share, "overhead": overhead}.items() if v is not None
    }
    if between_faults and failure_rate:
        raise InputError("--between-faults and --failure-rate say the same thing. Give one.")
    if (failure_rate or price) and not devices:
        raise InputError(f"--{'price' if price else 'failure-rate'} is for each device. Give --devices too.")
    if devices and not between_faults:
        given["between_faults"] = 86400 / devices / (failure_rate or estimating.FAILURES_PER_DEVICE_DAY)
    if like:
        ledger = _read(like, None)
        from headway.goodput.advice import measured_scenario

        measured = asdict(measured_scenario(ledger, ledger.account()))
        # What the run never did has no known cost, which is not the same as none.
        if not measured["save"]:
            del measured["save"], measured["save_interval"]
        if not measured["recover"] and (measured | given)["between_faults"] < math.inf:
            del measured["recover"]
        given = measured | given
    needed = {"between_faults": "--devices (or --between-faults)", "save": "--save", "recover": "--recover"}
    if missing := [option for name, option in needed.items() if name not in given]:
        raise InputError(
            f"an estimate needs {' and '.join(missing)}, as in `--devices 16384 --save 30s --recover 10m`"
            + (f": {like} does not show that cost." if like else ", or a run to take them from, with --like.")
        )
    if given.get("snapshot") is None and (snapshot_interval or snapshot_lag or durable_share is not None):
        raise InputError("the options about snapshots need their cost. Give --snapshot too.")
    scenario = estimating.Scenario(**given)
    result = estimating.estimate(scenario)
    daily = price * devices * 24 * (1 - result.goodput) if price and devices else None
    if json:
        inputs = {name: None if value == math.inf else value for name, value in asdict(scenario).items()}
        print_json({**asdict(result), "cost_lost_per_day": daily, "scenario": inputs})
    else:
        goodput_output.print_estimate(scenario, result, daily)


def _read(run: Path, job: str | None) -> "Ledger":
    # Nothing here multiplies matrices, and starting BLAS's threads would take a fifth of the command's time.
    is_ours = "OPENBLAS_NUM_THREADS" not in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from headway.goodput.reading import read

    if is_ours:
        del os.environ["OPENBLAS_NUM_THREADS"]
    return read(run, job=job)


def _require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{name.replace('_', '-')} cannot be {value:g}. Give a number above 0.")


def _seconds(option: str, text: str | None) -> float | None:
    if text is None:
        return None
    if (seconds := seconds_of(text)) is None:
        raise InputError(f'{option}: "{text}" is not a duration. Write one as 90s, 10m, 1h30m or 1d.')
    return seconds


def _moment(option: str, text: str | None, ledger: "Ledger") -> float | None:
    if text is None:
        return None
    from headway.goodput.tables import parse_time

    try:
        seconds = _seconds(option, text.lstrip("+-")) or 0.0
        # A bare number is a time since the epoch, unless it is too small to be one within this run.
        if text[0] in "+-" or not text[-1].isdigit() or seconds < ledger.start / 2:
            return ledger.end - seconds if text[0] == "-" else ledger.start + seconds
    except InputError:
        pass
    try:
        return parse_time(text)
    except ValueError:
        raise InputError(
            f'{option}: "{text}" is not a time. Write a date (2026-01-31T09:00), seconds since the epoch, '
            "a time into the run (90m) or a time before its end (-2h)."
        ) from None
