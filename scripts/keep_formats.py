"""Add an edition to tests/released: small files in every stored format, and what this version says of them.

Run `python -m scripts.keep_formats` at a release that changes a format. It needs PyTorch, and a minute or two.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from headway import cli
from tests import runs, tiny
from tests.released import asking

SHARED = {
    "model.source": "llama",
    "data.seq_len": 64,
    "train.batch_size": 4,
    "train.steps": 2,
    "precision.compute": "float32",
    "optimizer.learning_rate": 0.01,
    "optimizer.schedule": "constant",
    "checkpoint.keep": 1,
}
SUPERVISED = {
    "data.train": "prepared",
    "data.eval": "held-out.jsonl",
    "train.steps": 24,
    "train.eval_every": 24,
    "evaluation.prompts": '["the"]',
    "evaluation.max_tokens": 4,
    "cluster.hosts": 2,
}
IN_THIS_PROCESS = {
    "dpo-lora": {
        "data.train": "prepared-pairs",
        "train.objective": "dpo",
        "lora.rank": 2,
        "lora.targets": '["q_proj", "down_proj"]',
        "checkpoint.path": "dpo-lora-steps",
    },
    "muon": {"data.train": "chats.jsonl", "optimizer.name": "muon", "train.freeze": '["embed_tokens"]'},
}
# Made again by any start.
NOT_KEPT = (".lock", ".partial", "report.html")


def headway(*arguments: str) -> None:
    if status := cli.run(arguments):
        sys.exit(status)


def training(name: str, settings: dict[str, object]) -> list[str]:
    return ["train", "--out", name, *(f"--set={key}={value}" for key, value in (SHARED | settings).items())]


def write_inputs() -> None:
    tiny.write_llama(Path("llama"))
    chats = runs.read_chats(runs.write_chats(Path("chats.jsonl")))
    runs.write_chats(Path("held-out.jsonl"), count=4, seed=1)
    pairs = [
        {"prompt": ask["content"], "chosen": reply["content"][:8], "rejected": "no"} for ask, reply in chats
    ]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    prepare = ["data", "prepare", "--model=llama", "--set=data.seq_len=64"]
    headway(*prepare, "chats.jsonl", "--to=prepared")
    headway(*prepare, "pairs.jsonl", "--to=prepared-pairs", "--set=train.objective=dpo")


def train_through_a_kill(run: Path) -> None:
    """So that the event log has a fault and a restart in it."""
    command = [sys.executable, "-m", "headway", *training(run.name, SUPERVISED)]
    metrics, status = run / "metrics.jsonl", run / "supervisor" / "status.json"
    with subprocess.Popen(command) as process:
        runs.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 3, process)
        os.kill(json.loads(status.read_text())["workers"][-1]["pid"], signal.SIGKILL)
    if process.returncode or json.loads(status.read_text())["restarts"] != 1:
        sys.exit("The supervised run did not finish after one restart. Try again.")


def keep(folder: Path, edition: Path) -> None:
    """Without this machine's name or paths."""
    shutil.copytree(folder, edition, ignore=shutil.ignore_patterns(*NOT_KEPT))
    names = {str(folder): asking.PLACE, json.dumps(socket.gethostname()): '"laptop"'}
    for file in edition.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".toml"):
            for name, stand_in in names.items():
                file.write_text(file.read_text().replace(name, stand_in))


def record_answers(edition: Path) -> None:
    """In float32 on any processor, as the tests will ask."""
    in_float32 = mock.patch("headway.plan.defaults.has_fast_bfloat16", return_value=False)
    with tempfile.TemporaryDirectory() as scratch, in_float32:
        found = asking.answers(asking.open_copy(edition, Path(scratch).resolve()))
    lines = (f"{json.dumps(name)}: {json.dumps(answers)}" for name, answers in found.items())
    (edition / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    edition = asking.HOME.resolve() / str(len(asking.editions()) + 1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(folder := Path(scratch).resolve())
        write_inputs()
        train_through_a_kill(Path("supervised"))
        for name, settings in IN_THIS_PROCESS.items():
            headway(*training(name, settings))
        headway("model", "verify", "llama", "--save-golden=golden.safetensors", "--length=8")
        keep(folder, edition)
        os.chdir(edition)
    record_answers(edition)
    print(f"Wrote {edition}. Commit it, and never change it.")


if __name__ == "__main__":
    main()
