"""A finished run: what it holds, and what may be done with it."""

import json
import shutil
import tomllib

import orbax.checkpoint as ocp
import pytest
import tomli_w

import headway
from headway import cli
from headway.config import load
from headway.plan import hardware
from headway.training import saving
from headway.training.job import plan_job
from tests import tiny
from tests.runs import Run, assert_same_bits, write_chats

pytestmark = pytest.mark.usefixtures("compiled_once")
SETTINGS = {"train__steps": 4, "checkpoint__every": 2, "data__eval": 0.25, "train__eval_every": 3}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("finished"), **SETTINGS)
    assert run.train() == 0
    return run


@pytest.fixture
def run(finished, tmp_path):
    """A copy of the run, whose model and data have moved with it."""
    shutil.copytree(finished.out.parent, tmp_path, dirs_exist_ok=True)
    return Run(tmp_path, **SETTINGS)


def test_each_step_has_its_metrics_and_events(finished):
    fields = {"step", "loss", "grad_norm", "learning_rate", "tokens", "target_tokens", "seconds", "mfu"}
    evaluated = fields | {"eval_loss"}
    assert [set(line) for line in finished.metrics()] == [fields, fields, evaluated, evaluated]
    assert all(0 < line["target_tokens"] < line["tokens"] <= 4 * 64 for line in finished.metrics())

    events = finished.events()
    ended = [
        (event["phase"], event["step"])
        for event in events
        if event["event"] == "phase_end" and "step" in event
    ]
    assert [step for phase, step in ended if phase == "step"] == [1, 2, 3, 4]
    # Step 3 was the best for a while.
    assert [step for phase, step in ended if phase == "checkpoint_save"] == [2, 3, 4]
    assert finished.saved_steps() == [2, 4]
    # Other threads write these, and may overtake the loop's by a moment.
    times = [event["timestamp"] for event in events if event["event"] not in ("heartbeat", "compiled")]
    assert times == sorted(times)
    assert (events[0]["event"], events[-1]["outcome"], events[0]["version"]) == ("job_start", "finished", 1)


def test_the_saved_settings_are_resolved_and_repeat_the_run(finished, tmp_path):
    saved = tomllib.loads((finished.out / "config.toml").read_text())
    assert (saved["train"]["remat"], saved["train"]["microbatches"]) == ("none", 1)
    assert saved["sharding"]["fsdp"] == 4
    again = Run(tmp_path)
    assert cli.run(["train", str(finished.out / "config.toml"), "--out", str(again.out)]) == 0
    assert_same_bits(again.weights(), finished.weights())


def test_with_no_room_for_a_copy_the_steps_wait_for_each_save(finished, tmp_path, monkeypatch, capsys):
    with_copy = plan_job(load(finished.out / "config.toml"), print).layout.memory
    monkeypatch.setattr(hardware, "device_memory", lambda processes: with_copy - 2)
    tight = Run(tmp_path, **SETTINGS)
    assert tight.train() == 0
    assert "no room for a copy of the state" in capsys.readouterr().err

    def chunks(run):
        folder = run.out / "checkpoints"
        files = (file for file in folder.glob("*/state/**/[0-9]*") if file.is_file())
        return {file.relative_to(folder): file.read_bytes() for file in files}

    assert chunks(tight) and chunks(tight) == chunks(finished)
    order = [(event["event"], event.get("phase"), event.get("step")) for event in tight.events()]
    assert order.index(("saved", None, 2)) < order.index(("phase_end", "checkpoint_save", 2))


def test_only_a_save_that_steps_go_on_beside_copies_the_state(tmp_path, monkeypatch):
    copies = {}

    class Watched(saving.Save):
        def start(self):
            copies[self.step] = {isinstance(file, bytes) for file in self._files.values()}
            super().start()

    monkeypatch.setattr(saving, "Save", Watched)
    assert Run(tmp_path, **SETTINGS).train() == 0
    assert copies == {2: {True}, 3: {True}, 4: {False}}  # Step 3 is saved as the best.


