"""Every later version opens what a release stored, and says of it what that release said."""

import json
import re
import shutil

import pytest
from safetensors.numpy import load_file

from headway import cli
from headway.rundir import FORMAT_VERSION
from tests.released import asking
from tests.runs import Run, assert_close, assert_same_bits

pytestmark = pytest.mark.usefixtures("compiled_once")
EDITIONS = asking.editions()
RUNS = [f"{edition.name}/{run}" for edition in EDITIONS for run in asking.runs_of(edition)]
PREPARED = [f"{edition.name}/{folder}" for edition in EDITIONS for folder in asking.prepared_of(edition)]


@pytest.fixture
def kept(request, tmp_path):
    """A copy of the folder EDITION/NAME, among the rest of its edition."""
    edition, name = request.param.split("/")
    return asking.open_copy(asking.HOME / edition, tmp_path.resolve()) / name


def answers_of(folder):
    return json.loads((folder.parent / "answers.json").read_text())[folder.name]


def assert_answers(ask, folder):
    assert_holds(ask(folder), answers_of(folder)[ask.__name__])


def assert_holds(found, expected, place="the answer"):
    """A later version may say more."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{place}.{key}")
    elif isinstance(expected, list):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{place}[{number}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-9), place
    else:
        assert found == expected, place


@pytest.mark.parametrize("kept", RUNS, indirect=True)
def test_its_status_goodput_and_report_are_read(kept):
    assert_answers(asking.status, kept)
    assert_answers(asking.goodput, kept)
    assert cli.run(["report", str(kept)]) == 0
    assert f"{asking.status(kept)['loss']:.4f}" in (kept / "report.html").read_text()


@pytest.mark.parametrize("kept", RUNS, indirect=True)
def test_its_checkpoint_exports_to_the_model_that_its_release_wrote(kept, tmp_path):
    assert cli.run(["export", str(kept), "--to", str(tmp_path / "again")]) == 0
    found, expected = (load_file(it / "model.safetensors") for it in (tmp_path / "again", kept / "model"))
    # Merging an adapter is a product, which another processor may round otherwise.
    assert_close(found, expected, 1e-6) if "lora" in kept.name else assert_same_bits(found, expected)


@pytest.mark.parametrize("kept", RUNS, indirect=True)
def test_it_gives_the_reply_that_its_release_gave(kept, monkeypatch):
    # The kept replies are float32's, and bfloat16 tips a near tie.
    monkeypatch.setattr("headway.plan.defaults.has_fast_bfloat16", lambda: False)
    assert_answers(asking.reply, kept)


@pytest.mark.parametrize("kept", RUNS, indirect=True)
def test_it_resumes_to_the_losses_that_its_release_gave(kept, capsys):
    done = asking.status(kept)["step"]
    assert_answers(asking.resumed, kept)
    told = capsys.readouterr().err
    assert f"Resuming from step {done}." in told
    assert "anew" not in told, "the best step, or the reference's scores, were not recognised"
    assert json.loads((kept / "run.json").read_text())["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize("kept", PREPARED, indirect=True)
def test_its_prepared_data_shows_the_same_examples(kept):
    assert_answers(asking.examples, kept)


@pytest.mark.slow
@pytest.mark.parametrize("golden", sorted(asking.HOME.glob("*/golden.safetensors")))
def test_its_golden_outputs_verify_the_model(golden):
    assert asking.printed("model", "verify", golden.parent / "llama", "--golden", golden)[0]["passed"]


@pytest.mark.parametrize("kept", ["1/run"], indirect=True)
def test_a_checkpoint_without_checksums_is_passed_over_when_it_is_cut_short(kept, capsys):
    shutil.rmtree(kept / "model")
    for path in (kept / "checkpoints" / "2").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:100])
    run = Run(kept.parent, optimizer__schedule="constant", checkpoint__every=2, checkpoint__keep=1)
    losses = run.column("loss")
    losses += [line["loss"] for line in answers_of(kept)["resumed"]]
    assert run.train(train__steps=5) == 0
    printed = capsys.readouterr().err
    assert "checkpoints/2 is damaged, and is passed over" in printed
    assert "starts again from its beginning" in printed and "Traceback" not in printed
    assert run.column("loss") == pytest.approx(losses, rel=1e-5)


RESUME = "train RUN/config.toml"


@pytest.mark.parametrize(
    ("kept", "files", "commands"),
    [
        (
            "2/muon",
            "muon/run.json",
            ["status RUN", "report RUN", "export RUN --to NEW", "generate RUN --prompt a", RESUME],
        ),
        ("2/muon", "muon/events/*", ["status RUN", "report RUN", "goodput RUN"]),
        (
            "2/muon",
            "muon/checkpoints/*/headway.json",
            ["export RUN --to NEW", f"{RESUME} --set train.steps=3"],
        ),
        ("2/dpo-lora", "dpo-lora-steps/headway-run.json", [RESUME]),
        (
            "2/prepared",
            "prepared/store.json",
            ["data show RUN --model llama", "data check RUN --model llama"],
        ),
    ],
    indirect=["kept"],
)
def test_a_later_version_is_refused_with_one_message(kept, files, commands, capsys, monkeypatch):
    monkeypatch.chdir(kept.parent)
    for file in kept.parent.glob(files):
        file.write_text(re.sub(r'(version": )\d+', r"\g<1>99", file.read_text()))
    for command in commands:
        assert cli.run(command.replace("RUN", kept.name).split()) == 2, command
        message = capsys.readouterr().err.splitlines()[-1]
        assert kept.name in message and "version 99" in message and "Upgrade Headway" in message, command
