import re
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

from headway import models, ops, params
from headway.layers import Layer, Linear
from headway.ops.backend import loops_are_slow, runs_natively
from tests import tiny

TOKENS = np.random.default_rng(0).integers(5, tiny.VOCAB_SIZE, 24, dtype=np.int32)


def row(*lengths, size=24):
    """The tokens, positions and segments of examples cut from `TOKENS`, packed and padded."""
    positions = np.concatenate([np.arange(length) for length in lengths])
    segments = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    arrays = (TOKENS[: sum(lengths)], positions, segments)
    return [np.pad(array, (0, size - len(array))).astype(np.int32)[None] for array in arrays]


def logits_of(model, dtype="float32"):
    def compute(weights, *rows):
        return models.logits(model, weights, models.forward(model, weights, *rows, dtype=dtype)[0])[0]

    return jax.jit(compute)


def assert_close(ours, expected, tolerance=1e-5):
    np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


def llama_in_numpy(config, tensors, tokens):
    def norm(x, name):
        return (
            x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]
        )

    def rotated(x):
        x = x.reshape(len(x), -1, 2, 4)
        angles = np.arange(len(x))[:, None, None] * config["rope_theta"] ** (-np.arange(4) / 4)
        turned = (x[:, :, 0] + 1j * x[:, :, 1]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = tensors["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}"
        q, k, v, o = (tensors[f"{block}.self_attn.{name}_proj.weight"].T for name in "qkvo")
        h = norm(x, f"{block}.input_layernorm")
        scores = np.einsum("qhd,khd->hqk", rotated(h @ q), rotated(h @ k).repeat(2, 1)) / np.sqrt(8)
        shares = np.tril(np.exp(scores))
        values = (h @ v).reshape(len(x), -1, 8).repeat(2, 1)
        x = x + np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values).reshape(-1, 32) @ o
        gate, up, down = (tensors[f"{block}.mlp.{name}_proj.weight"].T for name in ("gate", "up", "down"))
        h = norm(x, f"{block}.post_attention_layernorm")
        x = x + (h @ gate / (1 + np.exp(-h @ gate)) * (h @ up)) @ down
    return norm(x, "model.norm") @ tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).T


@pytest.mark.parametrize(("tied", "dtype", "tolerance"), [(False, "float32", 1e-5), (True, "bfloat16", 0.04)])
def test_a_loaded_llama_gives_the_logits_of_its_definition(tmp_path, tied, dtype, tolerance):
    config = tiny.llama_config(tie_word_embeddings=tied)
    tensors = tiny.llama_tensors(config)
    _, model, weights = tiny.load(tiny.write_model(tmp_path, config, tensors))
    assert_close(
        logits_of(model, dtype)(weights, *row(24)), llama_in_numpy(config, tensors, TOKENS), tolerance
    )


@pytest.mark.parametrize(
    "config",
    [
        tiny.LONG_ROPE_PHI3,
        tiny.llama_config(max_position_embeddings=8, rope_scaling={"rope_type": "dynamic", "factor": 4}),
        tiny.GPT2,
    ],
    ids=["longrope", "dynamic", "learned"],
)
def test_packing_changes_nothing_even_where_positions_depend_on_the_length(config):
    model, weights = tiny.random_model(config)
    compute = logits_of(model)
    packed = compute(weights, *row(14, 6))
    tokens, positions, segments = row(6)
    tokens[0, :6] = TOKENS[14:20]
    assert_close(packed[:14], compute(weights, *row(14))[:14])
    assert_close(packed[14:20], compute(weights, tokens, positions, segments)[:6])
    if model.ropes:
        assert np.abs(packed[:6] - compute(weights, *row(6))[:6]).max() > 1e-2, "the length must matter"


def test_remat_recomputes_and_changes_no_gradient():
    model, weights = tiny.random_model(tiny.llama_config())

    def gradient(remat):
        def loss(weights):
            hidden, _ = models.forward(model, weights, *row(14, 6), dtype="float32", remat=remat)
            return (hidden[:, :20] ** 3).sum()

        traced = jax.jit(jax.grad(loss)).trace(weights)
        assert ("remat" in str(traced.jaxpr) or "checkpoint" in str(traced.jaxpr)) == (remat != "none")
        return traced.lower().compile()(weights)

    expected = gradient("none")
    for remat in ("selective", "full"):
        jax.tree.map(assert_close, gradient(remat), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("remat", "unrolled"), [("none", True), ("full", False)])
def test_layers_are_unrolled_where_loops_are_slow_but_never_under_remat(remat, unrolled, dtype):
    model, weights = tiny.random_model(tiny.llama_config())
    traced = jax.make_jaxpr(lambda: models.forward(model, weights, *row(24), dtype=dtype, remat=remat))()
    (scan,) = (equation for equation in traced.eqns if equation.primitive.name == "scan")
    assert (scan.params["unroll"] != 1) == (unrolled and loops_are_slow(dtype))


