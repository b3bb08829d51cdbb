"""The model and the examples that every trainer gets."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.options import SMOL_135M
from benchmarks.peers import peer_python, run_module
from benchmarks.peers.job import IGNORED, Row, Step
from headway import data, hub
from headway.config.data import DataSettings
from headway.errors import InputError, tell

GENERATED_EXAMPLES = 7500  # As many as GSM8K, so that tokenizing weighs the same in the first step.
GOODS = ("apples", "bolts", "candles", "envelopes", "mugs", "notebooks", "tiles", "towels")


@dataclass(frozen=True)
class Workload:
    source: hub.Source
    model: str
    """A name for it that holds in any working folder."""
    file: str
    rows: int
    length: int
    steps: list[Step]
    steps_file: Path
    held_out: Step
    """The examples of one more step."""
    last_step: int | None = None
    """After which a trainer is ended, where it need not save."""


def open_workload(
    model: str, given: str | None, steps: int, rows: int, length: int, scratch: Path, pairs: bool = False
) -> Workload:
    (source, name), file = fetch_model(model, scratch), data_file(given, scratch, pairs)
    settings = DataSettings(train=file, seq_len=length)
    *taken, held_out = first_steps(settings.of_pairs() if pairs else settings, source, steps + 1, rows)
    (scratch / "steps.json").write_text(json.dumps(taken))
    return Workload(source, name, file, rows, length, taken, scratch / "steps.json", held_out)


def describe_data(given: str | None) -> str:
    return Path(given).name if given else "generated word problems"


def write_word_problems(path: Path, count: int, pairs: bool = False) -> None:
    """Running totals with worked answers, of about the lengths that GSM8K has. A rejected one skips a day."""
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            goods, stock = chance.choice(GOODS), chance.randint(100, 400)
            question, answer = [f"A shop starts the week with {stock} {goods}."], []
            for day in range(1, chance.randint(2, 7) + 1):
                change = chance.randint(-stock // 2, 90)
                verb, sign = ("sells", "-") if change < 0 else ("receives", "+")
                question.append(f"On day {day} it {verb} {abs(change)} of them.")
                answer.append(f"After day {day} it has {stock} {sign} {abs(change)} = {stock + change}.")
                stock += change
            question.append(f"How many {goods} does the shop have now?")
            answer.append(f"So the shop has {stock} {goods}.")
            replies = {"chosen": answer, "rejected": answer[1:]} if pairs else {"answer": answer}
            row = {"question": " ".join(question)} | {name: "\n".join(it) for name, it in replies.items()}
            print(json.dumps(row), file=file)


def data_file(given: str | None, scratch: Path, pairs: bool = False) -> str:
    """Its absolute path. Where none is given, word problems are written."""
    if given is None:
        write_word_problems(scratch / "problems.jsonl", GENERATED_EXAMPLES, pairs)
    return str(data.with_absolute_paths(DataSettings(train=given or scratch / "problems.jsonl")).train)


def fetch_model(name: str, scratch: Path) -> tuple[hub.Source, str]:
    """The model with its weights, and its name. A config file gets random weights and SmolLM2's tokenizer."""
    if Path(name).is_file():
        folder = scratch / Path(name).stem
        count = run_module(peer_python(), "benchmarks.peers.draw_model", Path(name).resolve(), folder)
        tell(f"Drew {count:,} random weights for {name}.")
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hub.resolve(SMOL_135M).folder / file, folder / file)
        name = str(folder)
    source = hub.resolve(name)
    hub.fetch_weights(source)
    return source, str(source.folder.resolve()) if Path(name).exists() else name


def first_steps(settings: DataSettings, tokenizer: hub.Source, count: int, rows: int) -> list[Step]:
    """The examples of the first steps that `headway train` will take on this file, none of them twice."""
    training = data.open_training(settings, tokenizer, batch_size=rows, seed=0, tell=lambda _: None)
    # An epoch's last step may be filled from the next epoch.
    if training.steps_for(1) <= count:
        raise InputError(
            f"{settings.train} is too small: the benchmark needs more than {count} steps of {rows} x "
            f"{settings.seq_len:,} tokens, with the warm-up and the held-out examples. "
            "Give more data, or lower --steps."
        )
    steps = [unpack(training.batch(step)) for step in range(count)]
    return [[_in_pairs(row) for row in step] for step in steps] if settings.pairs else steps


def _in_pairs(row: Row) -> Row:
    return [
        {name: chosen[name] + rejected[name] for name in chosen}
        | {"lengths": [len(chosen["labels"]), len(rejected["labels"])]}
        for chosen, rejected in zip(row[::2], row[1::2], strict=True)
    ]


def unpack(batch: dict[str, np.ndarray]) -> Step:
    return [
        _unpack_row(*row) for row in zip(batch["tokens"], batch["segments"], batch["weights"], strict=True)
    ]


def _unpack_row(tokens: np.ndarray, segments: np.ndarray, weights: np.ndarray) -> Row:
    # Headway marks the token that predicts; transformers marks the token that is predicted.
    labels = np.where(np.roll(weights, 1) > 0, tokens, IGNORED)
    labels[np.diff(segments, prepend=0) != 0] = IGNORED
    return [
        {"input_ids": tokens[segments == number].tolist(), "labels": labels[segments == number].tolist()}
        for number in range(1, segments.max() + 1)
    ]
