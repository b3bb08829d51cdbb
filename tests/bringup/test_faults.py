"""Faults planted in a family, in a checkpoint or in a layer must fail `model verify`, and at the right place."""

import importlib
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from headway import bringup, hf
from headway.bringup import golden as golden_file
from headway.layers import Block, Layer, RMSNorm
from headway.models import Decoder
from headway.models.families import gemma2, llama, mistral
from tests import tiny
from tests.bringup.configs import CONFIGS, config

pytest.importorskip("torch")

WINDOWED = config("gemma2", head_dim=24, num_hidden_layers=4)


def plant(monkeypatch, family, change):
    """Make the built-in family describe a wrong model."""
    module = importlib.import_module(f"headway.models.families.{family}")
    right = module.describe
    monkeypatch.setattr(module, "describe", lambda fields: change(right(fields)))


def in_branch(layer, branch, change):
    """Change one residual branch (0 for attention, 1 for the MLP) of one block."""

    def changed(model):
        blocks, branches = list(model.blocks), list(model.blocks[layer].layers)
        branches[branch] = change(branches[branch])
        blocks[layer] = Block(*branches)
        return replace(model, blocks=tuple(blocks))

    return changed


def in_body(layer, branch, **changes):
    def change(residual):
        values = {key: new(getattr(residual.body, key)) for key, new in changes.items()}
        return replace(residual, body=replace(residual.body, **values))

    return in_branch(layer, branch, change)


def failed(verdict):
    assert not verdict.passed
    return [check.name for check in verdict.checks if check.passed is False]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """The config, and golden outputs so that transformers runs once. Without gradients they compile less."""
    folder = tiny.write_model(tmp_path_factory.mktemp("windowed"), WINDOWED)
    assert bringup.verify(folder, save_golden=folder / "golden").passed
    outputs = golden_file.read(folder / "golden")
    golden_file.write(replace(outputs, gradients={}), folder / "golden")
    return folder


