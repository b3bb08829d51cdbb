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
from pathlib import Path
from resource import struct_rusage
from typing import Any

import psutil

from benchmarks.peers import REPOSITORY
from headway.errors import HeadwayError

HEADWAY_COMMAND = (sys.executable, "-m", "headway")
POLL_SECONDS = 0.1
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
        return tokens_per_second(self.steps[WARMUP_STEPS:])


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


def watch(command: Sequence[str | Path], out: Path, environment: Mapping[str, str]) -> Watched:
    """Runs a command that adds a line to `out/metrics.jsonl` as each step ends."""
    metrics, log = out / "metrics.jsonl", out.with_name(out.name + ".log")
    first_step_seconds, peak_bytes = None, 0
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
            ended = 0
            while not ended:
                peak_bytes = max(peak_bytes, resident_bytes(process))
                time.sleep(POLL_SECONDS)
                ended, status, usage = os.wait4(process.pid, os.WNOHANG)
                if first_step_seconds is None and metrics.exists() and metrics.stat().st_size:
                    first_step_seconds = time.perf_counter() - started
        except BaseException:
            process.kill()
            raise
    code = os.waitstatus_to_exitcode(status)
    if code or first_step_seconds is None:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
        raise TrainerFailed(f"It ended with status {code}. The end of its output:\n{ending}")
    # The kernel's high-water mark catches what falls between two samples, but only for one process.
    return Watched(read_metrics(out), first_step_seconds, max(peak_bytes, high_water(usage)), timestamp)


def high_water(usage: struct_rusage) -> int:
    """A process's largest resident memory, in bytes."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total
