"""What `headway goodput` prints."""

import textwrap
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

from headway.cli.terminal import printable, table
from headway.goodput.results import Account, Advice, duration

if TYPE_CHECKING:
    from headway.goodput.estimating import Estimate, Scenario
    from headway.goodput.ledger import Ledger

_MOST_INTERRUPTIONS = 20
_BAR = 24

Rolling = list[tuple[float, float]] | None


def as_json(
    ledger: "Ledger", account: Account, advice: list[Advice], rate: float | None, rolling: Rolling
) -> dict[str, Any]:
    """`rate` is the price of a second of the whole run."""
    lost = {kind: seconds for kind, seconds in account.kinds.items() if kind != "productive"}
    return {
        "seconds": account.seconds,
        "goodput": account.goodput,
        "badput": account.badput,
        **asdict(account),
        "effective_mfu": account.effective_mfu,
        "running": ledger.running,
        "outcome": ledger.outcome,
        "cost_lost": {kind: seconds * rate for kind, seconds in lost.items()} if rate else None,
        "advice": [asdict(item) for item in advice],
        "rolling": rolling,
    }


def print_account(
    ledger: "Ledger", account: Account, advice: list[Advice], rate: float | None, rolling: Rolling
) -> None:
    lost = account.seconds - account.kinds["productive"]
    cost = f", which cost {lost * rate:,.2f} on {account.devices:,} device(s)" if rate else ""
    print(f"Lost {duration(lost)} of {duration(account.seconds)}{cost}. Goodput is {account.goodput:.1%}.\n")
    causes = sorted(
        (kind for kind in account.badput if account.kinds[kind] > 0), key=lambda k: -account.kinds[k]
    )
    rows = [["Cause", "Hours", "Time", "Share", *["Cost"] * bool(rate), ""]]
    for kind in [*causes, "productive"]:
        seconds = account.kinds[kind]
        share = seconds / account.seconds if account.seconds else 0.0
        money = [f"{seconds * rate:,.2f}"] if rate else []
        rows.append([kind, f"{seconds / 3600:,.3f}", duration(seconds), f"{share:.1%}", *money, _bar(share)])
    _print_table(rows, left=(0, len(rows[0]) - 1))
    state = "still running" if ledger.running else ledger.outcome or "no recorded end"
    print(f"\nFrom {date(account.start)} to {date(account.end)} ({state}).")
    _print_steps(account)
    _print_interruptions(account)
    if rolling:
        print()
        rows = [[date(time), f"{share:.1%}", _bar(share)] for time, share in rolling]
        _print_table([["Window ending", "Goodput", ""], *rows], left=(0, 2))
    if advice:
        print("\nAdvice")
    for number, item in enumerate(advice, start=1):
        money_saved = f" ({item.seconds_saved * rate:,.2f})" if rate else ""
        print(f"{number}. {printable(item.title)}: saves about {duration(item.seconds_saved)}{money_saved}.")
        print(textwrap.fill(printable(item.detail), 100, initial_indent="   ", subsequent_indent="   "))
    if account.notes:
        print("", *(f"Note: {printable(note)}" for note in account.notes), sep="\n")


def print_estimate(scenario: "Scenario", result: "Estimate", daily_cost: float | None) -> None:
    cost = f", which costs {daily_cost:,.0f}" if daily_cost else ""
    print(
        f"Expect {result.goodput:.1%} goodput: {duration((1 - result.goodput) * 86400)} lost a day{cost}.\n"
    )
    causes = sorted((item for item in result.badput.items() if item[1] >= 5e-6), key=lambda item: -item[1])
    rows = [[kind, f"{share * 24:.2f}", f"{share:.2%}"] for kind, share in causes]
    _print_table([["Cause", "Hours a day", "Share"], *rows], left=(0,))
    faults = (
        f"A fault every {duration(scenario.between_faults)}"
        if scenario.between_faults < 1e12
        else "No faults"
    )
    print(
        f"\n{faults}; {duration(scenario.notice)} to notice one and {duration(scenario.recover)} to recover."
    )
    for name, seconds, interval, chosen in (
        ("save", scenario.save, result.save_interval, scenario.save_interval),
        ("snapshot", scenario.snapshot, result.snapshot_interval, scenario.snapshot_interval),
    ):
        if seconds is not None and interval:
            print(
                f"A {name} of {duration(seconds)} every {duration(interval)}{'' if chosen else ', the best interval'}."
            )


def date(time: float) -> str:
    """A table may count from the start of its run, not from the epoch."""
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}" if time > 1e8 else f"{time:,.1f} s"


def _print_steps(account: Account) -> None:
    if account.step_seconds and account.step_deviation is not None:
        print(
            f"{account.steps_kept:,} steps kept, usually of {duration(account.step_seconds)}, with a mean "
            f"deviation of {duration(account.step_deviation)}. At that pace they fill "
            f"{account.reference_goodput or 0:.1%} of the time."
        )
    if account.mfu is not None:
        print(f"MFU is {account.mfu:.1%} within a step, and {account.effective_mfu:.1%} in effect.")
    if slow := account.slowest_host:
        print(f"The slowest host is {printable(slow.host)}, {slow.slowdown:.1%} behind the usual one.")


def _print_interruptions(account: Account) -> None:
    stops = account.interruptions
    if not stops:
        return
    costliest = sorted(stops, key=lambda stop: -stop.seconds_lost)[:_MOST_INTERRUPTIONS]
    rows = [["Interrupted", "Cause", "Host", "To notice", "To recover", "Steps lost", "Time lost", ""]]
    for stop in sorted(costliest, key=lambda stop: stop.at):
        waits = [
            "-" if time is None else duration(time)
            for time in (stop.seconds_to_notice, stop.seconds_to_recover)
        ]
        error = (stop.error or "").strip().rpartition("\n")[2]
        row = [
            date(stop.at),
            stop.cause,
            stop.host or "-",
            *waits,
            f"{stop.steps_lost:,}",
            duration(stop.seconds_lost),
        ]
        rows.append([*row, error if len(error) <= 60 else error[:57] + "..."])
    print()
    _print_table(rows, left=(0, 1, 2, 7))
    if len(stops) > len(costliest):
        print(f"These are the costliest of {len(stops):,}. --json lists all.")


def _print_table(rows: list[list[str]], left: tuple[int, ...]) -> None:
    right = [column for column in range(len(rows[0])) if column not in left]
    print(*table([[printable(cell) for cell in row] for row in rows], right), sep="\n")


def _bar(share: float) -> str:
    return "#" * round(share * _BAR)
