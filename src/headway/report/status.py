"""Where a run stands now. It reads only the ends of files, and imports little, in order to answer at once."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from headway import events, rundir
from headway.errors import InputError, refuse_later
from headway.exporters.settings import shown_settings, without_credentials
from headway.goodput.liveness import is_alive
from headway.report.tails import first_record, records_from_the_end

ENDED = ("finished", "stopped", "failed", "died")
RECENT_STEPS = 20


@dataclass
class Status:
    """None is a figure that is not known."""

    run: str
    state: str = "starting"
    step: int = 0
    steps: int | None = None
    phase: str | None = None
    loss: float | None = None
    eval_loss: float | None = None
    evaluation: dict[str, float] = field(default_factory=dict)
    """The last evaluation's other figures, by their keys in `metrics.jsonl`."""
    best: dict[str, Any] | None = None
    """The `step`, `metric` and `value` of the best checkpoint."""
    stopped_early: str | None = None
    branch: dict[str, Any] | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    seconds_left: float | None = None
    updated: float | None = None
    """The last sign of life."""
    restarts: int | None = None
    error: str | None = None
    workers: list[dict[str, Any]] = field(default_factory=list)
    """Those alive, each with its `rank`, `host` and `pid`."""
    hosts: list[dict[str, Any]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


def read_status(run: Path) -> Status:
    record, supervisor = _read_json(run / "run.json"), _read_json(run / "supervisor" / "status.json")
    logs = logs_newest_first(run / "events") or logs_newest_first(run)
    if not (record or supervisor or logs):
        found = "holds no run.json and no event log" if os.path.isdir(run) else "is not a folder"  # noqa: PTH112
        raise InputError(f"{run} is not a run: it {found}. Give the --out folder of `train` or `supervise`.")
    _check_version(run / "run.json", record.get("format_version"), rundir.FORMAT_VERSION)
    status = Status(str(run), steps=record.get("steps"), settings=shown_settings(run))
    status.best, status.stopped_early, status.branch = map(record.get, ("best", "stopped_early", "branch"))
    _add_events(status, logs)
    # A start without a supervisor leaves the file of an earlier one behind.
    newest = logs[0][1] if logs else {"timestamp": 0}
    if supervisor and ("attempt" in newest or supervisor.get("updated", 0) >= newest["timestamp"]):
        _add_supervisor(status, supervisor)
    is_exported = record and (record.get("exported_step") == status.steps or status.stopped_early)
    if status.state in ENDED and is_exported:
        status.state, status.error = "finished", None  # A later start was refused, and changed nothing.
    status.step = status.step or (status.branch or {}).get("step", 0)
    _add_metrics(status, run / "metrics.jsonl")
    if status.state in ENDED:
        status.workers, status.hosts, status.phase, status.seconds_left = [], [], None, None
    status.error = without_credentials(status.error)
    return status


def differing_settings(settings: list[dict[str, Any]]) -> list[str]:
    """Runs that have no settings, being other people's programs, make no difference."""
    known = list(filter(None, settings))
    keys = dict.fromkeys(key for each in known for key in each)
    return [key for key in keys if any(each.get(key) != known[0].get(key) for each in known)]


def logs_newest_first(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The workers' logs, each with its opening event."""
    paths = folder.glob("*.jsonl") if os.path.isdir(folder) else ()  # noqa: PTH112  Path's raises on odd names.
    logs = []
    for path in paths:
        if _is_event(start := first_record(path)):
            _check_version(path, start.get("version"), events.VERSION)
            if "role" not in start:
                logs.append((path, start))
    return sorted(logs, key=lambda log: log[1]["timestamp"], reverse=True)


def _check_version(path: Path, version: object, newest: int) -> None:
    """A program of the user's own may have written the file, with no version."""
    if isinstance(version, int):
        refuse_later(path, version, newest)


def _is_event(record: dict[str, Any]) -> bool:
    return "event" in record and _is_finite(record.get("timestamp"))


def _is_finite(value: Any) -> bool:
    """Unlike `math.isfinite`, it takes whole numbers too large for a float."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _add_events(status: Status, logs: list[tuple[Path, dict[str, Any]]]) -> None:
    latest = {_rank(start): (path, start) for path, start in reversed(logs)}
    ends = {rank: _last_event(path) or start for rank, (path, start) in latest.items()}
    if not ends:
        status.state = "stopped"
        return
    # Ranks that ended before the first rank's newest start belong to an earlier, larger attempt.
    first = min(latest)
    since = latest[first][1]["timestamp"]
    ends = {rank: end for rank, end in ends.items() if rank == first or end["timestamp"] >= since}
    status.updated = max(end["timestamp"] for end in ends.values())
    for rank, end in sorted(ends.items()):
        start = latest[rank][1]
        if end["event"] != "job_end" and is_alive(start, end["timestamp"]):
            status.workers.append({"rank": rank, "host": start.get("host"), "pid": start.get("pid")})
    outcomes = {end.get("outcome") for end in ends.values()}
    if status.workers:
        status.state = "running"
    elif "failed" in outcomes:
        status.state = "failed"
        status.error = next(end.get("error") for end in ends.values() if end.get("outcome") == "failed")
    else:
        status.state = "died" if None in outcomes else "stopped" if "interrupted" in outcomes else "finished"
    phase = next(records_from_the_end(latest[first][0], b'"phase_'), {})
    status.phase = phase.get("phase") if phase.get("event") == "phase_start" else None
    steps = (
        event["step"]
        for path, _ in logs
        for event in records_from_the_end(path, b'"phase_end"')
        if event.get("phase") == "step" and isinstance(event.get("step"), int)
    )
    status.step = next(steps, 0)


def _rank(start: dict[str, Any]) -> int:
    return rank if isinstance(rank := start.get("rank"), int) else 0


def _last_event(path: Path) -> dict[str, Any]:
    return next(filter(_is_event, records_from_the_end(path)), {})


def _add_supervisor(status: Status, supervisor: dict[str, Any]) -> None:
    status.state, status.updated = supervisor.get("state", status.state), supervisor.get("updated", 0)
    if status.state not in ENDED and not is_alive(supervisor.get("controller", {}), status.updated):
        status.state = "died"
    status.step = supervisor.get("step") or status.step
    status.workers, status.hosts = supervisor.get("workers", []), supervisor.get("hosts", [])
    status.restarts, status.error = supervisor.get("restarts"), supervisor.get("error")


def _add_metrics(status: Status, file: Path) -> None:
    lines = list(_step_lines(islice(records_from_the_end(file), RECENT_STEPS)))
    if not lines:
        return
    status.step, status.loss = int(lines[0]["step"]), lines[0].get("loss")
    if "data.eval" in status.settings or not status.settings:
        evaluations = _step_lines(records_from_the_end(file, b'"eval_loss"'))
        last = next((line for line in evaluations if line["step"] <= status.step), {})
        status.eval_loss = last.pop("eval_loss", None)
        status.evaluation = {key: value for key, value in last.items() if key.startswith("eval_")}
    lines = [line for line in lines if line["step"] != 1] or lines  # The first step also warms caches.
    if seconds := sum(line.get("seconds", 0) for line in lines):
        status.tokens_per_second = sum(line.get("tokens", 0) for line in lines) / seconds or None
        status.mfu = sum(line.get("mfu", 0) * line.get("seconds", 0) for line in lines) / seconds or None
        status.seconds_left = (status.steps - status.step) * seconds / len(lines) if status.steps else None


def _step_lines(records: Iterator[dict[str, Any]]) -> Iterator[dict[str, float]]:
    """Only their finite numbers, since a supervised program may write a `metrics.jsonl` of its own."""
    for record in records:
        line = {key: value for key, value in record.items() if _is_finite(value)}
        if "step" in line:
            yield line


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or remove it.") from None
    except OSError:
        return {}
