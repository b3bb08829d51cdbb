"""Runs whose checkpoints lie outside their folders. Each ends with the bits of a run that kept them inside."""
# ruff: noqa: F811

import os
import shutil

import pytest

from headway import cli
from headway.training import saving
from tests.checkpoint.stores import google, mount, relay  # noqa: F401
from tests.runs import Run, assert_same_bits
from tests.servers import BUCKET, s3  # noqa: F401

pytestmark = pytest.mark.usefixtures("compiled_once")
SETTINGS = {"train__steps": 6, "checkpoint__every": 2, "optimizer__schedule": "constant"}
CHUNK = "state/trainable/model.norm.weight/0"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("undisturbed"), **SETTINGS, checkpoint__keep=3)
    assert run.train() == 0
    return run


def assert_exports(run, expected):
    assert cli.run(["export", str(run.out), "--to", str(run.out.parent / "again" / "model")]) == 0
    assert_same_bits(Run(run.out.parent, "again").weights(), expected)
    assert_same_bits(run.weights(), expected)


def test_a_run_moves_to_another_path_and_stays_there(undisturbed, tmp_path, capsys):
    shutil.copytree(undisturbed.out.parent, tmp_path, dirs_exist_ok=True)
    run, path = Run(tmp_path, **SETTINGS), tmp_path / "elsewhere"
    for late in ("model", "checkpoints/6"):
        shutil.rmtree(run.out / late)
    assert run.train(checkpoint__path=path) == 0
    assert sorted(file.name for file in path.iterdir()) == ["4", "6", "headway-run.json"]
    assert_exports(run, undisturbed.weights())

    assert Run(tmp_path, "another").train(checkpoint__path=path) == 2
    assert f"{path}/6 is not this run's" in capsys.readouterr().err
    shutil.rmtree(run.out / "model")
    path.rename(tmp_path / "unmounted")
    assert run.train() == 2
    assert f"{path} is empty or missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("ftp://host/run", "give a folder, s3://BUCKET/NAME or gs://BUCKET/NAME"),
        ("s3://bucket/run*", "gives * another meaning"),
        ("chats.jsonl/steps", "cannot be used: Not a directory"),
    ],
)
def test_a_path_that_cannot_hold_checkpoints_is_refused(tmp_path, capsys, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    assert Run(tmp_path).train(checkpoint__path=path) == 2
    assert message in capsys.readouterr().err


def test_on_s3_a_run_outlasts_an_outage_and_a_damaged_step(
    undisturbed, s3, relay, tmp_path, capsys, monkeypatch
):
    run, folder = Run(tmp_path, **SETTINGS, checkpoint__path=f"s3://{BUCKET}/outage"), f"{BUCKET}/outage"
    begin, reported = saving.Saving._begin, []

    def begin_in_an_outage(self, step, state, in_place):
        relay.is_away = step == 4
        begin(self, step, state, in_place)

    def tell(text):
        reported.append(text)
        relay.is_away = False

    assert run.train(train__steps=2) == 0
    with monkeypatch.context() as patch:
        patch.setattr(saving.Saving, "_begin", begin_in_an_outage)
        patch.setattr(saving, "tell", tell)
        assert run.train(train__steps=4) == 0
    assert f"s3://{folder}: step 4 could not be saved: " in reported[0]
    assert "can be written again" in reported[-1]
    assert not (run.out / "checkpoints").exists()

    s3.store.pipe(f"{folder}/4/{CHUNK}", bytes(len(s3.store.cat(f"{folder}/4/{CHUNK}"))))
    relay.is_away = True
    monkeypatch.setattr("headway.checkpoint.catalogue.tell", tell)
    assert run.train(checkpoint__path=None) == 0
    printed = capsys.readouterr().err
    assert any("does not answer" in text for text in reported)
    assert f"s3://{folder}/4 is damaged, and is passed over: {CHUNK} does not match" in printed
    assert "Resuming from step 2." in printed
    # The server may refuse a write of step 4 once, which the last step's save does not wait for.
    kept = {path.split("/")[2] for path in s3.store.find(folder)}
    assert kept in ({"2", "6", "headway-run.json"}, {"4", "6", "headway-run.json"})
    assert_exports(run, undisturbed.weights())


def test_a_bucket_that_cannot_be_written_is_refused_before_the_first_step(
    relay, tmp_path, capsys, monkeypatch
):
    assert Run(tmp_path).train(checkpoint__path="s3://a_b/run") == 2
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert Run(tmp_path).train(checkpoint__path=f"s3://{BUCKET}/mistyped") == 2
    printed = capsys.readouterr().err
    assert "s3://a_b/run cannot be used" in printed and f"s3://{BUCKET}/mistyped cannot be used" in printed
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_through_a_mount_steps_get_a_commit_file_and_can_then_be_read_from_s3(
    undisturbed, s3, relay, mount, tmp_path
):
    run = Run(tmp_path, **SETTINGS, checkpoint__path=mount / "mounted")
    assert run.train(train__steps=3) == 0
    (mount / "mounted" / "9" / "state").mkdir(parents=True)
    (mount / "mounted" / "9" / "state" / "half").write_text("of a step")
    assert run.train(train__steps=5) == 0
    assert sorted(file.name for file in (mount / "mounted").iterdir()) == ["4", "5", "headway-run.json"]
    assert s3.store.exists(f"{BUCKET}/mounted/5/commit_success.txt")
    assert run.train(checkpoint__path=f"s3://{BUCKET}/mounted") == 0
    assert_exports(run, undisturbed.weights())


@pytest.mark.slow
def test_a_run_resumes_from_google_cloud_storage(undisturbed, google, tmp_path):
    objects, variables = google
    run = Run(tmp_path, **SETTINGS, checkpoint__path=f"gs://{BUCKET}/run")
    for steps in (3, 6):
        with run.started(env=os.environ | variables, train__steps=steps) as process:
            printed = process.communicate()[1]
        assert process.returncode == 0, printed
    assert "Resuming from step 3." in printed
    assert {name.split("/")[1] for name in objects} == {"4", "6", "headway-run.json"}
    assert_same_bits(run.weights(), undisturbed.weights())
