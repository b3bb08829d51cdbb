"""Measure the data pipeline: packing, preparation beside TRL's, growth with size, opening and reading."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from benchmarks.options import SMOL_135M, Parser
from benchmarks.output import Figure, describe_hardware, scratch_folder
from benchmarks.peers import peer_python, run_module
from benchmarks.watch import HEADWAY_COMMAND, POLL_SECONDS, family_of, resident_bytes
from benchmarks.workload import GENERATED_EXAMPLES, write_word_problems
from headway import data, hub
from headway.config.data import DataSettings

ROW_LENGTH = 2048
BATCH_ROWS = 32
ROUNDS = 3
GROWTH = 10
STEPS_OPENED = (0, 1_000, 10**9)
READING_SECONDS = 2

Pair = tuple[str, str]


def open_data(path: Path, tokenizer: hub.Source) -> data.TrainingData:
    settings = DataSettings(train=str(path), seq_len=ROW_LENGTH)
    return data.open_training(settings, tokenizer, batch_size=BATCH_ROWS, seed=0, tell=lambda _: None)


def write_chats(path: Path, pairs: Iterator[Pair]) -> Path:
    """In the one shape for which TRL masks the prompt under any template."""
    with path.open("w") as file:
        for question, answer in pairs:
            prompt, reply = {"role": "user", "content": question}, {"role": "assistant", "content": answer}
            print(json.dumps({"prompt": [prompt], "completion": [reply]}), file=file)
    return path


def beside_trl(file: Path, tokenizer: hub.Source, scratch: Path) -> Iterator[Figure]:
    """From the file to packed rows, with no cached tokens and the libraries imported. The best round counts."""
    times = []
    for number in range(ROUNDS):
        os.environ["HEADWAY_CACHE"] = str(scratch / f"cache {number}")
        data.Formatter(tokenizer, DataSettings())  # TRL too has built its tokenizer before its clock starts.
        started = time.perf_counter()
        opened = open_data(file, tokenizer)
        times.append(time.perf_counter() - started)

    counts = sorted({1, psutil.cpu_count() or 1}) * ROUNDS
    timed = run_module(
        peer_python(), "benchmarks.peers.trl_prepare", file, tokenizer.folder, ROW_LENGTH, *counts
    )
    rounds = list(zip(counts, timed, strict=True))
    trl = min((result for _, result in rounds), key=lambda result: result["seconds"])
    if trl["tokens"] != opened.tokens:
        raise SystemExit(
            f"TRL made {trl['tokens']:,} tokens and Headway {opened.tokens:,}: not the same work."
        )

    yield Figure("Packing efficiency, TRL", f"{trl['tokens'] / (trl['rows'] * ROW_LENGTH):.2%}")
    yield Figure("Preparation, Headway", f"{min(times):.2f} s")
    for count in sorted(set(counts)):
        seconds = min(result["seconds"] for processes, result in rounds if processes == count)
        yield Figure(f"Preparation, TRL, dataset_num_proc={count}", f"{seconds:.2f} s")
    speed = trl["seconds"] / min(times)
    yield Figure("Preparation, against TRL's best", f"{speed:.1f} times as fast", "2 or more", speed >= 2)


def prepare(file: Path, tokenizer: hub.Source, folder: Path) -> tuple[int, float, int]:
    """The tokens, the seconds and the peak memory, workers included, of the whole command."""
    command = ["data", "prepare", file, "--model", tokenizer.folder, "--to", folder, "--json"]
    started, peak = time.perf_counter(), 0
    with psutil.Popen([*HEADWAY_COMMAND, *command], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(family_of(process)))
            time.sleep(POLL_SECONDS)
        if process.returncode:
            raise SystemExit("`headway data prepare` failed. Its message is above.")
        return json.load(process.stdout)["tokens"], time.perf_counter() - started, peak


def growth(pairs: list[Pair], examples: int, tokenizer: hub.Source, scratch: Path) -> Iterator[Figure]:
    """Leaves the larger data in `scratch/large`."""
    results = []
    for name, count in [("small", examples), ("large", GROWTH * examples)]:
        # Numbered, so that no two examples are alike. Every number has as many tokens.
        numbered = ((f"{n:07}. {q}", a) for n, (q, a) in enumerate(islice(cycle(pairs), count)))
        file = write_chats(scratch / f"{name}.jsonl", numbered)
        tokens, seconds, peak = prepare(file, tokenizer, scratch / name)
        file.unlink()
        results.append((seconds, peak))
        yield Figure(
            f"`data prepare`, {tokens / 1e6:.1f} million tokens", f"{seconds:.1f} s, {peak / 2**20:.0f} MiB"
        )
    slower, larger = np.divide(results[1], results[0])
    yield Figure("Growth of the time", f"{slower:.1f} times", "11 or less", bool(slower <= 11))
    yield Figure("Growth of the memory", f"{larger:.2f} times", "1.5 or less", bool(larger <= 1.5))


def seconds_to_first_batch(folder: Path, tokenizer: hub.Source, step: int) -> float:
    import jax  # noqa: F401 (a run has imported it long before)

    started = time.perf_counter()
    with closing(open_data(folder, tokenizer).batches(step, range(BATCH_ROWS))) as batches:
        next(batches)
        return time.perf_counter() - started


def reading(folder: Path, tokenizer: hub.Source) -> Iterator[Figure]:
    times = []
    for step in STEPS_OPENED:
        forget_pages(folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            times.append(fresh.submit(seconds_to_first_batch, folder, tokenizer, step).result())
    name = f"First batch in a new process, slowest of steps {', '.join(f'{step:,}' for step in STEPS_OPENED)}"
    yield Figure(name, f"{max(times):.2f} s", "1 s or less", max(times) <= 1)

    for file in folder.rglob("*.bin"):
        file.read_bytes()
    with closing(open_data(folder, tokenizer).batches(0, range(BATCH_ROWS))) as batches:
        next(batches)
        started, tokens = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < READING_SECONDS:
            tokens += int(np.count_nonzero(next(batches)["segments"]))
    rate = tokens / seconds / 1e6
    yield Figure("Cached batches", f"{rate:.1f} million tokens/s", "2 or more", rate >= 2)


def forget_pages(folder: Path) -> None:
    """Drops the files from the operating system's cache, where it lets a process do so."""
    for path in folder.rglob("*.*") if hasattr(os, "posix_fadvise") else ():
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(arguments: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    tokenizer = hub.resolve(arguments.model)
    source = arguments.data or scratch / "problems.jsonl"
    if not arguments.data:
        write_word_problems(source, GENERATED_EXAMPLES)
    with source.open() as lines:
        pairs = [(row["question"], row["answer"]) for row in map(json.loads, lines)]
    file = write_chats(scratch / "chats.jsonl", iter(pairs))
    opened = open_data(file, tokenizer)
    full = opened.tokens / (opened.rows * ROW_LENGTH)
    yield Figure("Data", f"{opened.examples:,} examples, {opened.tokens:,} tokens")
    yield Figure(f"Packing efficiency at {ROW_LENGTH:,}", f"{full:.2%}", "99% or more", full >= 0.99)
    if "trl" in arguments.only:
        yield from beside_trl(file, tokenizer, scratch)
    if "scale" in arguments.only:
        examples = round(arguments.million_tokens * 1e6 * opened.examples / opened.tokens)
        yield from growth(pairs, examples, tokenizer, scratch)
        yield from reading(scratch / "large", tokenizer)


def main() -> int:
    parser = Parser("data", __doc__)
    parser.add_argument("--data", type=Path, help="JSON Lines with question and answer; default: generated")
    parser.add_argument("--model", default=SMOL_135M, help="whose tokenizer is used; default: %(default)s")
    parser.add_argument(
        "--million-tokens",
        type=float,
        default=20,
        help=f"the smaller size; the larger is {GROWTH} times that",
    )
    parser.add_argument("--only", nargs="+", choices=["trl", "scale"], default=["trl", "scale"])
    arguments = parser.parse_args()
    print(describe_hardware())
    all_met = True
    with scratch_folder() as scratch:
        for figure in measure(arguments, scratch):
            verdict = f" (target: {figure.target}{'' if figure.met else '; MISSED'})" if figure.target else ""
            print(f"{figure.name}: {figure.value}{verdict}", flush=True)
            all_met &= not figure.target or bool(figure.met)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
