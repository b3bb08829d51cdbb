import copy
import inspect
import io
import json
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import transformers  # noqa: E402

import headway.torch as ht  # noqa: E402
from headway import InputError, native  # noqa: E402
from headway.torch import patching  # noqa: E402

VOCAB, LAYERS, LENGTH = 67, 2, 21
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 10, "hidden_act": "gelu_pytorch_tanh"},
}
TOKENS = torch.randint(VOCAB, (3, LENGTH), generator=torch.Generator().manual_seed(0))
PLACES = torch.arange(LENGTH)
# Padded on the right, on the left, and in the middle.
MASK = torch.stack([PLACES < 15, PLACES >= 6, (PLACES < 5) | (PLACES > 8)]).long()
PACKED = torch.stack([PLACES % 8, PLACES, torch.where(PLACES < 1, 0, PLACES - 1)])


def build(family="llama", attn_implementation="sdpa", **changes):
    """A model in training mode, and a patched copy."""
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    fields = sizes | FAMILIES[family] | changes
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCAB, num_hidden_layers=LAYERS, **fields)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return model.train(), ht.patch(copy.deepcopy(model))


def step(model, **arguments):
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(**{"input_ids": TOKENS, "labels": TOKENS} | arguments).loss
    (3 * loss).backward()
    return {"loss": loss} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_close(found, expected, tolerance=2e-5):
    for name, value in expected.items():
        bound = tolerance * value.abs().nan_to_num().max().item()
        torch.testing.assert_close(found[name], value, rtol=0, atol=bound, equal_nan=True, msg=name)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({}, id="plain"),
        pytest.param({"attention_mask": MASK, "labels": TOKENS.where(MASK == 1, -100)}, id="padded"),
        pytest.param({"attention_mask": MASK}, id="labels-on-padding"),
        pytest.param({"position_ids": PACKED, "use_cache": False}, id="packed"),
        pytest.param({"position_ids": PACKED[:1], "use_cache": False}, id="packed-alike"),
        pytest.param({"position_ids": PACKED, "attention_mask": MASK, "use_cache": False}, id="mask-wins"),
        pytest.param({"num_items_in_batch": 100}, id="count"),
        pytest.param(
            {"num_items_in_batch": torch.tensor(9), "shift_labels": TOKENS % 5, "ignore_index": 0},
            id="shifted",
        ),
        pytest.param({"labels": torch.full_like(TOKENS, -100)}, id="no-target"),
        pytest.param(
            {"input_ids": None, "inputs_embeds": torch.sin(TOKENS[..., None] * torch.arange(32.0))},
            id="embeds",
        ),
    ],
)
def test_a_patched_model_has_the_same_loss_and_gradients(family, arguments, kernels):
    model, patched = build(family)
    if "inputs_embeds" in arguments:
        for each in (model, patched):
            each.model.embed_tokens.requires_grad_(False)
    assert_close(step(patched, **arguments), step(model, **arguments))
    assert [kernels[name] for name in ("attention", "gated", "head_loss")] == [LAYERS, LAYERS, 1]
    assert (kernels["rope"], kernels["norm"]) == (
        4 * LAYERS,
        1 + LAYERS * (4 if family == "qwen3" else 2),
    )
    assert kernels["linear"] == 7 * LAYERS * patching._multiplies_faster()


def test_packed_examples_that_a_cache_lets_mix_get_a_warning():
    model, patched = build()
    with pytest.warns(UserWarning, match="use_cache=False"):
        assert_close(step(patched, position_ids=PACKED), step(model, position_ids=PACKED))


