"""Finds out what a path holds, and reads it."""

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from headway.errors import InputError
from headway.goodput.evidence import Evidence, refuse_job
from headway.goodput.ledger import Ledger
from headway.goodput.liveness import SILENCE_SECONDS, is_alive
from headway.goodput.logs import read_tracks
from headway.goodput.parsing import NO_STEP, is_event
from headway.goodput.tracks import Track

_SAMPLED_METRICS = 500


def read(path: str | os.PathLike[str], *, job: str | None = None) -> Ledger:
    """The ledger of a run folder, a folder or file of events, or a record that another tool left.

    `job` picks one `job_name` from a file of `ml-goodput-measurement` entries.
    """
    path = Path(path).expanduser()
    try:
        return Ledger(_gather(path, job))
    except OSError as error:
        raise InputError(
            f"{error.filename or path}: {error.strerror}. Give a run folder, or a file of events or of steps."
        ) from None


def _gather(path: Path, job: str | None) -> Evidence:
    if (path / "events").is_dir():
        files = sorted((path / "events").glob("*.jsonl"))
    else:
        files = list(filter(_is_log, sorted(path.glob("*.jsonl")) if path.is_dir() else [path]))
    found = {file: read_tracks(file) for file in files}
    if tracks := [track for some in found.values() for track in some]:
        refuse_job(job, path)
        run = path.parent if path.name == "events" else path
        now = time.time()
        return Evidence(
            tracks,
            now=now if any(_is_running(track, now) for track in _latest(tracks)) else None,
            ideal_step_seconds=_ideal_step_seconds(run / "metrics.jsonl"),
            devices=_devices(run / "run.json"),
            notes=[note for file, some in found.items() if (note := _flaw(file, some))],
        )
    # These readers are imported late, since most queries need none of them.
    candidates = path.rglob("*") if path.is_dir() else [path]
    if boards := sorted(file for file in candidates if "tfevents" in file.name):
        from headway.goodput.tensorboard import read_boards

        refuse_job(job, path)
        return read_boards(boards)
    if path.is_dir():
        raise InputError(
            f"{path} holds no event log and no TensorBoard files. Give a run's --out folder, the folder that a "
            "Recorder wrote to, or a file of steps and times."
        )
    from headway.goodput.tables import read_table

    return read_table(path, job)


def _flaw(file: Path, tracks: list[Track]) -> str | None:
    if not tracks and file.stat().st_size:
        return f"{file} holds no events, and was left out."
    if len(tracks) > 1 and any(map(_is_mixed, tracks)):
        return (
            f"{file} mixes the events of several processes, so the kinds are unreliable. "
            "Keep a file for each process, or join the files end to end."
        )
    return None


def _is_mixed(track: Track) -> bool:
    """One process neither ends twice, nor steps before its start, nor repeats every other step."""
    phases, start = track.phases, track.identity.get("timestamp", 0)
    repeats = (phases.numbers[1:] == phases.numbers[:-1])[phases.numbers[1:] != NO_STEP].sum()
    is_early = (phases.edges[phases.first] < start).any()
    return bool(len(track.notes("job_end")) > 1 or is_early or repeats > len(phases.numbers) / 3)


def _is_log(file: Path) -> bool:
    with file.open("rb") as lines:
        for _ in range(5):
            with suppress(ValueError, RecursionError):
                if is_event(event := json.loads(lines.readline(1 << 20))) and "version" in event:
                    return True
    return False


def _latest(tracks: list[Track]) -> list[Track]:
    """The last supervisor if it outlasted its workers, and otherwise each rank's last process."""
    latest = {(track.identity["role"], track.rank): track for track in sorted(tracks, key=lambda t: t.start)}
    supervisor = latest.get(("supervisor", 0))
    if supervisor and all(track.start <= supervisor.end for track in tracks):
        return [supervisor]
    return list(latest.values())


def _is_running(track: Track, now: float) -> bool:
    return not track.ending and track.end < now + SILENCE_SECONDS and is_alive(track.identity, track.end)


def _ideal_step_seconds(metrics: Path) -> float | None:
    """A step's FLOPs over the peak, from lines spread over the metrics."""
    ideals = []
    with suppress(OSError), metrics.open("rb") as file:
        size = metrics.stat().st_size
        while line := file.readline():
            with suppress(ValueError, KeyError, TypeError):
                step = json.loads(line)
                ideals.append(float(step["mfu"] * step["seconds"]))
            if (skip := size // _SAMPLED_METRICS) > len(line):
                file.seek(skip, os.SEEK_CUR)
                file.readline()
    ideals = [ideal for ideal in ideals if 0 < ideal < float("inf")]
    return sum(ideals) / len(ideals) if ideals else None


def _devices(record: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if count := re.match(r"\d+", json.loads(record.read_bytes())["devices"]):
            return int(count[0])
    return None