FAULTS = {
    "RoPE base": (in_body(3, 0, rope=lambda rope: replace(rope, base=10_100)), "model.layers.3.self_attn"),
    "window": (in_body(2, 0, window=lambda window: window + 1), "model.layers.2.self_attn"),
    "norm offset": (
        in_branch(1, 1, lambda it: replace(it, before=replace(it.before, zero_centered=False))),
        "model.layers.1.pre_feedforward_layernorm",
    ),
    "soft cap": (in_body(1, 0, soft_cap=lambda cap: None), "model.layers.1.self_attn"),
    "exact GELU": (in_body(2, 1, activation=lambda name: "gelu"), "model.layers.2.mlp"),
    "embedding scale": (lambda it: replace(it, embedding=replace(it.embedding, scale=1)), "embeddings"),
    "final cap": (lambda model: replace(model, logit_soft_cap=None), "lm_head"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_family_is_placed_where_it_starts(fault, windowed, monkeypatch):
    change, place = FAULTS[fault]
    plant(monkeypatch, "gemma2", change)
    verdict = bringup.verify(windowed, golden=windowed / "golden")
    assert set(failed(verdict)) <= {"layers", "logits"}
    assert verdict.first_difference == place
    assert verdict.first_block == (int(place.split(".")[2]) if "." in place else None)
    if fault == "window":
        assert "from position 40" in verdict.checks[0].detail


def test_swapped_projections_fail_the_command_at_their_block(tmp_path, command):
    folder, golden = tiny.write_llama(tmp_path / "model", num_hidden_layers=3), tmp_path / "golden"
    assert command("verify", folder, "--save-golden", golden)[0] == 0
    fields = tiny.llama_config(num_hidden_layers=3)
    tensors, gate, up = (
        tiny.llama_tensors(fields),
        *(f"model.layers.1.mlp.{it}_proj.weight" for it in ("gate", "up")),
    )
    tiny.write_model(folder, fields, tensors | {gate: tensors[up], up: tensors[gate]})

    status, output, _ = command("verify", folder, "--golden", golden)
    assert status == 1
    assert "The first difference is in block 1, at model.layers.1.mlp." in output


def test_a_pattern_of_layers_that_the_family_overlooks_is_kept_in_the_shrunk_model(saved, monkeypatch):
    plant(monkeypatch, "gemma3", lambda model: replace(model, blocks=model.blocks[:1] * len(model.blocks)))
    verdict = bringup.verify(
        saved(config("gemma3_text", head_dim=16, num_hidden_layers=26, sliding_window_pattern=3))
    )
    assert verdict.first_difference == "model.layers.2.self_attn"


def test_a_parameter_that_the_family_lacks_is_named(saved, monkeypatch, command):
    plant(monkeypatch, "llama", in_body(0, 1, bias=lambda bias: False))
    status, report, _ = command("verify", saved(CONFIGS["llama"]), "--json")
    assert (status, report["passed"], report["max_kl"]) == (1, False, None)
    assert "model.layers.0.mlp.up_proj.bias" in report["checks"]["tensors"]["detail"]
    assert not report["checks"]["sizes"]["passed"]


def test_a_wrong_default_is_found_though_shrinking_replaces_it(saved, monkeypatch):
    monkeypatch.setitem(gemma2.DEFAULTS, "sliding_window", 1024)
    verdict = bringup.verify(saved(CONFIGS["gemma2"] | {"num_hidden_layers": 1}))
    assert (failed(verdict), verdict.first_difference) == (["sizes"], "sliding_window")


@pytest.mark.parametrize("knows_the_field", [False, True])
def test_a_window_that_only_transformers_assumes_is_found(knows_the_field, saved, monkeypatch):
    right = mistral.describe

    def without_the_default(fields):
        return right(fields) if knows_the_field and "sliding_window" in fields else llama.describe(fields)

    monkeypatch.setattr(mistral, "describe", without_the_default)
    verdict = bringup.verify(saved(config("mistral", num_hidden_layers=1)))
    assert (failed(verdict), verdict.first_difference) == (["sizes"], "sliding_window")


def test_a_fault_in_the_rope_of_short_examples_is_found_on_a_long_sequence_too(saved, monkeypatch):
    def long_only(rope):
        return replace(rope, scaling=replace(rope.scaling, short=rope.scaling.long))

    plant(monkeypatch, "phi3", in_body(0, 0, rope=long_only))
    verdict = bringup.verify(saved(CONFIGS["phi3"] | {"num_hidden_layers": 1}))
    assert (failed(verdict), verdict.first_difference) == (["layers"], "model.layers.0.self_attn")
    assert verdict.checks[1].detail.startswith("in an example of 64 tokens")


def test_a_weight_that_would_not_train_fails_only_the_gradients(tmp_path, monkeypatch):
    right = RMSNorm.params

    def frozen(norm):
        own = right(norm)
        return {name: replace(it, trainable=norm.name != "input_layernorm") for name, it in own.items()}

    monkeypatch.setattr(RMSNorm, "params", frozen)
    verdict = bringup.verify(tiny.write_llama(tmp_path))
    assert (failed(verdict), verdict.first_difference) == (
        ["gradients"],
        "model.layers.1.input_layernorm.weight",
    )


def test_state_that_crosses_packed_examples_fails_only_the_packing(tmp_path, monkeypatch):
    class Leak(Layer):
        def __call__(self, weights, x, scope):
            return x + 0.01 * jnp.roll(x, 1, axis=1) * (scope.segments > 1)[..., None]

        __eq__, __hash__ = (lambda self, other: type(other) is Leak), (lambda self: 0)

    plant(monkeypatch, "llama", in_branch(1, 1, lambda residual: Block(residual, Leak())))
    verdict = bringup.verify(tiny.write_llama(tmp_path))
    assert (failed(verdict), verdict.first_difference) == (["packing"], "model.layers.1")


def test_a_cache_and_an_export_that_go_wrong_fail_only_their_own_checks(tmp_path, monkeypatch):
    start, export = Decoder.start, hf.export

    def forgetful(decoder, prompts, steps):
        return start(decoder, [prompt[1:] for prompt in prompts], steps)

    def lossy(weights, *rest):
        export({**weights, "model.norm.weight": np.nextafter(weights["model.norm.weight"], 9)}, *rest)

    monkeypatch.setattr(Decoder, "start", forgetful)
    monkeypatch.setattr(hf, "export", lossy)
    verdict = bringup.verify(tiny.write_llama(tmp_path))
    assert failed(verdict) == ["decoding", "export"]
    assert verdict.checks[-1].place == "model.norm.weight"


def test_weights_that_are_not_finite_do_not_pass(tmp_path, command):
    tensors = tiny.llama_tensors(tiny.llama_config())
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = np.nan
    status, report, _ = command("verify", tiny.write_model(tmp_path, tiny.llama_config(), tensors), "--json")
    assert (status, report["max_kl"], report["first_difference"]) == (1, None, "model.layers.1.mlp")