@pytest.mark.parametrize("family", ["llama", "qwen3", pytest.param("qwen2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=["autocast", "bfloat16-weights"])
def test_bfloat16_is_about_as_close_to_float64_as_the_original(family, stored, kernels):
    model, patched = (each.to(stored) for each in build(family))
    wide = copy.deepcopy(model).double()
    # One batch is a single sample of rounding noise, so the errors of many are added.
    batches = torch.randint(VOCAB, (16, *TOKENS.shape), generator=torch.Generator().manual_seed(0))
    expected = [step(wide, input_ids=tokens, labels=tokens, attention_mask=MASK) for tokens in batches]

    def error(model, tokens, exact):
        model.zero_grad()
        with torch.autocast("cpu", enabled=stored == torch.float32):
            loss = model(tokens, MASK, labels=tokens).loss
        (3 * loss).backward()
        assert abs(loss - exact["loss"]) < 2**-8 * exact["loss"]
        return sum(
            (each.grad - exact[name]).norm() / exact[name].norm() for name, each in model.named_parameters()
        )

    ours, theirs = (sum(map(partial(error, each), batches, expected)) for each in (patched, model))
    assert ours < 1.1 * theirs
    assert kernels["attention_gradient"] == LAYERS * len(batches)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_on_the_kernels(reentrant, kernels):
    model, patched = build("qwen3")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(patched, position_ids=PACKED), step(model, position_ids=PACKED, use_cache=False))
    assert kernels["attention"] == 2 * LAYERS


@pytest.mark.parametrize(
    ("changes", "arguments", "left"),
    [
        ({"attention_dropout": 0.3}, {}, "attention"),
        ({"attn_implementation": "eager"}, {"attention_mask": MASK}, "attention"),
        ({"is_causal": False}, {}, "attention"),
        ({}, {"is_causal": False}, "attention"),
        ({}, {"attention_mask": (PLACES[:, None] % 2 == PLACES % 2).expand(3, 1, -1, -1)}, "attention"),
        ({"hidden_act": "relu"}, {}, "gated"),
        ({}, {"logits_to_keep": 5, "labels": TOKENS[:, -5:]}, "head_loss"),
    ],
)
def test_what_a_kernel_cannot_do_is_left_to_the_original(changes, arguments, left, kernels):
    model, patched = build(**changes)
    assert_close(step(patched, **arguments), step(model, **arguments))
    assert kernels["norm"] and not kernels[left]


def test_other_types_are_left_to_the_original(kernels):
    model, patched = build()
    with torch.autocast("cpu", torch.float16):
        assert patched(TOKENS, labels=TOKENS).loss == model(TOKENS, labels=TOKENS).loss
    assert_close(step(patched.double()), step(model.double()), 0)
    assert not kernels


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda model: model.model.layers[0].mlp.act_fn.register_forward_hook(
            lambda module, inputs, output: -output
        ),
        lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()),
        lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.arange(VOCAB) / VOCAB)),
        lambda model: setattr(
            each := model.model.layers[1].self_attn, "forward", partial(type(each).forward, each)
        ),
        lambda model: setattr(
            each := model.model.layers[0].self_attn,
            "q_proj",
            torch.nn.Sequential(each.q_proj, torch.nn.Tanh()),
        ),
        lambda model: model.requires_grad_(False).model.layers[1].requires_grad_(True),
    ],
    ids=["head-hook", "activation-hook", "own-loss", "head-bias", "own-attention", "adapter", "frozen"],
)
def test_later_changes_to_the_model_count(change):
    model, patched = build()
    change(model), change(patched)
    assert_close(step(patched, attention_mask=MASK), step(model, attention_mask=MASK))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda model: setattr(model.config, "sliding_window", 9), id="window"),
        pytest.param(lambda model: setattr(model.model.layers[0].self_attn, "is_causal", False), id="causal"),
    ],
)
def test_attention_that_was_changed_after_loading_is_left_to_the_original(change):
    model, patched = build("qwen2")
    before = step(model)["loss"]
    change(model)
    change(patched)
    expected = step(model)
    assert abs(expected["loss"] - before) > 1e-3
    assert_close(step(patched), expected)


def test_logits_are_absent_only_from_a_fused_training_call():
    model, patched = build()
    expected = model(TOKENS, labels=TOKENS, output_hidden_states=True)
    fused = patched(TOKENS, labels=TOKENS, output_hidden_states=True)
    assert [*fused] == [name for name in expected if name != "logits"]
    assert_close(fused.hidden_states, dict(enumerate(expected.hidden_states)))
    found = [
        patched(TOKENS).logits,
        patched(TOKENS, labels=TOKENS, return_dict=False)[1],
        patched.eval()(TOKENS, labels=TOKENS).logits,
        ht.patch(patched.train(), fused_loss=False)(TOKENS, labels=TOKENS).logits,
    ]
    assert_close(found, dict.fromkeys(range(len(found)), expected.logits))


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_same_tokens(family, kernels):
    model, patched = (each.eval() for each in build(family))
    options = {"attention_mask": MASK[1:], "max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    for extra in ({}, {"use_cache": False}, {"cache_implementation": "static"}):
        expected = model.generate(TOKENS[1:], **options, **extra)
        assert torch.equal(patched.generate(TOKENS[1:], **options, **extra), expected)
    assert kernels["attention"] and kernels["gated"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_that_the_kernels_filled_can_be_continued(family):
    model, patched = build(family)
    cache = patched(TOKENS[:, :-2]).past_key_values
    assert_close([patched(TOKENS[:, -2:], past_key_values=cache).logits], {0: model(TOKENS).logits[:, -2:]})


def test_a_patched_model_saves_and_copies_like_the_original(tmp_path, kernels):
    model, patched = build()
    assert inspect.signature(patched.forward) == inspect.signature(model.forward)
    for name, each in (("original", model), ("patched", patched)):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "original").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()
    assert json.loads((tmp_path / "patched/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]

    torch.save(patched, pickled := io.BytesIO())
    assert_close(step(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)), step(model), 0)
    assert not kernels
    twin = copy.deepcopy(patched)
    patched.lm_head.weight.data.zero_()
    assert_close(step(twin), step(model))
    assert kernels["attention"] == LAYERS


def test_a_patched_model_compiles_into_one_graph(kernels):
    model, patched = build(num_key_value_heads=1)
    patched.compile(backend="aot_eager", fullgraph=True)
    arguments = {"position_ids": PACKED, "use_cache": False}
    assert_close(step(patched, **arguments), step(model, **arguments))
    assert (kernels["attention_gradient"], kernels["head_loss"]) == (LAYERS, 1)


def test_another_family_is_refused():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    with pytest.raises(InputError, match=r"GPT2LMHeadModel cannot be patched.*Llama, Qwen2, Qwen3"):
        ht.patch(transformers.GPT2LMHeadModel(config))


def test_with_no_kernels_the_model_stays_as_it_is(monkeypatch):
    model, _ = build()
    monkeypatch.setattr(native, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="stays unpatched"):
        assert ht.patch(model)(TOKENS, labels=TOKENS).logits is not None
