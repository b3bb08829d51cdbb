"""Fine-tune one model with Headway and its peers, in turn on the same examples, on this machine's CPU."""

import argparse
import json
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import trainers
from benchmarks.options import Parser
from benchmarks.output import GIB, describe_hardware, run_benchmark
from benchmarks.peers import peer_python, run_module
from benchmarks.peers.job import Step, count_targets, count_tokens, examples_of
from benchmarks.results import Report, Result, format_report
from benchmarks.watch import WARMUP_STEPS, TrainerFailed, Watched
from benchmarks.workload import Workload, describe_data, open_workload
from headway import hub
from headway.errors import tell

TIMED_STEPS = 8
TIMED_STEPS_EMULATED = 2  # Without bfloat16 instructions, a peer's bfloat16 step takes three times as long.


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = Parser("finetune", __doc__)
    parser.add_model()
    parser.add_precision()
    parser.add_data()
    parser.add_length()
    parser.add_count(
        "--steps",
        None,
        f"timed steps; default: {TIMED_STEPS}, or {TIMED_STEPS_EMULATED} where bfloat16 is emulated",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=trainers.NAMES,
        default=trainers.DEFAULT_NAMES,
        help="the trainers to run; default: all but trl-compiled and maxtext",
    )
    parser.add_argument("--int8", action="store_true", help="run Headway in int8 too")
    parser.add_scoring()
    parser.add_argument(
        "--no-saving",
        dest="saving",
        action="store_false",
        help="end each trainer after its last step, which leaves nothing to score",
    )
    parser.add_settings()
    parser.add_json()
    return parser.parse_args(words)


def benchmark(arguments: argparse.Namespace, scratch: Path) -> Report:
    rates = first_gemm_rates(arguments.precision)
    has_bfloat16 = rates.get("torch bfloat16", 0) > rates["torch float32"]
    is_emulated = arguments.precision == "bfloat16" and not has_bfloat16
    timed = arguments.steps or (TIMED_STEPS_EMULATED if is_emulated else TIMED_STEPS)
    shape = WARMUP_STEPS + timed, arguments.rows, arguments.length
    work = open_workload(arguments.model, arguments.data, *shape, scratch)
    work = replace(work, last_step=None if arguments.saving else len(work.steps))
    flops = flops_per_token(work.source, work.steps[WARMUP_STEPS:])

    entries = trainers.line_up(arguments.only, arguments.precision, has_bfloat16)
    runs: dict[tuple[str, str], Watched] = {}
    failures = []
    for name, precision in entries + [(trainers.HEADWAY, "int8")] * arguments.int8:
        tell(f"Running {name} in {precision}.")
        out = scratch / f"{name}-{precision}"
        try:
            if name == trainers.HEADWAY:
                run = trainers.run_headway(work, precision, out, dict(arguments.set))
            else:
                run = trainers.run_peer(trainers.PEERS[name], work, precision, out)
        except TrainerFailed as failure:
            tell(f"{name} failed. {failure}")
            failures.append(f"{name} ({precision})")
            continue
        seconds = ", ".join(f"{step['seconds']:.2f}" for step in run.steps)
        tell(f"  {run.tokens_per_second:,.1f} tokens a second; seconds of each step: {seconds}")
        shutil.rmtree(out / "checkpoints", ignore_errors=True)
        runs[name, precision] = run

    losses = score(work, scratch) if arguments.scoring and arguments.saving else {}
    # A shared machine's speed drifts, and the higher rate gives the lower shares.
    rates = {name: max(rate, rates[name]) for name, rate in gemm_rates(arguments.precision).items()}
    results = [
        Result(
            name,
            precision,
            tokens_per_second=run.tokens_per_second,
            gemm_share=run.tokens_per_second * flops / max(rates.values()),
            peak_gib=run.peak_bytes / GIB,
            first_step_seconds=run.first_step_seconds,
            loss=losses.get(f"{name}-{precision}"),
            steps=run.steps,
        )
        for (name, precision), run in runs.items()
    ]
    return Report(
        model=arguments.model,
        data=describe_data(arguments.data),
        hardware=describe_hardware() + ("; bfloat16 is emulated" if is_emulated else ""),
        gemm_gflops={name: rate / 1e9 for name, rate in rates.items()},
        timed_steps=timed,
        loss_before=losses.get("before"),
        results=results,
        failures=failures,
    )


def score(work: Workload, scratch: Path) -> dict[str, float]:
    """The held-out loss "before", and of the model that each run saved, by the name of the run's folder."""
    tell("Scoring the trained models.")
    saved = {path.parents[1].name: path.parent for path in scratch.glob("*/model/config.json")}
    folders, examples = {"before": work.source.folder.resolve(), **saved}, scratch / "held-out.json"
    examples.write_text(json.dumps([work.held_out]))
    losses = run_module(peer_python(), "benchmarks.peers.score", examples, *folders.values())
    return dict(zip(folders, losses, strict=True))


def flops_per_token(source: hub.Source, steps: list[Step]) -> float:
    from headway import models

    examples = examples_of(steps)
    model = models.describe(hub.read_config(source), source.name, tell)
    lengths = np.array([len(example["input_ids"]) for example in examples])
    return models.training_flops(model, lengths, count_targets(examples)) / count_tokens(examples)


def gemm_rates(precision: str) -> dict[str, float]:
    """FLOP/s by library and type, for the types that a trainer in this precision may multiply in."""
    dtypes = sorted({precision, "float32"})
    return {
        f"{library} {dtype}": rate
        for library, python in (("jax", Path(sys.executable)), ("torch", peer_python()))
        for dtype, rate in run_module(python, "benchmarks.gemm", library, *dtypes).items()
    }


first_gemm_rates = cache(gemm_rates)


def main(words: list[str] | None = None) -> int:
    return run_benchmark(benchmark, parse_arguments(words), format_report)


if __name__ == "__main__":
    sys.exit(main())
