"""What the families with experts need beyond agreeing with transformers, which tests/bringup checks."""

import json
import re
from contextlib import nullcontext
from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from headway import cli, hf, hub, models, ops, sharding
from headway.layers import Experts, GatedDelta, LatentAttention, Precision, Rope, Router, Scope
from headway.layers.linear import PRODUCT
from headway.step.state import split_weights
from headway.step.update import differentiate
from tests import tiny
from tests.layers.float64 import assert_close, random_weights

SIZES = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "eos_token_id": tiny.END,
}
HYBRID = SIZES | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "num_experts": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 20,
    "router_aux_loss_coef": 0.05,
    # A random memory reads near zero at some tokens, where a norm with less would magnify rounding.
    "rms_norm_eps": 0.01,
}
DEEPSEEK = SIZES | {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 0,
    "q_lora_rank": 12,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 16,
}
MIXTRAL = SIZES | {"model_type": "mixtral", "num_local_experts": 4}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "head_dim": 8}
GEMMA = {key: value for key, value in SIZES.items() if key != "num_experts_per_tok"} | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 4,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
MODEL = models.describe(HYBRID, "hybrid")
WEIGHTS = random_weights(MODEL.params)
EXAMPLES = [np.random.default_rng(length).integers(5, 300, length + 1) for length in (30, 2, 45, 70)]


def batch_of(rows, length=80):
    batch = {
        name: np.zeros((len(rows), length), np.int32)
        for name in ("tokens", "targets", "positions", "segments")
    }
    for row, examples in enumerate(rows):
        start = 0
        for number, example in enumerate(examples, 1):
            span = row, slice(start, start := start + len(example) - 1)
            batch["tokens"][span], batch["targets"][span] = example[:-1], example[1:]
            batch["positions"][span], batch["segments"][span] = np.arange(len(example) - 1), number
    return batch | {"weights": (batch["segments"] != 0).astype(np.float32)}


APART = batch_of([[example] for example in EXAMPLES])
PACKED = batch_of([EXAMPLES[:3], [], EXAMPLES[3:], []])


@cache
def step(dtype="float32", remat="none", microbatches=1):
    return jax.jit(
        lambda weights, batch: differentiate(
            MODEL, weights, {}, {}, batch, Precision(dtype), remat, microbatches
        )[:2]
    )


def assert_same_as_apart(result):
    expected = step()(WEIGHTS, APART)
    assert set(result[0]) == {"loss", "balance_loss"}
    for found, wanted, tolerance in zip(result, expected, (1e-6, 1e-4), strict=True):
        for name in wanted:
            assert_close(found[name], wanted[name], tolerance, name)


def test_packed_examples_of_a_hybrid_model_train_as_they_do_apart():
    assert_same_as_apart(step()(WEIGHTS, PACKED))


def test_what_padding_holds_changes_no_loss_or_gradient():
    assert_same_as_apart(
        step()(WEIGHTS, APART | {"tokens": np.where(APART["segments"], APART["tokens"], 77)})
    )


def test_a_mesh_and_remat_change_nothing_and_no_device_gathers_tokens():
    mesh = sharding.make_mesh({"data": 2, "fsdp": 2})
    layout = {name: sharding.named(mesh, param.axes, param.shape) for name, param in MODEL.params.items()}
    weights = jax.device_put(WEIGHTS, layout)
    batch = jax.device_put(PACKED, sharding.named(mesh, ("batch", "length"), (4, 80)))
    with jax.set_mesh(mesh):
        compiled = step(remat="selective").lower(weights, batch).compile()
        result = compiled(weights, batch)
    program = compiled.as_text()
    # One row of 80 tokens, each with two experts.
    assert set(re.findall(r"\(s32\[(\d+)\].* sort\(", program)) == {"160"}
    assert not re.search(r"\[4,80\b.* all-gather\(.*while/body", program)
    assert not result[1]["model.layers.0-0by2.mlp.experts.up_proj.weight"].is_fully_replicated
    assert_same_as_apart(result)


def test_bfloat16_with_full_remat_and_microbatches_stays_near_float32():
    losses, gradients = step("bfloat16", "full", 2)(WEIGHTS, PACKED)
    expected_losses, expected = step()(WEIGHTS, APART)
    for name, loss in expected_losses.items():
        assert_close(losses[name], loss, 0.01, name)
    for name, gradient in gradients.items():
        assert gradient.dtype == np.float32
        # Rounding sends a few tokens to other experts.
        assert np.linalg.norm(gradient - expected[name]) < 0.3 * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize("config", [HYBRID, GEMMA], ids=["hybrid", "borrowed keys"])
