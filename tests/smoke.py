"""A tiny fine-tune with the installed Headway, which fails unless its native kernels ran.

With tiny.py it needs nothing else of the checkout: `python -m tests.smoke`.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

import headway
from tests import tiny

ORDERS = "prompt,completion\n" + "".join(f"Order {count},{count} of the tea\n" for count in range(8))
SETTINGS = ("data.seq_len=64", "train.batch_size=2", "train.steps=12", "optimizer.learning_rate=1e-2")


def main(folder):
    assert Path(headway.__file__).is_relative_to(sys.prefix), f"{headway.__file__} is not the installed copy"
    private = {"HEADWAY_CACHE": str(folder / "cache"), "JAX_DUMP_IR_TO": str(folder / "programs")}

    def command(*arguments):
        program = Path(sysconfig.get_path("scripts"), "headway")
        return subprocess.check_output([program, *arguments], cwd=folder, env=os.environ | private, text=True)

    assert command("--version").strip() == version("headway")
    tiny.write_llama(folder / "llama")
    (folder / "orders.csv").write_text(ORDERS)
    command("train", "--model=llama", "--data=orders.csv", "--out=run", *(f"--set={it}" for it in SETTINGS))

    losses = [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 12 and losses[-1] < losses[0] / 1.5, losses
    assert (folder / "run/model/model.safetensors").is_file()
    assert "uPlot" in (folder / "run/report.html").read_text()
    programs = "".join(path.read_text() for path in (folder / "programs").glob("*.mlir"))
    kernels = set(re.findall(r"custom_call @headway_(\w+)", programs))
    assert {"attention", "attention_gradient"} <= kernels, f"the step's native kernels: {kernels or 'none'}"
    print(f"Loss from {losses[0]:.2f} to {losses[-1]:.2f}, on the kernels {', '.join(sorted(kernels))}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
