"""Where a training step's time goes on this machine's CPU, by op."""

import argparse
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from benchmarks import trainers
from benchmarks.options import Parser
from benchmarks.output import describe_hardware, run_benchmark, table
from benchmarks.watch import WARMUP_STEPS
from benchmarks.workload import open_workload

SHOWN = 12
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = .*? ([a-z][a-z-]*)\((.*)", re.MULTILINE)
# Their time is that of the ops inside them.
CONTAINERS = ("while", "call", "conditional")
END, XLA = "end: ", "XLA: "

Event = tuple[float, float, str]  # Its start and end in seconds, and its name.


@dataclass(frozen=True)
class Report:
    hardware: str
    method: str
    seconds: dict[str, float]
    """By op."""
    failures: list[str] = field(default_factory=list)
    version: int = 1


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = Parser("profiling", __doc__)
    parser.add_model()
    parser.add_precision()
    parser.add_data()
    parser.add_length()
    parser.add_settings()
    parser.add_json()
    return parser.parse_args(words)


def benchmark(arguments: argparse.Namespace, scratch: Path) -> Report:
    steps, out, dump = WARMUP_STEPS + 1, scratch / "run", scratch / "programs"
    work = open_workload(arguments.model, arguments.data, steps, arguments.rows, arguments.length, scratch)
    settings = dict(arguments.set) | {"metrics.profile_steps": steps}
    # A trace calls every native kernel "ffi_call". The program says which is which.
    flags = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dump} --xla_dump_hlo_as_text"}
    run = trainers.run_headway(work, arguments.precision, out, settings, flags)
    program = max(dump.glob("*after_optimizations.txt"), key=lambda path: path.stat().st_size)
    seconds = seconds_by_op(
        read_events(next(out.glob("profile/**/*.xplane.pb"))), name_ops(program.read_text())
    )
    method = (
        f"{arguments.model} in {arguments.precision}; a step of {arguments.rows} x {arguments.length:,} tokens, "
        f"which took {run.steps[-1]['seconds']:.2f} s"
    )
    return Report(describe_hardware(), method, dict(seconds.most_common()))


def name_ops(program: str) -> dict[str, str]:
    """What to call each instruction: a kernel by its own name, and XLA's by what they fuse."""
    names = {}
    for name, kind, rest in INSTRUCTION.findall(program):
        if kernel := re.search(r'custom_call_target="headway_(\w+)"', rest):
            names[name] = kernel[1]
        elif kind not in CONTAINERS:
            names[name] = XLA + name.partition(".")[0].removesuffix("_fusion")
    return names


def read_events(path: Path) -> list[Event]:
    from jax.profiler import ProfileData

    lines = (line for plane in ProfileData.from_file(str(path)).planes for line in plane.lines)
    return [(it.start_ns / 1e9, it.end_ns / 1e9, it.name) for line in lines for it in line.events]


def seconds_by_op(events: Iterable[Event], names: dict[str, str]) -> Counter[str]:
    """Each instant is shared by the kernels that run then, or else by XLA's ops: these wait for a kernel's threads."""
    changes = sorted(
        change for start, end, op in spans(events, names) for change in ((start, 1, op), (end, -1, op))
    )
    seconds: Counter[str] = Counter()
    running: Counter[str] = Counter()
    for (now, change, changed), (then, _, _) in pairwise(changes):
        running[changed] += change
        ops = [op for op in +running if not op.startswith(XLA)] or list(+running)
        for op in ops:
            seconds[op] += (then - now) / len(ops)
    return seconds


def spans(events: Iterable[Event], names: dict[str, str]) -> Iterator[Event]:
    """An op that hands its work to other threads returns at once, and a second event marks its end."""
    began: dict[str, float] = {}
    for start, end, name in sorted(events):
        if (own := name.removeprefix(END)) in names:
            if own == name:
                began[own] = start
            yield began.get(own, start), end, names[own]


def format_report(report: Report) -> str:
    ops, total = list(report.seconds.items()), sum(report.seconds.values())
    ops[SHOWN:] = [("The rest", sum(seconds for _, seconds in ops[SHOWN:]))]
    rows = [(name, f"{1e3 * seconds:,.0f}", f"{seconds / total:.1%}") for name, seconds in ops]
    return "\n".join(
        [report.method, f"Hardware: {report.hardware}", "", *table([("Op", "ms", "Share"), *rows])]
    )


def main(words: list[str] | None = None) -> int:
    return run_benchmark(benchmark, parse_arguments(words), format_report)


if __name__ == "__main__":
    sys.exit(main())