def test_cached_decoding_gives_the_logits_of_a_whole_pass(config):
    model = models.describe(config, "config")
    weights, (long, short) = random_weights(model.params), (EXAMPLES[3], EXAMPLES[0])
    rows = [batch_of([[long], [short]])[name] for name in ("tokens", "positions", "segments")]
    whole = jax.jit(lambda it: models.logits(model, it, models.forward(model, it, *rows, dtype="float32")[0]))
    expected, decoder = np.asarray(whole(weights)), models.Decoder(model, weights, "float32")
    # The second prompt is shorter than the convolution.
    scores = decoder.start([long[:66].tolist(), short[:1].tolist()], 4)
    for done in range(4):
        assert_close(scores, expected[[0, 1], [65 + done, done]], 1e-4)
        scores = decoder.step([long[66 + done], short[1 + done]])


def exported(config, folder):
    """The tensors of a model that starts from its config alone, and its weights."""
    model, source = (
        models.describe(config, "config"),
        tiny.write_tokenizer(tiny.write_model(folder / "bare", config)),
    )
    weights = random_weights(model.params)
    hf.export(weights, model, hub.resolve(str(source)), folder / "new", pretrained=False)
    return load_file(folder / "new" / "model.safetensors"), weights


def assert_round_trip(config, tensors, weights, folder):
    model = models.describe(config, "config")
    source = hub.resolve(str(tiny.write_tokenizer(tiny.write_model(folder / "source", config, tensors))))
    loaded = hf.load_weights(source, model)
    np.testing.assert_equal(jax.device_get(loaded), weights)
    hf.export(loaded, model, source, folder / "again")
    np.testing.assert_equal(load_file(folder / "again" / "model.safetensors"), tensors)


