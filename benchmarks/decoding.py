"""Greedy replies from Headway and from transformers, in turn, on this machine's CPU."""

import argparse
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import headway
from benchmarks.options import Parser
from benchmarks.output import describe_hardware, run_benchmark, table
from benchmarks.peers import peer_python, run_module
from benchmarks.workload import fetch_model
from headway.errors import tell

TOPICS = ("bees", "the moon", "how bread is made", "rivers", "chess", "the printing press", "sleep", "glass")
PROMPTS = [f"Write a long essay about {topic}." for topic in TOPICS]
# In bfloat16 two replies may part where the best logits are this close: four roundings of a logit of 16 to 32.
NEAR_TIE = 0.5
HEADINGS = ("Prompts", "Headway, tokens/s", "transformers", "Ratio", "Equal replies")

Replies = list[list[int]]


@dataclass(frozen=True)
class Comparison:
    prompts: int
    headway: float
    transformers: float
    equal_replies: int

    @property
    def ratio(self) -> float:
        return self.headway / self.transformers


@dataclass(frozen=True)
class Report:
    hardware: str
    method: str
    comparisons: list[Comparison]
    failures: list[str]
    version: int = 1


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = Parser("decoding", __doc__)
    parser.add_model()
    parser.add_precision()
    parser.add_count("--tokens", 64, "the longest reply")
    parser.add_count("--repeats", 2, "timed calls after a warm-up call, of which the best counts")
    parser.add_argument(
        "--compiled",
        action="store_true",
        help="give transformers a static cache and torch.compile, which compiles for minutes",
    )
    parser.add_json()
    return parser.parse_args(words)


def benchmark(arguments: argparse.Namespace, scratch: Path) -> Report:
    folder = str(fetch_model(arguments.model, scratch)[0].folder.resolve())
    batches = [PROMPTS[:1], PROMPTS]
    tell("Decoding with Headway.")
    ours = time_headway(folder, batches, arguments)
    tell("Decoding with transformers.")
    request = {name: getattr(arguments, name) for name in ("precision", "tokens", "repeats", "compiled")}
    given = [{"prompts": each, "replies": replies} for each, (_, replies) in zip(batches, ours, strict=True)]
    request |= {"model": folder, "batches": given}
    theirs = run_module(peer_python(), "benchmarks.peers.transformers_decoder", json.dumps(request))

    comparisons, failures = [], []
    for (seconds, replies), peer in zip(ours, theirs, strict=True):
        equal = sum(own == other for own, other in zip(replies, peer["replies"], strict=True))
        speeds = sum(map(len, replies)) / seconds, sum(map(len, peer["replies"])) / peer["seconds"]
        comparisons.append(Comparison(len(replies), *speeds, equal))
        if equal < len(replies) and (arguments.precision == "float32" or peer["lead"] > NEAR_TIE):
            failures.append(
                f"{len(replies) - equal} of {len(replies)} replies differ, where transformers' token leads "
                f"Headway's by a logit of up to {peer['lead']:.2g}."
            )
    method = f"{arguments.model} in {arguments.precision}; up to {arguments.tokens} tokens a reply"
    method += "; transformers is compiled" if arguments.compiled else ""
    return Report(describe_hardware(), method, comparisons, failures)


def time_headway(
    folder: str, batches: list[list[str]], arguments: argparse.Namespace
) -> list[tuple[float, Replies]]:
    model, found = headway.load(folder, {"precision.compute": arguments.precision}), []
    for prompts in batches:
        times = []
        for _ in range(1 + arguments.repeats):
            started = time.perf_counter()
            replies = model.generate(prompts, max_tokens=arguments.tokens)
            times.append(time.perf_counter() - started)
        found.append((min(times[1:]), [reply.tokens for reply in replies]))
    return found


def format_report(report: Report) -> str:
    rows = [
        (
            str(it.prompts),
            f"{it.headway:.1f}",
            f"{it.transformers:.1f}",
            f"{it.ratio:.2f}",
            str(it.equal_replies),
        )
        for it in report.comparisons
    ]
    return "\n".join([report.method, f"Hardware: {report.hardware}", "", *table([HEADINGS, *rows])])


def main(words: list[str] | None = None) -> int:
    return run_benchmark(benchmark, parse_arguments(words), format_report)


if __name__ == "__main__":
    sys.exit(main())
