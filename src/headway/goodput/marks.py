"""Tracks for a program that recorded nothing, from the times at which it was seen to have done a step."""

import numpy as np

from headway.errors import InputError
from headway.goodput.parsing import END, EVENT, START, STEP, Parser, join
from headway.goodput.tracks import Track, find_phases, in_order, median, ranges

_MOST_STEPS = 20_000_000


def infer_tracks(runs: list[tuple[float | None, np.ndarray, np.ndarray]], source: str) -> list[Track]:
    """`runs` hold a process's start, if known, and its times and steps. A step that goes back is a restart too."""
    pieces = []
    for start, times, steps in runs:
        is_new = np.append(True, np.diff(steps) != 0)
        times, steps = times[is_new], steps[is_new]
        cuts = np.flatnonzero(np.diff(steps) < 0) + 1
        for index, piece in enumerate(zip(np.split(times, cuts), np.split(steps, cuts), strict=True)):
            pieces.append((None if index else start, *piece))
    strides = np.concatenate([np.diff(steps) for _, _, steps in pieces])
    if not len(strides):
        raise InputError(
            f"{source}: the steps never go up, so there is no progress to time. Give a longer run."
        )
    if strides.sum() > _MOST_STEPS:
        raise InputError(
            f"{source}: the steps cover {strides.sum():,}, so they probably count tokens or examples. "
            "Give a table whose steps count updates."
        )
    usual = median(np.concatenate([np.diff(times) for _, times, _ in pieces]) / strides)
    tracks: list[Track] = []
    for start, times, steps in pieces:
        if tracks or start is not None:
            earliest = start if start is not None else tracks[-1].end
            times, steps = _with_first_steps(times, steps, int(median(strides)), usual, earliest)
        began = times[0] if start is None else min(times[0], start)
        tracks.append(_track(began, times[-1], times, steps, {}))
    return tracks


def watched_tracks(supervisors: list[Track]) -> list[Track]:
    """A track for each launch, with the steps that the supervisor saw in the program's output."""
    tracks = []
    for supervisor in supervisors:
        launches = supervisor.notes("attempt_start")
        stops = [note["timestamp"] for note in (*launches, *supervisor.notes("interruption"))]
        for launch in launches:
            start = launch["timestamp"]
            end = min([supervisor.end, *(stop for stop in stops if stop > start)])
            marks = supervisor.marks[(supervisor.marks["time"] > start) & (supervisor.marks["time"] <= end)]
            # Several hosts may report one step.
            is_new = marks["step"] > np.append(-1, np.maximum.accumulate(marks["step"]))[:-1]
            times, steps = marks["time"][is_new], marks["step"][is_new]
            if len(steps) > 1 and steps[-1] - steps[0] <= _MOST_STEPS:
                usual = median(np.diff(times) / np.diff(steps))
                times, steps = _with_first_steps(times, steps, int(median(np.diff(steps))), usual, start)
            else:
                times, steps = times[:0], steps[:0]
            identity = {
                "host": str((launch.get("hosts") or ["unknown"])[0]),
                "attempt": launch.get("attempt"),
            }
            track = _track(start, end, times, steps, identity)
            if end == supervisor.end and supervisor.ending:
                track.log.take(supervisor.ending)
            tracks.append(track)
    return tracks


def _with_first_steps(
    times: np.ndarray, steps: np.ndarray, stride: int, usual: float, earliest: float
) -> tuple[np.ndarray, np.ndarray]:
    """The steps before a process's first mark are taken to be as many, and as fast, as usual."""
    count = min(stride, int(steps[0]))
    if not count or times[0] <= earliest:
        return times, steps
    return np.append(max(earliest, times[0] - count * usual), times), np.append(steps[0] - count, steps)


def _track(start: float, end: float, times: np.ndarray, steps: np.ndarray, identity: dict) -> Track:
    """The time between two marks is shared evenly by the steps between them."""
    log = Parser("")
    log.take({"event": "job_start", "timestamp": float(start), **identity})
    log.last = max(log.last, float(end))
    numbers, _ = ranges(steps[:-1] + 1, steps[1:] + 1)
    events = np.zeros((len(numbers), 2), EVENT)
    events["step"], events["label"], events["action"] = numbers[:, None], STEP, [START, END]
    if len(numbers):
        events["time"] = np.interp(np.stack([numbers - 1, numbers], axis=1), steps, times)
    return Track(find_phases(in_order(join([events.ravel()]))), log)
