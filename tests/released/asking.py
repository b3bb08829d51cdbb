"""What is asked of a kept edition: once by the release that wrote it, and then by every later version."""

import io
import json
import shutil
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import headway
from headway import cli

HOME = Path(__file__).parent
# Stands in the kept files for the folder that they lie in.
PLACE = "/tmp/example"
FURTHER_STEPS = 3


def editions():
    return sorted(path.parent for path in HOME.glob("*/answers.json"))


def runs_of(edition):
    return sorted(path.parent.name for path in edition.glob("*/run.json"))


def prepared_of(edition):
    return sorted(path.parent.name for path in edition.glob("*/store.json"))


def open_copy(edition, folder):
    shutil.copytree(edition, folder, dirs_exist_ok=True)
    for file in (*folder.glob("*/run.json"), *folder.glob("*/config.toml")):
        file.write_text(file.read_text().replace(PLACE, str(folder)))
    return folder


def printed(*arguments):
    """The lines of a command's JSON."""
    with redirect_stdout(io.StringIO()) as output:
        assert cli.run([*map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in output.getvalue().splitlines()]


def status(run):
    (found,) = printed("status", run)
    return {key: value for key, value in found.items() if key not in ("run", "settings")}


def goodput(run):
    """Without its sentences, which may be reworded."""
    (found,) = printed("goodput", run)
    return {key: value for key, value in found.items() if key not in ("advice", "notes")}


def reply(run):
    return printed("generate", run, "--prompt", "the and", "--max-tokens", 6)[0]["tokens"]


def examples(prepared):
    version = json.loads((prepared / "store.json").read_text())["version"]
    objective = "dpo" if "pairs" in str(version) else "next_token"
    shown = printed(
        *("data", "show", prepared, "--model", prepared.parent / "llama"),
        *("--rows", 2, "--set", f"train.objective={objective}"),
    )
    return [{key: example[key] for key in ("text", "tokens", "trained")} for example in shown]


def resumed(run):
    """The losses of some further steps, taken in this process on whatever devices it has."""
    settings = tomllib.loads((run / "config.toml").read_text())
    for section in ("cluster", "evaluation"):  # Hosts and sample replies take long, and change no loss.
        settings.pop(section, None)
    done = settings["train"]["steps"]
    settings["train"] |= {"out": str(run), "steps": done + FURTHER_STEPS}
    before = len((run / "metrics.jsonl").read_text().splitlines())
    headway.train(settings)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines()[before:])
    return [{key: line[key] for key in ("step", "loss", "eval_loss") if key in line} for line in lines]


def answers(folder):
    """`folder` is a copy, which this changes."""
    questions = (status, goodput, reply, resumed)
    found = {name: {ask.__name__: ask(folder / name) for ask in questions} for name in runs_of(folder)}
    return found | {name: {"examples": examples(folder / name)} for name in prepared_of(folder)}
