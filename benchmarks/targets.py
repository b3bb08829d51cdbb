"""Every measure of speed against its target, on this machine's CPU: `make benchmark`."""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any

from benchmarks import decoding, finetune, profiling, trainers
from benchmarks.options import SMOL_135M, SMOL_360M, Parser
from benchmarks.output import Figure, describe_hardware, run_benchmark, table
from benchmarks.peers import PeerFailed
from benchmarks.peers.job import ROW_LENGTH
from benchmarks.report import write_whole_run
from benchmarks.trainers import HEADWAY, LOOP, TUNED
from benchmarks.watch import WARMUP_STEPS, read_events, time_command
from benchmarks.workload import open_workload
from headway import native
from headway.errors import HeadwayError, tell

CONFIGS = Path(__file__).with_name("models")
LONG_ROW = 8192
SHORT_RUN_STEPS = 200
VERDICTS = {True: "yes", False: "no", None: ""}


@dataclass(frozen=True)
class Report:
    hardware: str
    method: str
    figures: list[Figure]
    failures: list[str]
    version: int = 1


def at_least(name: str, value: float, target: float, style: str = "{:.2f} times") -> Figure:
    return Figure(name, style.format(value), style.format(target), value >= target)


def at_most(name: str, value: float, target: float, style: str) -> Figure:
    return Figure(name, style.format(value), style.format(target), value <= target)


def run(module: ModuleType, scratch: Path, *words: str) -> Any:
    """Another benchmark's report. Its command and its own table go to standard error."""
    tell(f"python -m {module.__name__} {' '.join(words)}")
    report = module.benchmark(module.parse_arguments(list(words)), scratch)
    tell(f"\n{module.format_report(report)}\n")
    if report.failures:
        raise HeadwayError("; ".join(report.failures))
    return report


def workload_flags(given: argparse.Namespace) -> list[str]:
    return [
        f"--precision={given.precision}",
        f"--rows={given.rows}",
        *([f"--data={given.data}"] * bool(given.data)),
    ]


def fine_tune(model: str | Path, given: argparse.Namespace, scratch: Path, *words: str) -> Callable[..., Any]:
    """Gives a trainer's result, by its name and perhaps a precision."""
    flags = [f"--model={model}", f"--steps={given.steps}", *["--no-scoring"] * (not given.scoring)]
    results = run(finetune, scratch, *flags, *workload_flags(given), *words).results
    found = {(result.trainer, result.precision): result for result in results}
    return lambda trainer, precision=given.precision: found[trainer, precision]


