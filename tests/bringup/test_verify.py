"""What `model verify` is run on, and how a config is shrunk."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from headway import bringup, hub, models
from headway.bringup import sequence, shrinking
from headway.errors import InputError
from tests import tiny
from tests.bringup.configs import CONFIGS, config


def test_help_answers_without_jax():
    code = "import sys; from headway.cli import run; run(['model', 'verify', '--help']); sys.exit('jax' in sys.modules)"
    assert (
        "--save-golden"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_a_folder_is_checked_with_its_own_weights_on_a_sequence_that_passes_its_window(tmp_path):
    pytest.importorskip("torch")
    verdict = bringup.verify(
        tiny.write_llama(
            tmp_path, model_type="mistral", num_hidden_layers=1, sliding_window=300, torch_dtype="bfloat16"
        )
    )
    assert (verdict.passed, verdict.shrunk, verdict.tokens, verdict.notes) == (True, False, 332, ())


def test_a_window_that_is_not_reached_is_said_to_be_unchecked():
    model = models.describe(config("mistral", sliding_window=4096, max_position_embeddings=8192), "config")
    (note,) = sequence.unreached(model, sequence.default_length(model, shrunk=False))
    assert "4,096 tokens was not reached" in note


def test_trained_weights_get_prose_that_depends_on_the_seed(tmp_path):
    source, model = hub.resolve(tiny.write_llama(tmp_path)), models.describe(tiny.llama_config(), "tiny")
    texts = [hub.load_tokenizer(source).decode(sequence.choose(source, model, 200, seed)) for seed in (0, 1)]
    assert texts[0] != texts[1] and all(text.startswith(sequence.SENTENCES) for text in texts)


def test_pickled_weights_are_refused_not_replaced_by_random_ones(tmp_path, command):
    (tiny.write_llama(tmp_path, weights=False) / "pytorch_model.bin").touch()
    status, _, errors = command("verify", tmp_path)
    assert status == 2 and "pickled" in errors


def test_weights_that_cannot_fit_in_memory_are_refused_before_they_are_read(tmp_path, command):
    (
        tiny.write_llama(tmp_path, weights=False, vocab_size=10**9, hidden_size=2**16) / "model.safetensors"
    ).touch()
    status, _, errors = command("verify", tmp_path)
    assert status == 2 and "--shrink" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no model is named"),
        (["m", "--length", "1"], "--length"),
        (["m", "--golden", "g", "--length", "9"], "Drop"),
    ],
)
def test_bad_options_are_refused(arguments, message, command):
    status, _, errors = command("verify", *arguments)
    assert status == 2 and message in errors


def test_shrinking_keeps_the_heads_sizes_and_the_rope_and_leaves_its_input_alone():
    full = CONFIGS["llama"] | {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    small = models.describe(shrinking.shrink(full, "config"), "small")
    attention = small.blocks[0].layers[0].body
    assert (len(small.blocks), attention.heads, attention.kv_heads, attention.head_size) == (2, 4, 2, 128)
    assert small.ropes == models.describe(full, "full").ropes


def test_shrinking_cuts_what_a_config_says_of_single_layers():
    own = {f"{layer:02}": {"head_dim": 32, "num_key_value_heads": 2} for layer in range(1, 30, 2)}
    kinds = ["sliding_attention", "full_attention"] * 15
    full = CONFIGS["gemma4"] | {"num_hidden_layers": 30, "layer_types": kinds, "per_layer_config": own}
    small = shrinking.shrink(full, "config")
    assert small["layer_types"] == kinds[:4]
    assert small["per_layer_config"] == {
        it: {"head_dim": 32, "num_key_value_heads": 1} for it in ("01", "03")
    }
    assert len(own) == 15


def test_a_family_shrinks_sizes_with_unusual_names_itself(tmp_path):
    family = """
from headway.models import standard
MODEL_TYPES = ["odd"]
def describe(config):
    mlp = standard.gated_mlp(config, hidden=config.size("girth"))
    return standard.decoder(config, standard.pre_norm_block(config, standard.attention(config), mlp))
"""
    fields = config("odd", girth=10**7, intermediate_size=None)
    for name, text in {"plain.py": family, "told.py": f'{family}SHRUNK = {{"girth": 56}}'}.items():
        (tmp_path / name).write_text(text)
    models.register(tmp_path / "plain.py")
    with pytest.raises(InputError, match="SHRUNK"):
        shrinking.shrink(fields, "config")
    models.register(tmp_path / "told.py")
    assert shrinking.shrink(fields, "config")["girth"] == 56


def test_quantised_weights_are_compared_once_widened_and_the_report_says_so(tmp_path):
    pytest.importorskip("torch")
    fields = tiny.llama_config(quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    tensors, random = tiny.llama_tensors(fields), np.random.default_rng(0)
    for name in [name for name in tensors if "proj" in name]:
        tensors[name] = (16 * tensors[name]).astype(ml_dtypes.float8_e4m3fn)
        blocks = np.array(tensors[name].shape) // 16
        tensors[f"{name}_scale_inv"] = random.uniform(0.04, 0.08, blocks).astype(np.float32)
    verdict = bringup.verify(tiny.write_model(tmp_path, fields, tensors))
    assert verdict.passed, (verdict.checks, verdict.notes)
    assert "as Headway widens them" in verdict.notes[0]
