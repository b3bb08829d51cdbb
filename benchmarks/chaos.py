"""Goodput under seeded faults, beside that of cold restarts: `python -m benchmarks.chaos`.

Both train with FSDP on two local hosts, and are timed from their first step. docs/recovery.md gives the method.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.faults.figures import Figures
from benchmarks.faults.inflicting import HOSTS, inflict, schedule
from benchmarks.options import Parser
from benchmarks.output import describe_hardware, table
from benchmarks.watch import HEADWAY_COMMAND, set_flags
from benchmarks.workload import write_word_problems
from headway.goodput.estimating import best_interval
from tests import tiny

GENERATED = {
    "5m": {"hidden_size": 320, "intermediate_size": 896, "num_hidden_layers": 4, "num_attention_heads": 5},
    "tiny": {},
}


def training_arguments(folder: Path, given: argparse.Namespace) -> list[str]:
    model, data = given.model, folder / "problems.jsonl"
    write_word_problems(data, 2000)
    if model in GENERATED:
        sizes = GENERATED[model]
        heads = {"num_key_value_heads": sizes["num_attention_heads"]} if sizes else {}
        model = tiny.write_llama(folder / "model", **sizes, **heads)
        count = sum(
            tensor.size for tensor in tiny.llama_tensors(tiny.llama_config(**sizes, **heads)).values()
        )
        print(f"A generated Llama of {count:,} parameters")
    settings = {
        "train.steps": 10**6,
        "train.batch_size": given.rows,
        "data.seq_len": given.length,
        "optimizer.warmup_steps": 20,
        "sharding.fsdp": HOSTS,
    }
    return ["train", f"--model={model}", f"--data={data}", *set_flags(settings)]


def compare(folder: Path, given: argparse.Namespace) -> None:
    def show(*lines: str) -> None:
        with (folder / "figures.md").open("a") as file:
            for stream in (sys.stdout, file):
                print(*lines, "", sep="\n", file=stream, flush=True)

    train, hosts = training_arguments(folder, given), f"--hosts={HOSTS}"
    faults = schedule(given.kills, given.hangs, given.lost_hosts, given.seconds, given.seed)
    show(
        f"{given.model}, {given.rows} x {given.length} tokens a step, {HOSTS} hosts on {describe_hardware()}"
    )

    out = folder / "headway"
    ours = Figures(inflict(out, [*train, f"--out={out}", hosts], faults, given.seconds, given.burners))
    columns = {"Headway": ours.column()}
    if faults:
        columns["Headway"]["Goodput that `goodput estimate` predicts"] = f"{ours.predicted():.1%}"
    show(*ours.describe_faults(), "", *side_by_side(columns))

    seconds = given.seconds if given.baseline_seconds is None else min(given.baseline_seconds, given.seconds)
    if early := [fault for fault in faults if fault.at < seconds]:
        every = baseline_interval(ours)
        out = folder / "baseline"
        cold = [*HEADWAY_COMMAND, *train, f"--out={out}-run", f"--set=checkpoint.every={every}"]
        arguments = ["supervise", f"--out={out}", hosts, "--", *cold]
        baseline = Figures(inflict(out, arguments, early, seconds, given.burners))
        columns["Cold restarts"] = baseline.column() | {"Steps between durable saves": str(every)}
        if seconds < given.seconds:
            columns["Headway"]["Goodput over the baseline's time"] = f"{ours.goodput(seconds):.1%}"
        show(*baseline.describe_faults(), "", *side_by_side(columns))


def baseline_interval(ours: Figures) -> int:
    """In steps. The interval is of training, and so is the time between faults that it is weighed against."""
    trial = ours.trial
    between, start_up = ours.seconds / len(trial.faults), trial.start - trial.launched
    seconds = best_interval(ours.last_save_seconds(), max(between - start_up, between / 4))
    return max(1, round(seconds / ours.step_seconds))


def side_by_side(columns: dict[str, dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for cells in columns.values() for name, cell in cells.items() if cell)
    rows = [[name, *(cells.get(name, "") for cells in columns.values())] for name in names]
    return table([["", *columns], *rows])


def main() -> None:
    parser = Parser("chaos", __doc__)
    parser.add_argument("--model", default="5m", help="5m or tiny, which are generated, or any model's name.")
    parser.add_argument("--rows", type=int, default=24, help="Choose it so that a step takes about a second.")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--hangs", type=int, default=0, help="A deadlock and SIGSTOP by turns.")
    parser.add_argument("--lost-hosts", type=int, default=0, help="Each goes with its shared memory.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--baseline-seconds", type=float, help="End the baseline early. 0 leaves it out.")
    parser.add_argument(
        "--burners", type=int, default=0, help="Processes that compete for the CPU in bursts."
    )
    parser.add_argument("--keep", type=Path, help="A new folder in which to leave the runs and figures.md.")
    given = parser.parse_args()
    if given.keep and given.keep.exists():
        parser.error(f"{given.keep} exists. Give --keep a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        compare(folder, given)


if __name__ == "__main__":
    main()
