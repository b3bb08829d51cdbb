"""Fine-tune one model with Headway and its peers, in turn on the same examples, on this machine's CPU."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import trainers
from benchmarks.peers import REPOSITORY, peer_python
from benchmarks.peers.job import Job, Step, count_targets, count_tokens, examples_of
from benchmarks.results import GIB, Report, Result, describe_hardware, format_report, run_benchmark
from benchmarks.watch import WARMUP_STEPS, TrainerFailed, Watched, require_same_tokens, watch
from benchmarks.workload import data_file, fetch_model, first_steps
from headway import hub
from headway.errors import HeadwayError, tell

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMED_STEPS = 8
TIMED_STEPS_EMULATED = 2  # Without bfloat16 instructions, a peer's bfloat16 step takes three times as long.


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--data", help="chat data; default: generated word problems")
    parser.add_argument("--model", default=MODEL, help="a Hub id or a folder; default: %(default)s")
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument(
        "--steps",
        type=int,
        help=f"timed steps; default: {TIMED_STEPS}, or {TIMED_STEPS_EMULATED} where bfloat16 is emulated",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=trainers.NAMES,
        default=trainers.DEFAULT_NAMES,
        help="the trainers to run; default: all but trl-compiled, which compiles for minutes",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every step's figures")
    arguments = parser.parse_args(words)
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    return arguments


def benchmark(arguments: argparse.Namespace, scratch: Path) -> Report:
    source, model = fetch_model(arguments.model)
    file = data_file(arguments.data, scratch)

    rates = gemm_rates(arguments.precision)
    has_bfloat16 = rates.get("torch bfloat16", 0) > rates["torch float32"]
    is_emulated = arguments.precision == "bfloat16" and not has_bfloat16
    timed = arguments.steps or (TIMED_STEPS_EMULATED if is_emulated else TIMED_STEPS)
    *steps, held_out = first_steps(file, source, WARMUP_STEPS + timed + 1)
    (scratch / "steps.json").write_text(json.dumps(steps))
    (scratch / "held-out.json").write_text(json.dumps([held_out]))
    flops = flops_per_token(source, steps[WARMUP_STEPS:])

    runs: dict[tuple[str, str], Watched] = {}
    folders, failures = [source.folder.resolve()], []
    for name, precision in trainers.line_up(arguments.only, arguments.precision, has_bfloat16):
        tell(f"Running {name} in {precision}.")
        out = scratch / f"{name}-{precision}"
        if name == trainers.HEADWAY:
            command, environment = trainers.launch_headway(model, file, precision, len(steps), out)
        else:
            job = Job(str(folders[0]), precision, str(scratch / "steps.json"), str(out))
            command, environment = trainers.launch_peer(name, job)
        try:
            run = watch(command, out, environment)
            require_same_tokens(run, steps)
        except TrainerFailed as failure:
            tell(f"{name} failed. {failure}")
            failures.append(f"{name} ({precision})")
            continue
        tell(f"  {run.tokens_per_second:,.0f} tokens a second")
        shutil.rmtree(out / "checkpoints", ignore_errors=True)
        runs[name, precision] = run
        folders.append(out / "model")

    tell("Scoring the trained models.")
    before, *losses = run_module(peer_python(), "benchmarks.peers.score", scratch / "held-out.json", *folders)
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
            loss=loss,
            steps=run.steps,
        )
        for ((name, precision), run), loss in zip(runs.items(), losses, strict=True)
    ]
    return Report(
        model=arguments.model,
        data=Path(arguments.data).name if arguments.data else "generated word problems",
        hardware=describe_hardware() + ("; bfloat16 is emulated" if is_emulated else ""),
        gemm_gflops={name: rate / 1e9 for name, rate in rates.items()},
        timed_steps=timed,
        loss_before=before,
        results=results,
        failures=failures,
    )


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


def run_module(python: Path, module: str, *arguments: str | Path) -> Any:
    """The JSON that it prints."""
    environment = {**os.environ, **trainers.TUNED_MALLOC}
    command = [python, "-m", module, *arguments]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise HeadwayError(f"{module} failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout)


def main(words: list[str] | None = None) -> int:
    return run_benchmark(benchmark, parse_arguments(words), format_report)


if __name__ == "__main__":
    sys.exit(main())
