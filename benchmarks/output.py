"""Running a benchmark, and printing what it found."""

import argparse
import json
import os
import platform
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers import PeerFailed
from headway.errors import HeadwayError, tell

GIB = 2**30


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    target: str = ""
    met: bool | None = None
    """None where there is no target, or no measurement."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It also holds Headway's cache, so that the user's is neither read nor filled."""
    # As with Ctrl-C, the trainer is then ended and its gigabytes are deleted.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="headway-benchmark-") as scratch:
            os.environ["HEADWAY_CACHE"] = str(Path(scratch, "cache"))
            yield Path(scratch)
    finally:
        signal.signal(signal.SIGTERM, before)


def run_benchmark(
    benchmark: Callable[[argparse.Namespace, Path], Any],
    arguments: argparse.Namespace,
    describe: Callable[[Any], str],
) -> int:
    """Runs it on the CPU with a scratch folder, prints its report, and returns the exit status."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    with scratch_folder() as scratch:
        try:
            report = benchmark(arguments, scratch)
        except (HeadwayError, PeerFailed) as error:
            tell(f"Error: {error}")
            return getattr(error, "exit_status", 1)
    failures = [f"Failed: {failure}" for failure in report.failures]
    print(json.dumps(asdict(report)) if arguments.json else "\n".join([describe(report), *failures]))
    return 1 if report.failures else 0


def describe_hardware() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    own = psutil.Process()
    cores = len(own.cpu_affinity()) if hasattr(own, "cpu_affinity") else psutil.cpu_count()
    return f"{name}, {cores} cores, {psutil.virtual_memory().total / GIB:.0f} GiB"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """In Markdown, so that it can be pasted. The first row holds the headings."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [_line(*map(str.ljust, row, widths)) for row in ruled]


def print_headings(*names: str) -> None:
    """Of a table whose rows are printed as they are measured."""
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: object) -> None:
    print(_line(*cells), flush=True)


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