@dataclass(frozen=True)
class Meddling(Layer):
    """Uses one matrix plainly, doubled, under a remat of its own, and without its layer."""

    linear: Linear

    def __call__(self, weights, x, scope):
        (weight,) = (each.astype(x.dtype) for each in weights.values())
        x = self.linear(weights, x) + self.linear({**weights, "mix.weight": 2 * weight}, x)
        return jax.checkpoint(self.linear)(weights, x) + x @ weight.T


@pytest.mark.parametrize("remat", ["none", "full"])
def test_a_users_layer_finds_only_arrays_and_they_get_their_gradients_whatever_it_does(remat):
    llama = models.describe(tiny.llama_config(), "tiny")
    model = replace(llama, blocks=(Meddling(Linear("mix", 32, 32)),) * 3)
    weights = params.initialize(model.params, jax.random.key(0))

    def ours(weights):
        return models.forward(model, weights, *row(24), dtype="float32", remat=remat)[0]

    def by_hand(weights):
        x = weights["model.embed_tokens.weight"][TOKENS[None]]
        for weight in weights["model.layers.0-2.mix.weight"]:
            x = 6 * x @ weight.T @ weight.T
        return x / ((x**2).mean(-1, keepdims=True) + 1e-5) ** 0.5 * weights["model.norm.weight"]

    found, expected = (jax.jit(jax.grad(lambda it, f=f: (f(it) ** 3).sum())) for f in (ours, by_hand))
    jax.tree.map(assert_close, found(weights), expected(weights))


@pytest.mark.skipif(not runs_natively("linear"), reason="needs the CPU's kernel of linear")
@pytest.mark.parametrize("remat", ["none", pytest.param("full", marks=pytest.mark.slow)])
def test_matrices_and_experts_are_read_in_their_stacks(remat):
    config = tiny.llama_config(model_type="mixtral", num_hidden_layers=3, num_local_experts=5)
    model, weights = tiny.random_model(config | {"num_experts_per_tok": 2})
    gradient = jax.jit(
        jax.grad(lambda it: (models.forward(model, it, *row(24), dtype="float32", remat=remat)[0] ** 3).sum())
    )
    with ops.reference_only():
        expected = gradient(weights)
    jax.tree.map(assert_close, gradient(weights), expected)
    program = gradient.lower(weights).as_text()
    for matrices in (3, 15):
        assert re.search(rf"@headway_linear\(.*tensor<{matrices}x\d+x32xf32>", program)


def test_a_capped_head_of_an_odd_vocabulary_gives_the_loss_of_its_own_logits():
    config = tiny.llama_config(model_type="gemma2", head_dim=8, vocab_size=321, final_logit_softcapping=2.0)
    model, weights = tiny.random_model(config)
    hidden = np.random.default_rng(0).normal(size=(1, 24, 32)).astype(np.float32)
    head = models.head(model, weights)
    loss = ops.head_loss(
        hidden, head.weight, TOKENS[None], np.ones((1, 24)), scale=head.scale, soft_cap=head.soft_cap
    )
    logits = 2 * np.tanh(np.float64(hidden[0]) @ weights["model.embed_tokens.weight"].T / 2)
    assert_close(loss, (np.log(np.exp(logits).sum(-1)) - logits[np.arange(24), TOKENS]).sum())


def test_a_trace_names_each_layer_as_transformers_does_in_running_order():
    model, weights = tiny.random_model(tiny.llama_config())
    outputs = jax.eval_shape(lambda: models.trace(model, weights, *row(24), dtype="float32"))
    inner = [".input_layernorm", ".self_attn", ".post_attention_layernorm", ".mlp", ""]
    blocks = [f"model.layers.{layer}{name}" for layer in range(2) for name in inner]
    assert list(outputs) == ["model.embed_tokens", *blocks, "model.norm"]


@pytest.mark.parametrize(
    ("kinds", "stacks"),
    [
        ("ffff", ["0-3"]),
        ("sfsfsf", ["0-4by2", "1-5by2"]),
        ("ffsss", ["0-1", "2-4"]),
        ("ssfssfss", ["0-1", "2-5by3", "3-6by3", "4-7by3"]),
    ],
)
def test_stacks_keep_the_names_that_checkpoints_know_them_by(kinds, stacks):
    types = [{"s": "sliding_attention", "f": "full_attention"}[kind] for kind in kinds]
    config = tiny.llama_config(model_type="mistral", num_hidden_layers=len(kinds), layer_types=types)
    names = [name for name in models.describe(config, "test").params if "q_proj" in name]
    assert names == [f"model.layers.{stack}.self_attn.q_proj.weight" for stack in stacks]


def test_flops_count_real_tokens_visible_pairs_and_the_head_on_targets_only():
    model = models.describe(tiny.llama_config(), "test")
    matrices = 2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32
    layer = 2 * matrices * (3 + 2) + 4 * 32 * (6 + 3)
    assert models.training_flops(model, np.array([3, 2]), 4) == 3 * (2 * layer + 2 * 4 * 320 * 32)


def test_more_remat_is_estimated_to_keep_less():
    model = models.describe(tiny.llama_config(num_hidden_layers=12), "test")
    sizes = [models.activation_bytes(model, 100, "bfloat16", it) for it in ("none", "selective", "full")]
    assert sizes[0] > sizes[1] > sizes[2] > 100 * 12 * 32 * 2