def small_model(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    has_int8 = given.precision == "bfloat16" and native.has_int8_product()
    result = fine_tune(SMOL_135M, given, scratch, *["--int8"] * has_int8, "--only", HEADWAY, TUNED, LOOP)
    ours, speed = result(HEADWAY), result(HEADWAY).tokens_per_second
    yield at_least("SmolLM2-135M, against tuned TRL", speed / result(TUNED).tokens_per_second, 3.0)
    yield at_least("The same, against the PyTorch loop", speed / result(LOOP).tokens_per_second, 1.7)
    yield at_least("The same, share of the GEMM rate", ours.gemm_share, 0.75, "{:.0%}")
    yield at_most("The same, peak memory", ours.peak_gib, 4.5, "{:.1f} GiB")
    int8 = partial(at_least, "The same in int8, against bfloat16", target=1.25)
    if has_int8:
        yield int8(result(HEADWAY, "int8").tokens_per_second / speed)
    else:
        yield Figure(int8(0).name, "not measured: it needs bfloat16 and VNNI", int8(0).target)


def first_step(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    work = open_workload(SMOL_135M, given.data, 1, given.rows, ROW_LENGTH, scratch)
    for name, target in (("cold", 12), ("warm", 6)):
        cache = {"HEADWAY_CACHE": str(scratch / "kept")}
        watched = trainers.run_headway(work, given.precision, scratch / name, environment=cache)
        began = min(it["timestamp"] for it in read_events(scratch / name) if it.get("phase") == "step")
        yield at_most(f"Command to the end of step 1, {name}", watched.first_step_seconds, target, "{:.1f} s")
        yield Figure(f"Command to the start of step 1, {name}", f"{began - watched.started:.1f} s")


def larger_model(name: str, model: str | Path, given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    fewer = f"--steps={max(1, given.steps // 2)}"
    result = fine_tune(model, given, scratch, fewer, "--no-saving", "--only", HEADWAY, TUNED)
    ratio = result(HEADWAY).tokens_per_second / result(TUNED).tokens_per_second
    yield at_least(f"{name}, against tuned TRL", ratio, 2.5)


def pretraining(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    """One long document, so that attention spans each whole row."""
    steps = max(1, given.steps // 4)
    text = scratch / "python-manual.txt"
    text.write_text("\n".join(topics.values()) * (1 + (WARMUP_STEPS + steps) // 8), encoding="utf-8")
    flags = [f"--model={SMOL_135M}", f"--precision={given.precision}", f"--data={text}", f"--steps={steps}"]
    flags += ["--rows=1", f"--length={LONG_ROW}", "--set=model.init=random", "--no-saving"]
    share = run(finetune, scratch, *flags, "--only", HEADWAY).results[0].gemm_share
    yield at_least(f"Pre-training at {LONG_ROW:,} tokens a row, share of the GEMM rate", share, 0.6, "{:.0%}")


def greedy_decoding(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    for each in run(decoding, scratch, f"--model={SMOL_135M}", f"--precision={given.precision}").comparisons:
        yield at_least(f"Greedy decoding of {each.prompts} at once, against transformers", each.ratio, 2)


def commands(_: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    write_whole_run(folder := scratch / "run", SHORT_RUN_STEPS, starts=1)
    for words in (["--help"], ["status", folder], ["goodput", folder]):
        yield at_most(f"`headway {words[0]}`", time_command(*words, repeats=9)[0], 0.4, "{:.2f} s")


def step_profile(given: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    seconds = run(profiling, scratch, f"--model={SMOL_135M}", *workload_flags(given)).seconds
    in_xla = sum(each for name, each in seconds.items() if name.startswith(profiling.XLA))
    yield Figure("Share of a step outside the native kernels", f"{in_xla / sum(seconds.values()):.0%}")


MEASURES = {
    "135m": small_model,
    "start": first_step,
    "360m": partial(larger_model, "SmolLM2-360M", SMOL_360M),
    "qwen3-moe": partial(larger_model, "Qwen3-MoE of 347M", CONFIGS / "qwen3-moe.json"),
    "qwen3.5": partial(larger_model, "Qwen3.5 of 357M", CONFIGS / "qwen3.5.json"),
    "pretraining": pretraining,
    "decoding": greedy_decoding,
    "commands": commands,
    "profile": step_profile,
}


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = Parser("targets", __doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES), help="what to measure")
    parser.add_precision()
    parser.add_data()
    parser.add_count(
        "--steps",
        finetune.TIMED_STEPS,
        "timed steps; the larger models take half, and pre-training a quarter",
    )
    parser.add_scoring()
    parser.add_json()
    return parser.parse_args(words)


def benchmark(arguments: argparse.Namespace, scratch: Path) -> Report:
    figures, failures = [], []
    for name in (name for name in MEASURES if name in arguments.only):
        (scratch / name).mkdir()
        try:
            for figure in MEASURES[name](arguments, scratch / name):
                tell(f"{figure.name}: {figure.value}")
                figures.append(figure)
        except (HeadwayError, PeerFailed) as failure:
            failures.append(f"{name}: {failure}")
            tell(failures[-1])
        shutil.rmtree(scratch / name)
    method = f"{arguments.precision}; up to {arguments.steps} timed step(s) of {arguments.rows} x {ROW_LENGTH:,} tokens"
    method += "" if arguments.precision == "bfloat16" else ". The targets are for bfloat16."
    return Report(f"{describe_hardware()}; kernels: {native.instruction_set()}", method, figures, failures)


def format_report(report: Report) -> str:
    rows = [(each.name, each.value, each.target, VERDICTS[each.met]) for each in report.figures]
    headings = ("Measure", "Figure", "Target", "Met")
    return "\n".join([f"Hardware: {report.hardware}", report.method, "", *table([headings, *rows])])


def main(words: list[str] | None = None) -> int:
    return run_benchmark(benchmark, parse_arguments(words), format_report)


if __name__ == "__main__":
    sys.exit(main())
