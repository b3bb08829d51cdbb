"""Runs a command, and measures it from outside."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from resource import struct_rusage
from typing import Any

import psutil

from benchmarks.peers import REPOSITORY
from headway.errors import HeadwayError

HEADWAY_COMMAND = (sys.executable, "-m", "headway")
POLL_SECONDS = 0.1
# Listing a process's children reads all of /proc, on a core that the trainer wants.
POLLS_BETWEEN_LISTS = 10
WARMUP_STEPS = 1


class TrainerFailed(HeadwayError):
    pass


@dataclass(frozen=True)
class Watched:
    steps: list[dict[str, float]]
    """The lines of `metrics.jsonl`."""
    first_step_seconds: float
    peak_bytes: int
    started: float = 0.0
    """By the clock that events are stamped with."""

    @property
    def tokens_per_second(self) -> float:
        """Of the median step: a peer's heap still grows, and it still builds kernels, after its first."""
        return statistics.median(tokens_per_second([step]) for step in self.steps[WARMUP_STEPS:])


def set_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--set={key}={value}" for key, value in settings.items()]


def time_command(*arguments: object, repeats: int = 1) -> tuple[float, bytes]:
    """The median seconds of a whole `headway` command, and what it printed."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        printed = subprocess.check_output([*HEADWAY_COMMAND, *map(str, arguments)])
        times.append(time.perf_counter() - started)
    return statistics.median(times), printed


def read_events(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for file in (out / "events").iterdir() for line in file.read_text().splitlines()]


def read_metrics(out: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def tokens_per_second(steps: list[dict[str, float]]) -> float:
    return sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)


def watch(
    command: Sequence[str | Path], out: Path, environment: Mapping[str, str], last_step: int | None = None
) -> Watched:
    """Runs a command that adds a line to `out/metrics.jsonl` as each step ends, to its end or to `last_step`."""
    metrics, log = out / "metrics.jsonl", out.with_name(out.name + ".log")
    first_step_seconds, peak_bytes, steps = None, 0, 0
    with log.open("wb") as output:
        started, timestamp = time.perf_counter(), time.time()
        process = psutil.Popen(
            command,
            cwd=REPOSITORY,
            env={**os.environ, **environment},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            for poll in count():
                if poll % POLLS_BETWEEN_LISTS == 0:
                    family = family_of(process)
                peak_bytes = max(peak_bytes, resident_bytes(family))
                if steps == last_step:
                    process.kill()
                time.sleep(POLL_SECONDS)
                ended, status, usage = os.wait4(process.pid, os.WNOHANG)
                steps = metrics.read_text().count("\n") if metrics.exists() else 0
                if steps and first_step_seconds is None:
                    first_step_seconds = time.perf_counter() - started
                if ended:
                    break
        except BaseException:
            process.kill()
            raise
    code = os.waitstatus_to_exitcode(status)
    if (code and steps != last_step) or first_step_seconds is None:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
        raise TrainerFailed(f"It ended with status {code}. The end of its output:\n{ending}")
    # The kernel's high-water mark catches what falls between two samples, but only for one process.
    return Watched(read_metrics(out), first_step_seconds, max(peak_bytes, high_water(usage)), timestamp)


def high_water(usage: struct_rusage) -> int:
    """A process's largest resident memory, in bytes."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def family_of(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def resident_bytes(processes: Sequence[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
