"""What `headway status` prints."""

import time
from collections.abc import Iterable
from pathlib import Path

from headway.cli.terminal import table
from headway.report import wording
from headway.report.status import Status, differing_settings

LISTED_WORKERS = 16


def format_status(found: list[Status]) -> str:
    rows = _one(found[0]) if len(found) == 1 else _several(found)
    # A user's text must not move the cursor.
    cells = [["".join(each if each.isprintable() else "?" for each in cell) for cell in row] for row in rows]
    return "\n".join(table(cells, gap=3))


def _figures(status: Status, evaluated: Iterable[str]) -> dict[str, str]:
    phase = status.phase not in (None, "step") and status.state == "running"
    return {
        "state": status.state + (f" ({status.phase})" if phase else ""),
        "step": f"{status.step:,}" + (f" of {status.steps:,}" if status.steps else ""),
        "loss": wording.loss(status.loss),
        "evaluation loss": wording.loss(status.eval_loss),
        **{wording.metric(key): wording.loss(status.evaluation.get(key)) for key in evaluated},
        "best checkpoint": wording.best(status.best),
        "stopped early": status.stopped_early or wording.UNKNOWN,
        "branched off": f"{status.branch['run']}:{status.branch['step']}"
        if status.branch
        else wording.UNKNOWN,
        "tokens a second": wording.count(status.tokens_per_second),
        "MFU": wording.share(status.mfu),
        "time left": wording.duration(status.seconds_left),
        "restarts": wording.count(status.restarts),
    }


def _one(status: Status) -> list[list[str]]:
    rows = [
        ["run", status.run],
        *([*row] for row in _figures(status, status.evaluation).items() if row[1] != wording.UNKNOWN),
    ]
    if status.updated:
        rows.append(["last sign of life", f"{wording.duration(max(0, time.time() - status.updated))} ago"])
    for worker in status.workers[:LISTED_WORKERS]:
        rows.append([f"rank {worker['rank']}", f"pid {worker['pid']} on {worker['host']}"])
    if len(status.workers) > LISTED_WORKERS:
        rows.append(["", f"and {len(status.workers) - LISTED_WORKERS:,} more, which --json lists"])
    for host in status.hosts:
        if host["state"] != "working":
            rows.append([host["state"], host["name"] + (f": {host['reason']}" if host.get("reason") else "")])
    lines = str(status.error or "").splitlines()
    return rows + [["" if index else "error", line] for index, line in enumerate(lines)]


def _several(found: list[Status]) -> list[list[str]]:
    evaluated = dict.fromkeys(key for each in found for key in each.evaluation)
    figures = [_figures(each, evaluated) for each in found]
    rows = [[label, *(each[label] for each in figures)] for label in figures[0]]
    differing = differing_settings([each.settings for each in found])
    return [
        ["run", *wording.run_names([Path(each.run) for each in found])],
        *(row for row in rows if set(row[1:]) != {wording.UNKNOWN}),
        *([[""] * (len(found) + 1)] if differing else []),
        *([key, *(wording.setting(each.settings.get(key)) for each in found)] for key in differing),
    ]
