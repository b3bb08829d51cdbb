"""A file that another tool left: `ml-goodput-measurement` entries, or a table of steps and times."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from headway.errors import InputError
from headway.goodput.entries import is_entry, read_entries, unwrap
from headway.goodput.evidence import Evidence, refuse_job
from headway.goodput.marks import infer_tracks
from headway.goodput.parsing import LATEST_TIME

# Best first. These cover TensorBoard's and Weights & Biases' exports, and the Trainer's logs.
_STEP_COLUMNS = ("global_step", "step", "steps", "step_count", "iteration", "iter")
_TIME_COLUMNS = ("timestamp", "wall_time", "walltime", "datetime", "time", "date", "runtime", "elapsed")

Row = tuple[str, Any]
"""Its place in the file, and what it holds."""


def read_table(path: Path, job: str | None) -> Evidence:
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    rows = [] if text.lstrip()[:1] in ("[", "{") else _csv_rows(text)
    if not rows and re.match(r"\s*(.*\n){0,3}\s*[\[{]", text):  # Perhaps under a comment or a code fence.
        rows = list(_json_rows(text))
    if any(is_entry(unwrap(row)) for _, row in rows):
        return read_entries([unwrap(row) for _, row in rows], str(path), job)
    refuse_job(job, path)
    _refuse_events(path, rows)
    names = dict.fromkeys(name for _, row in rows if isinstance(row, dict) for name in row)
    step, time = _find(names, _STEP_COLUMNS), _find(names, _TIME_COLUMNS)
    if step is None or time is None:
        raise InputError(
            f"{path} is not an event log, nor ml-goodput-measurement entries, nor a table with the columns "
            '"step" and "time". Give one of those, a run folder, or TensorBoard files.'
        )
    marks = []
    for place, row in rows:
        if isinstance(row, dict) and row.get(step) not in (None, "") and row.get(time) not in (None, ""):
            try:
                marks.append((parse_time(str(row[time])), _parse_step(str(row[step]))))
            except ValueError as error:
                raise InputError(f"{path}, {place}: {error}") from None
    if not marks:
        raise InputError(
            f'{path}: no row has both "{step}" and "{time}". Give a table with a row for each step.'
        )
    times, steps = np.array(sorted(marks)).T
    _require_clock(path, time, [when for when, _ in marks], steps)
    notes = [f'{len(rows) - len(marks):,} row(s) lack "{step}" or "{time}", and were left out.']
    tracks = infer_tracks([(None, times, steps.astype(np.int64))], str(path))
    return Evidence(tracks, is_inferred=True, notes=notes if len(marks) < len(rows) else [])


def parse_time(text: str) -> float:
    """Seconds, milliseconds or nanoseconds since the epoch, or an ISO date: local, unless it names its zone."""
    with suppress(ValueError):
        # A comma is a decimal one, unless three digits follow it.
        number = float(re.sub(r"^(\d+),(\d{1,2}|\d{4,})$", r"\1.\2", text.strip()))
        if 0 <= number < math.inf:
            while number >= LATEST_TIME:
                number /= 1000
            return number
    with suppress(ValueError, OverflowError):
        date = text.strip().replace(" UTC", "Z").replace("/", "-")
        if (seconds := datetime.fromisoformat(date).timestamp()) >= 0:
            return seconds
    raise ValueError(
        f'"{text}" is not a time. Write seconds, as in 1767225600.5, or a date, as in 2026-01-01T09:30:00Z.'
    )


def _parse_step(text: str) -> int:
    with suppress(ValueError):
        if (number := float(text)).is_integer() and 0 <= number < 2**53 and not re.search(r"\.\d{3}$", text):
            return int(number)
    raise ValueError(f'"{text}" is not a step. Write a whole number, with no separators.')


def _refuse_events(path: Path, rows: list[Row]) -> None:
    """They have steps and times too, but a step's start would be taken for its end."""
    for place, row in rows:
        if isinstance(row, dict) and row.get("event") == "phase_start" and "phase" in row:
            raise InputError(
                f"{path}, {place}: this is an event, but the file is no event log. Write each event as a JSON "
                'object on a line of its own, with "version": 1 and a "timestamp" that is a number of seconds.'
            )


def _require_clock(path: Path, column: str, times: list[float], steps: np.ndarray) -> None:
    """Durations, or a timer that starts again with the program, would be sorted into nonsense."""
    # Spreadsheets count days from 1900. No timer starts ten hours in and stops within minutes.
    if 36_500 < min(times) < max(times) < min(73_000, min(times) + 365):
        raise InputError(
            f'{path}: "{column}" seems to hold a spreadsheet\'s day numbers, such as {times[0]}. '
            "Write seconds, or dates such as 2026-01-01T09:30:00Z."
        )
    rises, falls = np.count_nonzero(np.diff(times) > 0), np.count_nonzero(np.diff(times) < 0)
    if max(times) == min(times) or (
        rises and falls and max(times) < 1e9 and (np.diff(steps) < 0).mean() > 0.1
    ):
        raise InputError(
            f'{path}: "{column}" is not a clock that runs on through the run. Give the time at which each step '
            "ended, not how long it took."
        )


def _find(names: Iterable[Any], wanted: tuple[str, ...]) -> str | None:
    """The best of the wanted columns as the file spells it: "train/Global Step" is "global_step"."""
    plain = {
        re.sub(r"[\s-]+", "_", str(name).rpartition("/")[2].strip().lower()).strip("_"): name
        for name in names
    }
    return next((plain[name] for name in wanted if name in plain), None)


def _json_rows(text: str) -> Iterator[Row]:
    """A list, an object that holds one, or one value after another. What cannot be read is a row of None."""
    decoder, at, count = json.JSONDecoder(), 0, 0
    while start := re.compile(r"\S").search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            value, at = None, text.find("\n", start.start()) + 1 or len(text)
        if isinstance(value, dict) and not count and not text[at:].strip():
            value = next((item for item in value.values() if isinstance(item, list)), value)
        for item in value if isinstance(value, list) else [value]:
            # TensorBoard's own download is a list of [wall time, step, value].
            row = dict(zip(("time", "step"), item, strict=False)) if isinstance(item, list) else item
            yield f"row {(count := count + 1)}", row


def _csv_rows(text: str) -> list[Row]:
    """Under the first line that names both columns, with whichever separator makes it do so."""
    lines = io.StringIO(text, newline=None).readlines()
    for number, line in enumerate(lines[:20]):
        for separator in ",;\t| ":
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if _find(names, _STEP_COLUMNS) and _find(names, _TIME_COLUMNS):
                    cells = csv.reader(lines[number + 1 :], delimiter=separator, skipinitialspace=True)
                    return [
                        (
                            f"line {number + 1 + cells.line_num}",
                            dict(zip(names, map(str.strip, row), strict=False)),
                        )
                        for row in cells
                        if any(map(str.strip, row)) and row != names
                    ] or [("the header", dict.fromkeys(names))]
    return []