def test_a_finished_run_is_left_as_it_is(run, finished, capsys):
    assert run.train() == 0
    assert cli.run(["train", str(run.out / "config.toml")]) == 0
    assert capsys.readouterr().err.count("has finished, at step 4") == 2
    assert run.metrics() == finished.metrics()


def test_more_steps_extend_a_finished_run_and_say_what_the_schedule_does(run, finished, capsys):
    assert run.train(train__steps=9) == 0
    # Halfway down a cosine from 0.01 to 0.001.
    assert "from 0.001 at step 4 to 0.0055 at step 5" in capsys.readouterr().err
    assert run.column("learning_rate")[3:5] == pytest.approx([0.001, 0.0055])
    assert (run.column("step"), run.saved_steps()) == (list(range(1, 10)), [8, 9])
    assert (run.weights()["model.norm.weight"] != finished.weights()["model.norm.weight"]).all()


def test_a_file_of_the_users_in_the_export_stops_an_extension_before_it_trains(run, capsys):
    (run.out / "model" / "README.md").write_text("A model card")
    assert run.train(train__steps=9) == 2
    assert "holds README.md, which an export would destroy" in capsys.readouterr().err
    assert run.column("step") == [1, 2, 3, 4]


def test_more_epochs_give_the_run_that_had_them_from_the_start(tmp_path, capsys):
    settings = {"train__steps": None, "optimizer__schedule": "constant"}
    extended, whole = Run(tmp_path, "extended", **settings), Run(tmp_path, "whole", **settings)
    assert (extended.train(), extended.train(train__epochs=3), whole.train(train__epochs=3)) == (0, 0, 0)
    assert "learns little in so few steps" in capsys.readouterr().err
    assert_same_bits(extended.weights(), whole.weights())
    tokens, per_epoch = whole.column("tokens"), len(whole.metrics()) // 3
    assert sum(tokens[:per_epoch]) == sum(tokens[per_epoch : 2 * per_epoch]) == sum(tokens) / 3


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("optimizer__learning_rate", 0.5, "optimizer.learning_rate was 0.01 and is now 0.5"),
        ("train__batch_size", 8, "train.batch_size was 4 and is now 8"),
        ("train__seed", 1, "train.seed was 0 and is now 1"),
        ("data__seq_len", 32, "data.seq_len was 64 and is now 32"),
        ("data__eval", 0.5, "data.eval was 0.25 and is now 0.5"),
        ("precision__compute", "bfloat16", 'precision.compute was "float32" and is now "bfloat16"'),
        ("train__steps", 3, "train.steps ends the run at step 3"),
    ],
)
def test_a_change_that_a_resume_cannot_accept_is_named(run, finished, capsys, key, value, message):
    assert run.train(**{"train__steps": 6, key: value}) == 2
    assert message in capsys.readouterr().err
    for name in ("config.toml", "run.json", "metrics.jsonl"):
        assert (run.out / name).read_bytes() == (finished.out / name).read_bytes()


def test_an_edit_of_the_saved_settings_is_checked_like_any_change(run, capsys):
    file = run.out / "config.toml"
    saved = tomllib.loads(file.read_text())
    saved["train"] |= {"steps": 6, "seed": 1}
    file.write_text(tomli_w.dumps(saved))
    assert cli.run(["train", str(file)]) == 2
    assert "train.seed was 0 and is now 1" in capsys.readouterr().err


def test_other_data_or_weights_under_the_same_name_are_refused(tmp_path, capsys):
    run = Run(tmp_path)
    assert run.train() == 0
    write_chats(run.data, seed=5)
    assert run.train(train__steps=3) == 2
    assert "data.train: what" in capsys.readouterr().err
    write_chats(run.data)
    tiny.write_llama(run.model, seed=1)
    assert run.train(train__steps=3) == 2
    assert "model.source: what" in capsys.readouterr().err


