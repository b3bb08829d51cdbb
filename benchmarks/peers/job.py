"""What a peer is asked to do, and how it reports its steps."""

import json
import time
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

ROWS = 2
ROW_LENGTH = 1024
LEARNING_RATE = 2e-5
CLIP_NORM = 1.0
MICROBATCHES = 3
LORA_RANK, LORA_ALPHA = 16, 32
DPO_BETA = 0.1
IGNORED = -100  # PyTorch's label for a token that is not a target.

# `input_ids` and `labels`, as transformers names them. A pair has its two sequences end to end, and their `lengths`.
Example = dict[str, list[int]]
Row = list[Example]
Step = list[Row]


@dataclass(frozen=True)
class Job:
    model: str
    precision: str
    steps: str
    """A JSON file with the tokenized examples of each step."""
    out: str
    """Gets `metrics.jsonl` and `model/`, like a run folder of Headway's."""
    teacher: str | None = None
    microbatches: int = MICROBATCHES
    length: int = ROW_LENGTH

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Job":
        return Job(**json.loads(text))


def read_steps(path: str) -> list[Step]:
    return json.loads(Path(path).read_text())


def examples_of(steps: list[Step]) -> list[Example]:
    return [example for step in steps for row in step for example in row]


def count_tokens(examples: list[Example]) -> int:
    return sum(len(example["input_ids"]) for example in examples)


def count_targets(examples: list[Example]) -> int:
    return sum(label != IGNORED for example in examples for label in example["labels"])


def group_by_length(examples: list[Example], steps: int, microbatches: int) -> list[list[Example]]:
    """Microbatches of neighbours in length, in an order that gives each step both long and short ones.

    The first holds the longest examples, so the heap grows to its full size during the warm-up step.
    """
    ordered = sorted(examples, key=lambda example: -max(example.get("lengths", [len(example["input_ids"])])))
    count = steps * microbatches
    edges = [len(ordered) * index // count for index in range(count + 1)]
    groups = [ordered[start:end] for start, end in pairwise(edges)]
    return [group for step in range(steps) for group in groups[step::steps]]


class StepLog:
    """Writes a line as each step ends, with the fields of Headway's metrics that the benchmark reads."""

    def __init__(self, out: str) -> None:
        self._path = Path(out) / "metrics.jsonl"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._step = 0
        self._ended = time.perf_counter()

    def add(self, tokens: int) -> None:
        now = time.perf_counter()
        self._step += 1
        with self._path.open("a") as file:
            print(json.dumps({"step": self._step, "tokens": tokens, "seconds": now - self._ended}), file=file)
        self._ended = now
