"""The README's job as a new user does it, from a spreadsheet to transformers, with a worker killed on the way."""

import json
import os
from pathlib import Path

import pytest

from headway import cli
from tests import chaos
from tests.docs.blocks import blocks, commands
from tests.docs.stand_ins import desk  # noqa: F401

KILLED_AFTER = 4


def train_through_a_kill(arguments, out):
    traps = chaos.Traps(Path("traps").resolve())
    traps.brake_after(KILLED_AFTER)
    with chaos.supervised(
        out, arguments, traps.environment(os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    ) as live:
        live.wait(lambda: len(live.steps()) >= KILLED_AFTER)
        live.kill_worker(0)
        traps.brake_after(10**6)
        assert (live.finish(), live.causes()) == (0, ["crash"]), live.printed()


@pytest.mark.usefixtures("desk")
def test_the_job_ends_with_a_model_that_replies_in_transformers_as_it_does_here(capsys):
    (settings,), (script,) = blocks("README.md", "toml"), blocks("README.md", "python")
    Path("faq.toml").write_text(settings)
    run, printed = Path("runs/faq").resolve(), {}
    for program, *arguments in (command.words for command in commands("README.md")):
        if program == "headway" and arguments[0] == "train":
            train_through_a_kill(arguments, run)
        elif program == "headway":
            # An untrained model's likeliest tokens are close, and transformers computes this one in float32.
            exactly = ["--set=precision.compute=float32"] * (arguments[0] == "generate")
            assert cli.run(arguments + exactly) == 0, capsys.readouterr().err
            printed[arguments[0]] = capsys.readouterr().out
    assert list(printed) == ["data", "plan", "goodput", "report", "generate", "export"]
    assert "crash" in printed["goodput"] and "crash" in (run / "report.html").read_text()
    steps = {line["step"]: line for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())}
    assert f"{sum(line['target_tokens'] for line in steps.values()):,}" in printed["data"]

    pytest.importorskip("torch")
    exec(script, {})
    assert capsys.readouterr().out.strip() == printed["generate"].strip() != ""
