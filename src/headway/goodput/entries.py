"""The entries of `ml-goodput-measurement`, and of Orbax's logger beside them, as events."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

from headway.errors import InputError
from headway.goodput.evidence import Evidence
from headway.goodput.parsing import LATEST_TIME
from headway.goodput.tracks import Track

_PHASES = {
    "tpu_init": "init",
    "training_prep": "preparation",
    "data_loading": "data_loading",
    "elastic_wait": "queue_wait",
    "elastic_reinit": "recovery",
}
_CUSTOM = "custom_badput_event"
_ORBAX = {
    "save": ("checkpoint_save", "checkpoint_manager_blocking"),
    "restore": ("checkpoint_restore", "checkpoint_manager"),
}
# At one instant, a job ends before the next starts, and starts before it does anything.
_ORDER = {"phase_end": 0, "job_end": 1, "job_start": 2, "step": 3, "phase_start": 4}

Event = dict[str, Any]


def unwrap(record: Any) -> Any:
    """Cloud Logging keeps an entry under one of these names."""
    if isinstance(record, dict):
        return record.get("jsonPayload") or record.get("json_payload") or record.get("payload") or record
    return record


def is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and ("step_start_time" in entry or "job_start_time" in entry)


def read_entries(entries: list[Any], source: str, job: str | None) -> Evidence:
    jobs = sorted({str(entry["job_name"]) for entry in entries if is_entry(entry) and "job_name" in entry})
    if (job is None and len(jobs) > 1) or (job is not None and job not in jobs):
        names = ", ".join(map(repr, jobs))
        raise InputError(f"{source} holds entries of these jobs: {names}. Choose one with --job.")
    chosen, unused = job or next(iter(jobs), None), 0
    events: dict[tuple[Any, ...], Event] = {}
    for number, entry in enumerate(entries, start=1):
        if isinstance(entry, dict) and chosen is not None and str(entry.get("job_name", chosen)) != chosen:
            continue
        try:
            found = list(_events(entry)) if isinstance(entry, dict) else []
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise InputError(
                f"{source}, entry {number}: a time or a step is missing or unusable ({error}). "
                "Times are seconds since the epoch. Mend or remove the entry."
            ) from None
        events |= {tuple(event.values()): event for event in found}
        unused += not found
    ordered = sorted(events.values(), key=lambda event: (event["timestamp"], _ORDER[event["event"]]))
    distinct = _without_echoes(ordered)
    starts, notes = _split(distinct), []
    if unused:
        notes.append(f"{unused:,} line(s) or entries are damaged or of another kind, and were left out.")
    if echoes := len(ordered) - len(distinct):
        notes.append(
            f"{echoes:,} entries repeat the one before, as a second host's would, and were left out."
        )
    if any(_is_overlapped(event) for event in distinct):
        notes.append(
            "Data loading after a start's first step is taken to overlap the steps, as its recorder does."
        )
    return Evidence([Track.of(_with_step_ends(start, start is starts[-1])) for start in starts], notes=notes)


def _events(entry: dict[str, Any]) -> Iterator[Event]:
    if "step_start_time" in entry:
        yield {
            "event": "step",
            "timestamp": _time(entry["step_start_time"]),
            "step": int(float(entry["step_count"])),
        }
    for edge in ("start", "end"):
        if f"job_{edge}_time" in entry:
            yield {"event": f"job_{edge}", "timestamp": _time(entry[f"job_{edge}_time"])}
        for key, phase in (*_PHASES.items(), (_CUSTOM, str(entry.get(f"{_CUSTOM}_type", "unknown")))):
            if f"{key}_{edge}_time" in entry:
                yield {
                    "event": f"phase_{edge}",
                    "timestamp": _time(entry[f"{key}_{edge}_time"]),
                    "phase": phase,
                }
    phase, key = _ORBAX.get(str(entry.get("event_type")), ("", ""))
    if phase and entry.get(f"{key}_start_time") and entry.get(f"{key}_duration_secs"):
        start = _time(entry[f"{key}_start_time"])
        yield {"event": "phase_start", "timestamp": start, "phase": phase}
        yield {
            "event": "phase_end",
            "timestamp": start + _time(entry[f"{key}_duration_secs"]),
            "phase": phase,
        }


def _time(value: Any) -> float:
    if not math.isfinite(seconds := float(value)) or not 0 <= seconds < LATEST_TIME:
        raise ValueError(repr(value))
    return seconds


def _without_echoes(events: list[Event]) -> list[Event]:
    """Where every host logs, a start, a step or an end comes again at once, which no restart could."""
    steps = [event for event in events if event["event"] == "step"]
    gaps = [b["timestamp"] - a["timestamp"] for a, b in pairwise(steps) if b["step"] == a["step"] + 1]
    soon, kept = median(gaps or [0]) / 2, []
    before: Event = {}
    for event in events:
        if "phase" not in event:
            is_same = (event["event"], event.get("step")) == (before.get("event"), before.get("step"))
            if is_same and event["timestamp"] - before["timestamp"] < soon:
                continue
            before = event
        kept.append(event)
    return kept


def _split(events: list[Event]) -> list[list[Event]]:
    """By start of the program. One that did not record its start shows by its set-up, or a step that goes back."""
    starts: list[list[Event]] = []
    last_step = None
    for event in events:
        goes_back = event["event"] == "step" and last_step is not None and event["step"] <= last_step
        sets_up = event["event"] == "phase_start" and event["phase"] in ("init", "preparation")
        if not starts or goes_back or (sets_up and last_step is not None) or event["event"] == "job_start":
            starts.append([])
            last_step = None
        starts[-1].append(event)
        last_step = event.get("step", last_step)
        event["is_stepping"] = last_step is not None
    return starts


def _is_overlapped(event: Event) -> bool:
    return event.get("phase") == "data_loading" and event["is_stepping"] and event["event"] == "phase_start"


def _with_step_ends(events: list[Event], is_last: bool) -> Iterator[Event]:
    """A step ends where the next one starts, or the job ends."""
    step = None
    for event in events:
        if step and event["event"] in ("step", "job_end"):
            yield step | {"event": "phase_end", "timestamp": event["timestamp"]}
            step = None
        if event["event"] == "step":
            yield (step := event | {"event": "phase_start", "phase": "step"})
        elif event["event"] == "job_end":
            yield event | {"outcome": "finished" if is_last else "interrupted"}
        elif not _is_overlapped(event):
            yield event
