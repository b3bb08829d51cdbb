"""A field of a config is honoured or refused, never ignored."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headway import models, params
from headway.models import UnsupportedModel
from tests import tiny

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128}


def describe(tell=None, **changes):
    return models.describe(tiny.llama_config(**changes), "my/model", tell)


def refusal(**changes):
    with pytest.raises(UnsupportedModel) as caught:
        describe(**changes)
    assert str(caught.value).startswith("my/model: ")
    assert all(name in str(caught.value) for name in caught.value.problems if name != "model_type")
    return caught.value


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"logit_multiplier": 2}, "logit_multiplier"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "qwen3_moe", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"is_causal": False}, "is_causal"),
        ({"head_dim": 7}, "head_dim"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "rope_scaling.rope_type"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 2}}, "rope_scaling.extrapolation_factor"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_type": "default"}}, "rope_scaling"),
        ({"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e4}}, "rope_theta"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config.quant_method"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "olmo3"}, "rope_theta"),
        ({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.type"),
        ({"model_type": "gemma3_text", "rope_scaling": YARN | {"truncate": False}}, "rope_scaling.truncate"),
        ({"model_type": "gemma3_text", "rope_scaling": YARN, ORIGINAL: 64}, ORIGINAL),
        (
            {"model_type": "gemma3_text", "rope_parameters": {"full_attention": {"rope_theta": 7}}},
            "rope_theta",
        ),
        ({"model_type": "qwen3_moe", "use_qk_norm": False}, "use_qk_norm"),
        ({"model_type": "phi3", "lm_head_bias": True}, "lm_head_bias"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, field):
    assert list(refusal(**changes).problems) == [field]


def test_all_unknown_fields_are_named_at_once():
    assert list(refusal(first=1, second=[2], unset=None).problems) == ["first", "second"]


def test_an_unsupported_model_is_told_what_there_is():
    message = str(refusal(model_type="mamba"))
    assert "'mamba' is not supported" in message
    assert "llama" in message
    assert "headway model inspect my/model" in message


def test_bookkeeping_changes_nothing():
    marks = {"_name_or_path": "x", "use_cache": False, "pad_token_id": 0, "top_k": 50, "pretraining_tp": 2}
    assert describe(**marks, hidden_size=32.0) == describe()


@pytest.mark.parametrize(
    ("kind", "marks"),
    [
        ("llama", {"max_sequence_length": 2048, "_flash_attn_2_enabled": True}),
        ("mixtral", {"attention_bias": False, "mlp_bias": False}),
        ("qwen3_moe", {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}),
    ],
)
def test_fields_that_other_tools_leave_change_nothing(kind, marks):
    assert describe(model_type=kind, **marks) == describe(model_type=kind)


def test_a_null_base_is_the_familys_own():
    assert describe(model_type="mixtral", rope_theta=None).ropes[0].base == 1e6


def test_dropout_is_off_with_a_notice():
    notices = []
    assert describe(notices.append, attention_dropout=0.0) == describe(notices.append, attention_dropout=0.1)
    assert notices == ["Dropout is off, though the config of my/model has attention_dropout = 0.1."]


def test_both_spellings_of_rope_give_one_model():
    older = describe(rope_theta=5e5, rope_scaling=YARN)
    assert older == describe(rope_theta=None, rope_parameters=YARN | {"rope_theta": 5e5})
    assert older == describe(rope_theta=5e5, rope_scaling=YARN, rope_parameters=YARN | {"rope_theta": 5e5})
    assert (older.ropes[0].base, older.ropes[0].scaling.factor) == (5e5, 4)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral"}, [4096] * 4),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 4),
        ({"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1}, [None] * 4),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 3}, [None] * 3 + [4096]),
        ({"model_type": "gemma2", "sliding_window": 5}, [5, None, 5, None]),
        ({"model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 3}, [5, 5, None, 5]),
        ({"model_type": "olmo3", "sliding_window": 5, "rope_theta": 500_000}, [5, 5, 5, None]),
    ],
)
def test_each_family_puts_its_windows_in_its_own_layers(changes, windows):
    blocks = describe(num_hidden_layers=4, **changes).blocks
    assert [layer.window for block in blocks for layer in block.walk() if hasattr(layer, "window")] == windows


def test_gpt2_has_the_parameters_that_it_is_known_for():
    assert params.count(models.describe({"model_type": "gpt2"}, "gpt2").params) == 124_439_808


def test_every_sample_config_is_read_whole(shared_data):
    paths = sorted((shared_data / "configs").glob("*.json"))
    assert paths
    for path in paths:
        assert params.count(models.describe(json.loads(path.read_text()), path.name).params) > 4e8


CONFIGS = [
    tiny.llama_config(rope_scaling=YARN),
    tiny.llama_config(model_type="qwen3", head_dim=8, layer_types=["full_attention"] * 2),
    tiny.LONG_ROPE_PHI3,
    tiny.MULTIMODAL_GEMMA3,
    tiny.GPT2,
]
ODD_VALUES = [None, True, 0, 1, -1, 3, 0.5, 1e30, 10**400, float("inf"), "", "7", [], [[1]], {}, {"a": {}}]


@settings(max_examples=400)
@given(st.data())
def test_any_value_in_any_field_gives_a_model_or_a_message(data):
    config = json.loads(json.dumps(data.draw(st.sampled_from(CONFIGS))))
    holder = data.draw(st.sampled_from([config, *(it for it in config.values() if isinstance(it, dict))]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(st.sampled_from(ODD_VALUES))
    try:
        model = models.describe(config, "my/model")
    except UnsupportedModel as error:
        assert error.problems
    else:
        assert all(size > 0 for param in model.params.values() for size in param.shape)
