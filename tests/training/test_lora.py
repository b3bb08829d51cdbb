"""LoRA and frozen weights, from the command to the export."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import headway
from headway import cli
from tests import tiny
from tests.runs import Run, assert_close, assert_same_bits, read_chats
from tests.training.test_killed import kill

pytestmark = pytest.mark.usefixtures("compiled_once")
SETTINGS = {
    "lora__rank": 4,
    "train__steps": 6,
    "checkpoint__every": 2,
    "checkpoint__keep": 3,
    "data__pack": False,
    "data__shuffle": False,
    "optimizer__schedule": "constant",
    "sharding__data": 4,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("lora"), **SETTINGS)
    assert run.train() == 0
    return run


def export(run, to, *options):
    assert cli.run(["export", str(run.out), "--to", str(to), *options]) == 0
    return to


def test_a_split_run_follows_peft_on_one_device(run, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    from tests.training.test_against_pytorch import load, mean_loss

    # AdamW's moments start at zero with the run, so PEFT must start from the same draw.
    start = Run(tmp_path, **SETTINGS | {"optimizer__learning_rate": 0})
    assert start.train(train__steps=1) == 0
    model, tokenizer = load(run.model)
    model = peft.PeftModel.from_pretrained(
        model, export(start, tmp_path / "start", "--adapter"), is_trainable=True
    )
    trained = [it for it in model.parameters() if it.requires_grad]
    optimizer, chats, losses = torch.optim.AdamW(trained, 1e-2, weight_decay=0), read_chats(run.data), []
    for step in range(6):
        loss = mean_loss(model, tokenizer, chats[4 * step : 4 * step + 4])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append(loss.item())
    split = Run(
        tmp_path, "split", **SETTINGS | {"sharding__data": 1, "sharding__fsdp": 2, "sharding__tensor": 2}
    )
    assert split.train() == 0
    for each in (run, split):
        assert each.column("loss") == pytest.approx(losses, rel=1e-5)
    merged = {name: it.detach().numpy() for name, it in model.merge_and_unload().named_parameters()}
    assert_close(split.weights(), merged, 1e-4)


def test_a_checkpoint_holds_the_adapter_alone_and_exports_the_merged_model(run, tmp_path):
    state = run.out / "checkpoints" / "6" / "state"
    arrays = {path.name for path in state.rglob("model.*") if path.is_dir()}
    assert len(arrays) == 14 and all(name.endswith((".lora_A", ".lora_B")) for name in arrays)
    assert_same_bits(load_file(export(run, tmp_path / "merged") / "model.safetensors"), run.weights())


def in_float32(model, settings=None):
    """In bfloat16, which some processors default to, a merged weight rounds otherwise than its two parts."""
    return headway.load(model, {"precision.compute": "float32"} | (settings or {}))


def test_a_killed_run_is_usable_and_resumes_bit_for_bit(run, tmp_path, capsys):
    killed = Run(tmp_path, **SETTINGS)
    kill(killed, "write", 6, "trainable/model.layers.0-1.mlp.up_proj.lora_B/0.0.0")
    unfinished, exported = in_float32(killed.out), in_float32(export(run, tmp_path / "4", "--step", "4"))
    imported = in_float32(
        run.model, {"lora.adapter": export(run, tmp_path / "adapter", "--step", "4", "--adapter")}
    )
    expected = exported.evaluate(str(run.data)).loss
    assert unfinished.evaluate(str(run.data)).loss == pytest.approx(expected, rel=1e-5)
    assert imported.evaluate(str(run.data)).loss == pytest.approx(expected, rel=1e-5)
    assert unfinished.generate(["sing"], max_tokens=5) == exported.generate(["sing"], max_tokens=5)

    assert killed.train(lora__alpha=3) == 2
    assert "lora.alpha was 8.0 and is now 3.0" in capsys.readouterr().err
    assert killed.train() == 0
    assert "Resuming from step 4." in capsys.readouterr().err
    assert killed.column("loss") == run.column("loss")
    assert_same_bits(killed.weights(), run.weights())


def test_an_adapter_applies_to_its_base_and_never_twice_to_its_run(run, tmp_path, monkeypatch):
    adapter, data = export(run, tmp_path / "adapter", "--adapter"), str(run.data)
    monkeypatch.setenv("HOME", str(tmp_path))
    found = in_float32(run.model, {"lora.adapter": "~/adapter"}).evaluate(data).loss
    assert found == pytest.approx(in_float32(run.out).evaluate(data).loss, rel=1e-5)
    with pytest.raises(headway.InputError, match=r"takes no other lora\.adapter"):
        headway.load(run.out, {"lora.adapter": adapter})


def test_a_checkpoint_is_refused_once_its_source_or_its_first_adapter_has_changed(run, tmp_path, capsys):
    adapter = export(run, tmp_path / "adapter", "--adapter")
    later = Run(tmp_path, lora__adapter=adapter, train__steps=1)
    later.model = shutil.copytree(run.out, tmp_path / "base")
    assert later.train() == 0
    named = json.loads((export(later, tmp_path / "again", "--adapter") / "adapter_config.json").read_text())
    assert named["base_model_name_or_path"] == str(later.model / "model")
    shutil.rmtree(later.out / "model")

    def assert_refused(key):
        assert cli.run(["export", str(later.out), "--to", str(tmp_path / "merged")]) == 2
        assert "has changed since" in capsys.readouterr().err
        assert later.train(train__steps=2) == 2
        assert f"{key}: what" in capsys.readouterr().err
        assert cli.run(["train", "--from", str(later.out), "--out", str(tmp_path / "branch")]) == 2
        assert "no longer holds" in capsys.readouterr().err
        with pytest.raises(headway.InputError, match=f"{key}: .* has changed since"):
            headway.load(later.out).evaluate(str(later.data))

    settings = adapter / "adapter_config.json"
    before = settings.read_text()
    settings.write_text(json.dumps(json.loads(before) | {"lora_alpha": 1}))
    assert_refused("lora.adapter")
    settings.write_text(before)
    tiny.write_llama(later.model / "model", seed=1)
    assert_refused("model.source")


@pytest.mark.parametrize("compute", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
def test_weights_frozen_in_eight_bits_train_nearly_alike(run, compute, tmp_path, capsys):
    packed = Run(tmp_path, **SETTINGS | {"precision__frozen": "int8", "precision__compute": compute})
    assert packed.train() == 0
    assert "Frozen matrices are held in int8." in capsys.readouterr().err
    assert packed.column("loss") != run.column("loss")
    assert packed.column("loss") == pytest.approx(run.column("loss"), rel=0.01)


def test_what_is_frozen_by_name_leaves_as_it_came(tmp_path):
    run = Run(tmp_path, train__freeze="embed_tokens,layers.0,v_proj", optimizer__weight_decay=0.5)
    assert run.train() == 0
    before = load_file(run.model / "model.safetensors")
    same = {name for name, it in run.weights().items() if np.array_equal(it, before[name])}
    assert same == {name for name in before if any(part in name for part in ("embed", "layers.0.", "v_proj"))}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora__targets": "q_proj,w_proj"}, "lora.targets: 'w_proj' matches no weight. Did you mean"),
        ({"lora__targets": "proj"}, "'proj' matches no weight"),
        ({"lora__targets": "lm_head"}, "which cannot have it"),
        ({"lora__targets": "input_layernorm"}, "which cannot have it"),
        ({"train__freeze": "layers.7"}, "train.freeze: 'layers.7' matches no weight"),
        ({"train__freeze": "layers"}, "leaves nothing to train"),
        ({"lora__rank": None, "lora__alpha": 8}, "alpha needs lora.rank"),
        ({"lora__adapter": "somewhere"}, "lora.adapter brings its own rank"),
        ({"lora__rank": None, "lora__adapter": "nowhere"}, "there is no nowhere/adapter_config.json"),
        ({"lora__rank": None, "lora__adapter": "~nobody-here/it"}, "the home of no known user"),
        ({"lora__rank": None, "precision__frozen": "int8"}, "nothing is frozen"),
        ({"model__init": "random"}, "nothing worth freezing"),
        ({"data__initialize_chat_tokens": True}, "which this run freezes"),
        ({"precision__compute": "fp8", "precision__frozen": "int8"}, "FP8 products cannot take"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_is_read(settings, message, tmp_path, capsys):
    tiny.write_llama(tmp_path / "llama", weights=False)
    assert Run(tmp_path, lora__rank=2).train(**settings) == 2
    assert message in capsys.readouterr().err


def test_a_full_fine_tune_of_llama_8b_does_not_fit_one_gpu_and_the_example_does(capsys):
    def plan(*arguments):
        cli.run(["plan", *arguments, "--hardware=h100", "--devices=1", "--json"])
        return json.loads(capsys.readouterr().out)

    full = plan("--model=examples/recipes/models/llama-3.1-8b.json", "--set=data.seq_len=4096")
    assert "LoRA, with lora.rank = 16" in full["would_fit"]
    found = plan("examples/tuning/lora-llama-3.1-8b.toml")
    best, adapters = found["layouts"][0], 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432)
    assert best["fits"] and (found["seq_len"], found["trained_parameter_count"]) == (4096, adapters)
    parts = {name: size * 2**30 for name, size in best["memory_parts_gib"].items()}
    assert parts["weights"] == pytest.approx(2 * 8_030_261_248 + 4 * adapters, rel=1e-4)
    assert parts["optimizer"] == 8 * adapters