def test_any_kept_step_can_be_exported(finished, tmp_path, capsys):
    def export(name, *flags):
        return cli.run(["export", str(finished.out), "--to", str(tmp_path / name / "model"), *flags])

    assert (export("newest"), export("second", "--step=2")) == (0, 0)
    assert_same_bits(Run(tmp_path, "newest").weights(), finished.weights())
    held_out = write_chats(tmp_path / "held-out.jsonl", seed=3)
    before, second, newest = (
        headway.load(model).evaluate(str(held_out)).loss
        for model in (finished.model, tmp_path / "second" / "model", finished.out)
    )
    assert before > second > newest

    assert (export("third", "--step=3"), export("newest")) == (2, 2)
    printed = capsys.readouterr().err
    assert "has no checkpoint of step 3. It has 2, 4." in printed
    assert "already exists and is not an empty folder" in printed


def test_an_unfinished_run_replies_from_its_newest_checkpoint(run, finished, capsys):
    shutil.rmtree(run.out / "model")
    replies = [headway.load(folder).generate(["the"], max_tokens=5) for folder in (run.out, finished.out)]
    assert replies[0] == replies[1]
    assert "Using its checkpoint of step 4" in capsys.readouterr().err


def test_a_finished_model_is_preferred_to_an_older_checkpoint(run, capsys):
    shutil.rmtree(run.out / "checkpoints" / "4")
    headway.load(run.out)
    assert "has not finished" not in capsys.readouterr().err


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_resumes(run, finished, capsys):
    shutil.rmtree(run.out / "model")
    chunk = run.out / "checkpoints/4/state/trainable/model.norm.weight/0"
    chunk.write_bytes(chunk.read_bytes()[::-1])
    assert cli.run(["export", str(run.out), "--to", str(run.out.parent / "exported"), "--step", "4"]) == 1
    assert "checkpoints/4 is damaged: state/trainable/model.norm.weight/0 does" in capsys.readouterr().err
    assert run.train() == 0
    printed = capsys.readouterr().err
    assert "checkpoints/4 is damaged, and is passed over" in printed and "Resuming from step 2." in printed
    assert (run.out / "checkpoints" / "4.damaged").is_dir()
    assert_same_bits(run.weights(), finished.weights())


def test_a_checkpoint_holds_the_names_of_format_version_1(finished):
    stored = (
        ocp.PyTreeCheckpointer().metadata(finished.out / "checkpoints" / "4" / "state").item_metadata.tree
    )
    block = ["input_layernorm", "post_attention_layernorm"]
    block += [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    modules = ["embed_tokens", "norm", *(f"layers.0-1.{name}" for name in block)]
    parts = ("trainable", "optimizer/0/mu", "optimizer/0/nu")
    arrays = {f"{part}/model.{module}.weight" for part in parts for module in modules}
    assert set(stored) == arrays | {"step", "optimizer/0/count"}


def test_a_run_from_a_later_release_is_refused(run, capsys):
    record = json.loads((run.out / "run.json").read_text())
    (run.out / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    assert run.train() == 2
    assert "format version 99" in capsys.readouterr().err


def test_random_weights_learn_a_text_and_continue_it(tmp_path):
    model, text = tiny.write_llama(tmp_path / "llama", weights=False), tmp_path / "alphabet.txt"
    text.write_text("abcdefghij" * 100)
    # As in the Hub's cache.
    (model / "config.json").rename(tmp_path / "blob")
    (model / "config.json").symlink_to(tmp_path / "blob")
    outcome = headway.train(
        {
            "model": {"source": model / "config.json", "tokenizer": model, "init": "random"},
            "data": {"train": text, "seq_len": 32},
            "train": {"out": tmp_path / "run", "steps": 60, "batch_size": 4},
            "optimizer": {"learning_rate": 1e-2},
        }
    )
    assert (outcome.step, outcome.model) == (60, tmp_path / "run" / "model")
    (reply,) = headway.load(tmp_path / "run", tmp_path / "run" / "config.toml").generate(
        ["abc"], max_tokens=9
    )
    assert (reply.text, reply.finished) == ("defghijab", False)