def test_mixtral_is_written_as_published_and_read_stacked_too(tmp_path):
    tensors, weights = exported(MIXTRAL, tmp_path)
    old, new = "model.layers.0.block_sparse_moe", "model.layers.0.mlp"
    gate, up, down = (
        np.stack([tensors.pop(f"{old}.experts.{expert}.{name}.weight") for expert in range(4)])
        for name in ("w1", "w3", "w2")
    )
    tensors[f"{new}.gate.weight"] = tensors.pop(f"{old}.gate.weight")
    tensors[f"{new}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
    tensors[f"{new}.experts.down_proj"] = down
    assert_round_trip(MIXTRAL, tensors, weights, tmp_path)


@pytest.mark.parametrize(
    ("config", "carried"),
    [
        (DEEPSEEK, ["model.layers.1.eh_proj.weight", "model.layers.1.mlp.experts.0.up_proj.weight"]),
        (
            {"model_type": "qwen3_5_moe", "text_config": HYBRID, "vision_config": {"depth": 1}},
            ["model.visual.blocks.0.norm1.weight", "mtp.fc.weight", "mtp.layers.0.mlp.gate.weight"],
        ),
        (
            {"model_type": "gemma4", "text_config": GEMMA, "audio_config": {}},
            [
                "model.audio_tower.output_proj.weight",
                "model.embed_vision.embedding_projection.weight",
                "model.language_model.layers.3.self_attn.k_proj.weight",
            ],
        ),
    ],
    ids=["deepseek", "qwen", "gemma"],
)
def test_towers_and_multi_token_prediction_reach_the_export(config, carried, tmp_path):
    tensors, weights = exported(config, tmp_path)
    assert not set(carried) & set(tensors)
    tensors |= {name: np.full((2, 3), number, np.float32) for number, name in enumerate(carried)}
    assert_round_trip(config, tensors, weights, tmp_path)


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        (MIXTRAL, "router_jitter_noise", 0.1),
        (MIXTRAL, "num_experts_per_tok", 5),
        (MIXTRAL, "num_experts", 3),
        (HYBRID, "num_local_experts", 4),
        (HYBRID, "attn_output_gate", False),
        (HYBRID, "linear_num_key_heads", 3),
        (HYBRID, "mlp_only_layers", [0]),
        (HYBRID, "norm_topk_prob", False),
        (DEEPSEEK, "scoring_func", "softmax"),
        (DEEPSEEK, "topk_method", "greedy"),
        (DEEPSEEK, "n_group", 3),
        (DEEPSEEK, "topk_group", 3),
        (DEEPSEEK, "num_key_value_heads", 1),
        (DEEPSEEK, "seq_aux", False),
        (GPT_OSS, "hidden_act", "gelu"),
        (GEMMA, "use_bidirectional_attention", "all"),
        (GEMMA, "num_kv_shared_layers", 3),
        (GEMMA, "vocab_size_per_layer_input", 100),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(config, field, value):
    with pytest.raises(models.UnsupportedModel) as refusal:
        models.describe(config | {field: value}, "config")
    assert list(refusal.value.problems) == [field]


@pytest.mark.parametrize(
    ("config", "weight"),
    [
        (MIXTRAL | {"router_aux_loss_coef": 0.02, "output_router_logits": False}, 0.02),
        (MIXTRAL | {"router_aux_loss_coef": 0}, 0),
        (GPT_OSS | {"router_aux_loss_coef": 0.9}, 0),
        (GPT_OSS | {"router_aux_loss_coef": 0.9, "output_router_logits": True}, 0.9),
        (DEEPSEEK, 0),
        (DEEPSEEK | {"aux_loss_alpha": 0.01, "seq_aux": True}, 0.005),
    ],
)
def test_the_config_sets_the_weight_of_the_balance_loss(config, weight):
    notices = []
    layers = models.describe(config, "config", notices.append).blocks[0].walk()
    assert [layer.balance_weight for layer in layers if hasattr(layer, "balance_weight")] == [weight]
    (notice,) = notices
    assert f"balance loss is {'on' if weight else 'off'}" in notice
    assert re.search(r"(router_aux_loss_coef|aux_loss_alpha).*config\.json", notice)


def test_the_optimiser_is_not_given_the_routers_bias():
    model = models.describe(DEEPSEEK, "config")
    _, frozen = split_weights(model, random_weights(model.params))
    assert list(frozen) == ["model.layers.0-0.mlp.gate.e_score_correction_bias"]


def test_flops_count_the_active_experts_and_the_recurrence():
    mixture = 32 * 4 + 2 * 3 * 32 * 16 + 3 * 32 * 20 + 32
    delta = 32 * (40 + 24 + 2 + 2) + 40 * 4 + 24 * 32 + 3 * 2 * 8 * 12
    attention = 32 * 32 * 5
    products = 10 * (2 * mixture + delta + attention) + 55 * 2 * 2 * 16 + 7 * 32 * tiny.VOCAB_SIZE
    assert models.training_flops(MODEL, np.array([10]), 7) == 6 * products


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        GatedDelta("a", 2048, 32, 16, 128, 128, 4, 1e-6),
        LatentAttention("a", 7168, 128, Rope(64), 128, 128, 512, 1536, 0.1, 1e-6),
        Experts("a", Router("b", 2048, 128, 8, balance_weight=0.1), 768),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_kept_values_are_near_what_the_backward_pass_keeps(layer, selective):
    weights = {name: jax.ShapeDtypeStruct(param.shape, np.float32) for name, param in layer.params().items()}
    width = getattr(layer, "router", layer).width

    def kept_numbers(rows):
        def run(weights, x):
            return layer(weights, x, Scope(*np.ones((2, rows, 128), np.int32)))

        if selective:
            run = jax.checkpoint(run, policy=jax.checkpoint_policies.save_only_these_names(PRODUCT))
        x = jax.ShapeDtypeStruct((rows, 128, width), jax.numpy.bfloat16)
        kept = jax.eval_shape(lambda weights, x: jax.vjp(run, weights, x)[1], weights, x)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) / 2

    # The difference leaves out the weights.
    natively = (kept_numbers(2) - kept_numbers(1)) / 128
    with ops.reference_only() if isinstance(layer, GatedDelta) else nullcontext():
        kept = (kept_numbers(2) - kept_numbers(1)) / 128
    assert layer.kept_values(selective) == pytest.approx(kept, rel=0.2)
    assert natively <= 1.2 * layer.kept_values(selective)


def test_a_hybrid_model_learns_a_reply_and_gives_it_from_its_export(tmp_path, capsys):
    exported(HYBRID, tmp_path)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]
    data, run = tmp_path / "chats.jsonl", tmp_path / "run"
    data.write_text(f"{json.dumps({'messages': chat})}\n" * 8)
    settings = ["train.steps=40", "train.batch_size=4", "data.seq_len=48", "optimizer.learning_rate=0.01"]
    command = ["train", "--model", str(tmp_path / "new"), "--data", str(data), "--out", str(run)]
    assert cli.run([*command, *(part for setting in settings for part in ("--set", setting))]) == 0
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps[-1]["loss"] < 0.1 * steps[0]["loss"]
    # Two of four experts: from 2 at an even load, to 4.
    assert all(0.05 * 1.5 < step["balance_loss"] < 0.05 * 4 for step in steps)
    assert cli.run(["export", str(run), "--to", str(tmp_path / "export")]) == 0
    capsys.readouterr()
    assert cli.run(["generate", str(tmp_path / "export"), "--prompt", "Hi", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "Hello there"
