"""What the page shows of one run: its figures, its curves and its timeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headway import goodput
from headway.errors import InputError, LaterVersion
from headway.goodput.ledger import Ledger
from headway.goodput.results import KINDS, Account, Advice
from headway.report.curves import COLUMNS, Curve, Metrics, curve, kept_lines, read_metrics
from headway.report.samples import SHOWN_STEPS, read_samples
from headway.report.status import Status, read_status

SPANS_A_RUN, SPANS_A_HOST = 40_000, 2000
FURTHER_CURVES = 60
# Before a key of `metrics.jsonl`, which could otherwise be taken for one of the page's own charts.
FURTHER = "metric:"


@dataclass(frozen=True)
class Run:
    name: str
    status: Status
    account: Account
    advice: list[Advice]
    notes: list[str]
    tokens: float | None
    tokens_per_second: float | None
    """At the median step, as the account's MFU is."""
    drawn: dict[str, Any]
    """What the page's script draws."""
    samples: dict[str, list[dict[str, Any]]]


def read_run(path: Path, name: str) -> Run:
    ledger = goodput.read(path)
    account = ledger.account()
    try:
        status = read_status(path)
    except LaterVersion:
        raise
    except InputError:  # A single file, or another program's log.
        status = Status(
            str(path), "running" if ledger.running else ledger.outcome or "ended", ledger.step or 0
        )
    metrics = read_metrics(path / "metrics.jsonl")
    steps, (curves, left_out) = metrics.columns["step"], _curves(metrics)
    notes = account.notes + left_out
    samples, sampled = read_samples(path, status.step) if "evaluation.prompts" in status.settings else ({}, 0)
    if sampled > SHOWN_STEPS:
        notes.append(
            f"The sample replies are a selection from {sampled:,} steps. The event log has them all."
        )
    if not len(steps):
        curves["step_seconds"] = _step_times(ledger)
    drawn = {"name": name, "curves": {key: each for key, each in curves.items() if each}}
    tokens, usual = float(np.nansum(metrics.columns["tokens"])), account.step_seconds
    return Run(
        name,
        status,
        account,
        goodput.advise(ledger, account),
        notes,
        tokens or None,
        tokens / len(steps) / usual if tokens and usual else None,
        drawn | _timeline(ledger, account),
        samples,
    )


def _curves(metrics: Metrics) -> tuple[dict[str, Curve | None], list[str]]:
    """By chart, with notes on what is not drawn."""
    columns, notes = metrics.columns, []
    steps, seconds = columns["step"], np.where(columns["seconds"] > 0, columns["seconds"], np.nan)
    if metrics.damaged_lines:
        notes.append(f"{metrics.damaged_lines:,} line(s) of metrics.jsonl are damaged, and are not drawn.")
    if np.isfinite(columns["loss"]).any() and len(bad := steps[~np.isfinite(columns["loss"])]):
        notes.append(f"{len(bad):,} step(s) have no finite loss to draw. The first is step {bad[0]:,.0f}.")
    curves = {
        "loss": curve(steps, columns["loss"]),
        "eval_loss": curve(steps, columns["eval_loss"], smooth=False),
        "speed": curve(steps, columns["tokens"] / seconds),
        "mfu": curve(steps, columns["mfu"]),
        "grad_norm": curve(steps, columns["grad_norm"]),
        "learning_rate": curve(steps, columns["learning_rate"], smooth=False),
    }
    # The sets' losses first, and then each term beside its evaluations.
    further = [key for key in columns if key not in COLUMNS]
    further.sort(
        key=lambda key: (not key.startswith("eval_loss/"), key.removeprefix("eval_").partition("/")[0])
    )
    for key in further[:FURTHER_CURVES]:
        curves[FURTHER + key] = curve(steps, columns[key], smooth=not key.startswith("eval_"))
    if len(further) > FURTHER_CURVES:
        notes.append(f"{len(further) - FURTHER_CURVES:,} more metric(s) of metrics.jsonl are not drawn.")
    return curves, notes


def _step_times(ledger: Ledger) -> Curve | None:
    """All that there is to draw of a program that wrote no metrics."""
    phases = [attempt.lead.phases for attempt in ledger.attempts]
    steps = np.concatenate([[], *(each.numbers[each.finished] for each in phases)])
    seconds = np.concatenate([[], *(each.seconds[each.finished] for each in phases)])
    kept = kept_lines(steps) & (steps >= 0)
    return curve(steps[kept], seconds[kept])


def _timeline(ledger: Ledger, account: Account) -> dict[str, Any]:
    """Times are seconds from the start."""

    def since_start(moment: float) -> float:
        return round(moment - account.start, 3)

    lanes = ledger.timeline(spans=min(SPANS_A_HOST, max(20, SPANS_A_RUN // max(1, len(ledger.workers)))))
    kinds = list(dict.fromkeys([*account.kinds, *(span.kind for spans in lanes.values() for span in spans)]))
    numbers = {kind: number for number, kind in enumerate(kinds)}
    window = account.seconds / 10
    rolling = ledger.rolling(window) if window else []
    return {
        "seconds": account.seconds,
        "kinds": [{"label": kind_label(kind), "colour": kind_colour(kind, account)} for kind in kinds],
        "lanes": [
            {
                "host": host,
                "spans": [
                    (since_start(span.start), since_start(span.end), numbers[span.kind]) for span in spans
                ],
            }
            for host, spans in lanes.items()
        ],
        "interruptions": [since_start(each.at) for each in account.interruptions],
        "rolling": {
            "x": [since_start(at) for at, _ in rolling],
            "y": [round(value, 4) for _, value in rolling],
        },
    }


def kind_label(kind: str) -> str:
    return kind.replace("_", " ").capitalize() if kind in KINDS else kind


def kind_colour(kind: str, account: Account) -> str:
    """The name of a variable in the style sheet, which is never a user's own text."""
    if kind in KINDS:
        return f"--{kind}"
    own = [each for each in account.kinds if each not in KINDS]
    return f"--own-{own.index(kind) % 4 if kind in own else 0}"
