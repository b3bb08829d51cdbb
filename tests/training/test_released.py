"""A run folder of format 1, as its release wrote it on two devices. It is never written again."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from headway import cli
from tests.runs import Run, assert_same_bits

pytestmark = pytest.mark.usefixtures("compiled_once")
FROZEN = Path(__file__).parents[1] / "released" / "1"
# What that release gave when it resumed the run.
LOSSES = [6.252136707305908, 5.4788432121276855, 4.611443996429443, 4.180680274963379, 3.5298643112182617]


@pytest.fixture
def run(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    for name in ("run.json", "config.toml"):
        file = tmp_path / "run" / name
        file.write_text(file.read_text().replace("/tmp/example", str(tmp_path)))
    return Run(tmp_path, optimizer__schedule="constant", checkpoint__every=2, checkpoint__keep=1)


def test_it_resumes_to_the_losses_that_its_release_gave(run, capsys):
    assert run.train(train__steps=5) == 0
    assert "Resuming from step 2." in capsys.readouterr().err
    assert run.column("loss") == pytest.approx(LOSSES, rel=1e-5)
    assert json.loads((run.out / "run.json").read_text())["format_version"] == 2


def test_its_checkpoint_exports_to_the_model_that_its_release_wrote(run, tmp_path):
    assert cli.run(["export", str(run.out), "--to", str(tmp_path / "again")]) == 0
    assert_same_bits(load_file(tmp_path / "again" / "model.safetensors"), run.weights())


def test_its_checkpoint_is_passed_over_when_it_is_cut_short(run, capsys):
    shutil.rmtree(run.out / "model")
    for path in (run.out / "checkpoints" / "2").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:100])
    assert run.train(train__steps=5) == 0
    printed = capsys.readouterr().err
    assert "checkpoints/2 is damaged, and is passed over" in printed
    assert "starts again from its beginning" in printed and "Traceback" not in printed
    assert run.column("loss") == pytest.approx(LOSSES, rel=1e-5)
