"""The steps and times in TensorBoard's files."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from headway.errors import InputError
from headway.goodput.evidence import Evidence
from headway.goodput.marks import infer_tracks
from headway.goodput.parsing import LATEST_TIME
from headway.goodput.tfevents import read_events


def read_boards(files: list[Path]) -> Evidence:
    """By the series that was written most often, which is the training's. Each file is a start of the program."""
    # By folder and tag, and then by file: times and steps.
    series: dict[tuple[Path, bytes], dict[Path, list[tuple[float, int]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    starts: dict[Path, float] = {}
    notes: list[str] = []
    for file in filter(Path.is_file, files):
        try:
            for event in read_events(file):
                starts.setdefault(file, event.wall_time)
                if 0 < event.wall_time < LATEST_TIME and 0 <= event.step < 2**53:
                    for value in event.summary.value:
                        series[file.parent, value.tag][file].append((event.wall_time, event.step))
        except DecodeError:
            notes.append(f"{file.name} is cut short or damaged, and was read up to that place.")
    if not series:
        raise InputError(
            f"{files[0]} holds no TensorBoard summaries, or is no TensorBoard file. Give a run's own."
        )
    folder, tag = max(
        series, key=lambda key: sum(len({step for _, step in marks}) for marks in series[key].values())
    )
    notes.append(f'Steps and times are those of "{tag.decode(errors="replace")}" in {folder}.')
    runs: list[tuple[float | None, np.ndarray, np.ndarray]] = []
    for file, marks in sorted(series[folder, tag].items(), key=lambda item: (item[1][0][0], -len(item[1]))):
        times, steps = np.array(sorted(marks)).T
        if runs and times[0] < runs[-1][1][-1]:
            notes.append(
                f"{file.name} was written beside another file, as by a second host, and was left out."
            )
        else:
            start = max(starts[file], runs[-1][1][-1]) if runs else starts[file]
            runs.append((start if 0 < start <= times[0] else None, times, steps.astype(np.int64)))
    return Evidence(infer_tracks(runs, str(folder)), is_inferred=True, notes=notes)
