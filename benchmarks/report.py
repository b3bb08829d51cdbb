"""The report and the status of a million steps: `python -m benchmarks.report`."""

import json
from pathlib import Path

import numpy as np
from cyclopts import run

from benchmarks.goodput import STARTS, write_run
from benchmarks.output import scratch_folder
from benchmarks.watch import time_command

LINE = (
    '{"step": %d, "loss": %r, "learning_rate": 0.0003, "grad_norm": %r, "target_tokens": 65000, '
    '"tokens": 65536, "seconds": %r, "mfu": %r}\n'
)
SPIKE = 12.5


def write_metrics(file: Path, steps: int) -> None:
    """A noisy loss, with a spike of one step half-way."""
    chance, numbers = np.random.default_rng(0), np.arange(1, steps + 1)
    loss = 2 + 8 / numbers**0.3 + chance.normal(0, 0.05, steps)
    loss[steps // 2] = SPIKE
    seconds = chance.normal(1, 0.01, steps)
    columns = (numbers, loss, chance.lognormal(0, 0.2, steps), seconds, 0.4 / seconds)
    with file.open("w") as lines:
        lines.writelines(LINE % row for row in zip(*(column.tolist() for column in columns), strict=True))


def write_whole_run(folder: Path, steps: int, starts: int = STARTS) -> None:
    write_run(folder, steps, starts)
    write_metrics(folder / "metrics.jsonl", steps)
    (folder / "run.json").write_text(json.dumps({"settings": {"train": {"steps": steps}}, "steps": steps}))


def main(steps: int = 1_000_000, keep: Path | None = None) -> None:
    """Time both as whole commands. `keep` is where to leave the page."""
    with scratch_folder() as scratch:
        write_whole_run(folder := scratch / "run", steps)
        page = keep or folder / "report.html"
        first, again = (time_command("report", folder, "--to", page)[0] for _ in range(2))
        assert f",{SPIKE},".encode() in page.read_bytes(), "the spike was lost"
        print(f"report: {page.stat().st_size / 1e6:.2f} MB, in {first:.1f} s, and again in {again:.1f} s")
        print(f"status: {time_command('status', folder, repeats=9)[0]:.2f} s, the median of nine")


if __name__ == "__main__":
    run(main)
