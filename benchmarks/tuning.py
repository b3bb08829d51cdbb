"""LoRA, DPO and distillation with Headway and with tuned TRL, in turn on the same examples, on this machine's CPU."""

import argparse
import json
import math
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import trainers
from benchmarks.options import SMOL_135M, SMOL_360M, Parser
from benchmarks.output import GIB, describe_hardware, run_benchmark, table
from benchmarks.peers.job import DPO_BETA, MICROBATCHES, ROW_LENGTH
from benchmarks.watch import WARMUP_STEPS, TrainerFailed, Watched, read_events, tokens_per_second
from benchmarks.workload import describe_data, fetch_model, open_workload
from headway.errors import tell

MODELS = {"lora": SMOL_360M, "dpo": SMOL_135M, "distillation": SMOL_135M}
# How far the two trainers' first loss and gradient norm may lie apart.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
HEADINGS = ("Recipe", "Trainer", "Tokens/s", "Peak GiB", "First step", "Its loss", "Its gradient norm")

Timings = list[dict[str, float]]


@dataclass(frozen=True)
class Side:
    tokens_per_second: float
    peak_gib: float
    first_step_seconds: float
    loss: float
    grad_norm: float
    steps: Timings
    reference: Timings
    """The batches of DPO's pass with the starting weights."""


@dataclass(frozen=True)
class Comparison:
    recipe: str
    workload: str
    headway: Side
    trl: Side


@dataclass(frozen=True)
class Report:
    hardware: str
    method: str
    comparisons: list[Comparison]
    failures: list[str]
    version: int = 1


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = Parser("tuning", __doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), help="the recipes to run")
    parser.add_data()
    parser.add_argument("--pairs", help="preference pairs for DPO; default: generated word problems")
    parser.add_argument(
        "--model", help=f"the model to train; default: {SMOL_360M} for LoRA, else {SMOL_135M}"
    )
    parser.add_argument("--teacher", default=SMOL_360M, help="default: %(default)s")
    parser.add_precision()
    parser.add_count("--steps", 4, "timed steps")
    parser.add_count("--microbatches", MICROBATCHES, "TRL's groups of like length in a step")
    parser.add_json()
    return parser.parse_args(words)


def benchmark(arguments: argparse.Namespace, scratch: Path) -> Report:
    comparisons, failures = [], []
    for recipe in dict.fromkeys(arguments.only):
        (scratch / recipe).mkdir()
        try:
            comparisons.append(compare(recipe, arguments, scratch / recipe))
            failures += disagreements(comparisons[-1], TOLERANCES[arguments.precision])
        except TrainerFailed as failure:
            failures.append(f"{recipe}: {failure}")
            tell(failures[-1])
        shutil.rmtree(scratch / recipe)
    method = (
        f"{arguments.precision}; {arguments.steps} timed step(s) of {arguments.rows} x {ROW_LENGTH:,} tokens "
        f"after a warm-up step; TRL in up to {arguments.microbatches} microbatches"
    )
    return Report(describe_hardware(), method, comparisons, failures)


def compare(recipe: str, arguments: argparse.Namespace, scratch: Path) -> Comparison:
    name, is_dpo = arguments.model or MODELS[recipe], recipe == "dpo"
    given = arguments.pairs if is_dpo else arguments.data
    work = open_workload(
        name, given, WARMUP_STEPS + arguments.steps, arguments.rows, ROW_LENGTH, scratch, is_dpo
    )
    teacher = None
    if recipe == "distillation":
        teacher = str(fetch_model(arguments.teacher, scratch)[0].folder.resolve())
        name += f", taught by {arguments.teacher},"

    tell(f"Running {recipe} with {trainers.TUNED}.")
    out, peer = scratch / trainers.TUNED, trainers.Peer(["trl_tuning", recipe])
    watched = trainers.run_peer(
        peer, work, arguments.precision, out, teacher=teacher, microbatches=arguments.microbatches
    )
    theirs = measure(watched, **json.loads((out / "summary.json").read_text()))

    settings = {
        # The adapter that PEFT drew gives both sides one rank, one set of targets and one start.
        "lora": {"lora.adapter": out / "first-adapter"},
        "dpo": {"train.objective": "dpo", "dpo.beta": DPO_BETA},
        "distillation": {"distill.teacher": teacher, "distill.weight": 1.0, "distill.temperature": 1.0},
    }[recipe]
    tell(f"Running {recipe} with {trainers.HEADWAY}.")
    out = scratch / trainers.HEADWAY
    watched = trainers.run_headway(work, arguments.precision, out, settings)
    batches = (event for event in read_events(out) if event["event"] == "reference")
    reference = [{key: batch[key] for key in ("tokens", "seconds")} for batch in batches]
    ours = measure(watched, watched.steps[0], reference)
    if is_dpo and min(len(ours.reference), len(theirs.reference)) < 2:
        raise TrainerFailed("The reference's pass had no batch to time after its first. Raise --steps.")
    return Comparison(recipe, f"{name} on {describe_data(given)}", ours, theirs)


def measure(run: Watched, first_step: dict[str, float], reference: Timings) -> Side:
    """A token's time is that of its step and of the reference's pass over it, each after a warm-up."""
    seconds = 1 / run.tokens_per_second + (1 / tokens_per_second(reference[1:]) if reference[1:] else 0)
    tell(f"  {1 / seconds:,.1f} tokens a second, {run.peak_bytes / GIB:.2f} GiB")
    loss, norm = first_step["loss"], first_step["grad_norm"]
    return Side(1 / seconds, run.peak_bytes / GIB, run.first_step_seconds, loss, norm, run.steps, reference)


def disagreements(comparison: Comparison, tolerance: float) -> list[str]:
    pairs = {
        name: (getattr(comparison.headway, name), getattr(comparison.trl, name))
        for name in ("loss", "grad_norm")
    }
    return [
        f"{comparison.recipe}: the two did not train the same thing. The first step's {name} is {ours:.6g} "
        f"in Headway and {theirs:.6g} in TRL."
        for name, (ours, theirs) in pairs.items()
        if not math.isclose(ours, theirs, rel_tol=tolerance)
    ]


def format_report(report: Report) -> str:
    rows = [
        (
            each.recipe,
            trainer,
            f"{side.tokens_per_second:,.1f}",
            f"{side.peak_gib:.2f}",
            f"{side.first_step_seconds:.0f} s",
            f"{side.loss:.5f}",
            f"{side.grad_norm:.5f}",
        )
        for each in report.comparisons
        for trainer, side in ((trainers.HEADWAY, each.headway), (trainers.TUNED, each.trl))
    ]
    ratios = [
        f"{each.recipe} ({each.workload}): Headway runs at "
        f"{each.headway.tokens_per_second / each.trl.tokens_per_second:.2f} times TRL's speed, "
        f"in {each.headway.peak_gib / each.trl.peak_gib:.2f} of its memory."
        for each in report.comparisons
    ]
    lines = [f"Hardware: {report.hardware}", report.method, "", *table([HEADINGS, *rows]), ""]
    return "\n".join([*lines, *ratios])


def main(words: list[str] | None = None) -> int:
    return run_benchmark(benchmark, parse_arguments(words), format_report)


if __name__ == "__main__":
    sys.exit(main())
