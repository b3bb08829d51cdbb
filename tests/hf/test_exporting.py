import errno
import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from headway import hf, hub, models
from headway.config.formatting import FormattingSettings
from headway.data import Formatter
from headway.data.conversation import Document
from headway.errors import HeadwayError, InputError
from headway.hf import exporting
from tests import tiny

EMBEDDING = "model.embed_tokens.weight"


def contents(folder):
    """Each tensor's type, shape and bytes, as the safetensors library reads them."""
    tensors = {name: it for path in folder.glob("*.safetensors") for name, it in load_file(path).items()}
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def settings(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def exported(folder, changes=None, **options):
    source, model, weights = tiny.load(folder)
    hf.export(weights | (changes or {}), model, source, folder.with_name("out"), **options)
    return folder.with_name("out")


@pytest.fixture
def llama(tmp_path):
    return tiny.write_llama(tmp_path / "source")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_round_trip_keeps_every_name_type_and_bit_and_the_tokenizer(tmp_path, dtype):
    source = tiny.write_llama(tmp_path / "source", torch_dtype=dtype, tie_word_embeddings=False)
    out = exported(source)
    assert contents(out) == contents(source)
    assert settings(out) == settings(source)
    assert settings(out, "generation_config.json") == {"bos_token_id": tiny.START, "eos_token_id": tiny.END}
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


def test_fused_projections_are_fused_again(tmp_path):
    tensors = tiny.llama_tensors(tiny.LONG_ROPE_PHI3)
    for block in ("model.layers.0", "model.layers.1"):
        for module, parts in {"self_attn.qkv": ["q", "k", "v"], "mlp.gate_up": ["gate", "up"]}.items():
            apart = [tensors.pop(f"{block}.{module.partition('.')[0]}.{it}_proj.weight") for it in parts]
            tensors[f"{block}.{module}_proj.weight"] = np.concatenate(apart)
    source = tiny.write_model(tmp_path / "source", tiny.LONG_ROPE_PHI3, tensors)
    assert contents(exported(source)) == contents(source)


@pytest.mark.parametrize("body", ["language_model.model.", "model.language_model."])
def test_a_multimodal_checkpoint_survives_whole(tmp_path, body):
    model, weights = tiny.random_model(tiny.MULTIMODAL_GEMMA3)
    tensors = {
        "vision_tower.vision_model.patch_embedding.weight": np.arange(24, dtype=np.float16).reshape(
            2, 3, 2, 2
        ),
        "vision_tower.vision_model.position_ids": np.arange(5),
        "vision_tower.vision_model.floor": np.array(-np.inf, np.float16),
        "multi_modal_projector.mm_input_projection_weight": np.full((8, 32), 1 / 3, np.float32),
    }
    tower = set(tensors)
    for name, weight in weights.items():
        name = name.replace("model.language_model.", body)
        tensors |= (
            {name.replace("0-1", str(it)): weight[it] for it in (0, 1)} if "0-1" in name else {name: weight}
        )
    source = tiny.write_model(tmp_path / "source", tiny.MULTIMODAL_GEMMA3, tensors)
    (source / "preprocessor_config.json").write_text('{"size": 8}')

    out = exported(source)
    assert contents(out) == contents(source)
    assert settings(out, "preprocessor_config.json") == {"size": 8}
    assert settings(out)["vision_config"] == tiny.MULTIMODAL_GEMMA3["vision_config"]
    assert models.describe(settings(out), "out") == model
    narrow = contents(exported(source, dtype="bfloat16"))
    assert {name for name, it in contents(source).items() if narrow[name] == it} == tower


def test_a_large_model_is_written_in_shards_with_an_index(llama, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 45_000)
    out = exported(llama)
    index = settings(out, "model.safetensors.index.json")
    files = sorted(path.name for path in out.glob("*.safetensors"))
    assert files == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert index["weight_map"] == {name: file for file in files for name in load_file(out / file)}
    assert index["metadata"]["total_size"] == sum(len(data) for *_, data in contents(llama).values())
    assert contents(out) == contents(llama)


def test_another_type_is_rounded_to_and_declared(llama):
    out = exported(llama, dtype="bfloat16")
    before, after = (load_file(it / "model.safetensors")[EMBEDDING] for it in (llama, out))
    assert after.tobytes() == before.astype("bfloat16").tobytes()
    assert settings(out)["torch_dtype"] == "bfloat16"


def test_values_beyond_float16_are_refused(llama):
    with pytest.raises(HeadwayError, match=r"model\.norm\.weight has values too large for float16"):
        exported(llama, {"model.norm.weight": jnp.full(32, 1e6)}, dtype="float16")


def test_a_tied_head_that_the_source_stores_too_follows_the_trained_embedding(tmp_path):
    tensors = tiny.llama_tensors(tiny.llama_config())
    tiny.write_model(
        tmp_path / "source", tiny.llama_config(), tensors | {"lm_head.weight": tensors[EMBEDDING]}
    )
    out = load_file(exported(tmp_path / "source", {EMBEDDING: tensors[EMBEDDING] + 1}) / "model.safetensors")
    for name in (EMBEDDING, "lm_head.weight"):
        np.testing.assert_array_equal(out[name], tensors[EMBEDDING] + 1)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}},
    ],
)
def test_an_export_spells_rope_as_its_source_does(tmp_path, rope):
    config = {key: value for key, value in tiny.llama_config().items() if key != "rope_theta"} | rope
    assert (
        settings(exported(tiny.write_model(tmp_path / "source", config, tiny.llama_tensors(config))))
        == config
    )


def test_the_trained_template_and_the_end_of_its_turn_replace_the_sources(llama):
    (llama / "chat_template.jinja").write_text("old")
    (llama / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.6}')
    out = exported(llama, chat_template="né {{ messages }}", stop_tokens=[tiny.END_TURN])
    assert (out / "chat_template.jinja").read_text("utf-8") == "né {{ messages }}"
    assert settings(out, "tokenizer_config.json")["chat_template"] == "né {{ messages }}"
    expected = {"eos_token_id": [tiny.END_TURN, tiny.END], "temperature": 0.6}
    assert settings(out, "generation_config.json") == expected


def test_a_new_end_of_turn_becomes_the_end_token_and_documents_still_end_as_they_did(llama):
    (llama / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|end|>"}}')
    out = hub.resolve(
        exported(llama, chat_template=tiny.CHAT_TEMPLATE, stop_tokens=[tiny.END_TURN, tiny.END])
    )
    assert hub.load_tokenizer(out).eos_token_id == tiny.END_TURN
    (document,) = Formatter(out, FormattingSettings()).encode(Document("the"))
    assert document.tokens[-1] == tiny.END


@pytest.mark.parametrize(
    ("template", "known"),
    [(tiny.CHAT_TEMPLATE, [tiny.END, tiny.END_TURN]), (tiny.CHAT_TEMPLATE + "{{ eos_token }}", tiny.END)],
    ids=["the source stops there already", "the template would change"],
)
def test_otherwise_the_end_token_stays(llama, template, known):
    (llama / "generation_config.json").write_text(json.dumps({"eos_token_id": known}))
    out = exported(llama, chat_template=template, stop_tokens=[tiny.END_TURN, tiny.END])
    assert settings(out, "tokenizer_config.json")["eos_token"] == "<|end|>"


def test_the_repositorys_code_is_neither_copied_nor_pointed_to(tmp_path):
    source = tiny.write_llama(tmp_path / "source", auto_map={"AutoModel": "modeling.Model"})
    (source / "modeling.py").write_text("raise SystemExit")
    out = exported(source)
    assert "auto_map" not in settings(out)
    assert not list(out.glob("*.py"))


def test_a_model_trained_from_a_bare_config_gets_the_usual_names(tmp_path):
    config = tiny.llama_config(torch_dtype="bfloat16")
    (tmp_path / "small.json").write_text(json.dumps(config))
    model, weights = tiny.random_model(config)
    tokenizer = hub.resolve(tiny.write_tokenizer(tmp_path / "tokenizer"))
    source = hub.resolve(tmp_path / "small.json")
    hf.export(weights, model, source, tmp_path / "out", tokenizer=tokenizer, pretrained=False)
    expected = {name: (tensor.dtype, tensor.shape) for name, tensor in tiny.llama_tensors(config).items()}
    assert {name: found[:2] for name, found in contents(tmp_path / "out").items()} == expected
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_a_source_that_lost_its_weights_is_not_exported_in_part(llama, tmp_path):
    source, model, weights = tiny.load(llama)
    (llama / "model.safetensors").unlink()
    with pytest.raises(InputError, match="has no weights"):
        hf.export(weights, model, source, tmp_path / "out")


def test_a_full_disk_leaves_the_earlier_export_whole(llama, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    out = exported(llama)
    monkeypatch.setattr(exporting.os, "fsync", full)
    with pytest.raises(HeadwayError, match=r"No space left on device.*make room"):
        exported(llama, dtype="bfloat16")
    assert contents(out) == contents(llama)
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "source"]


def test_an_export_destroys_neither_its_source_nor_other_files(llama, tmp_path):
    source, model, weights = tiny.load(llama)
    with pytest.raises(InputError, match="holds the model that training began from"):
        hf.export(weights, model, source, llama)
    (exported(llama) / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds notes\.txt, which an export would destroy"):
        exported(llama)


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_gives_our_logits_from_a_changed_embedding_and_stops_where_we_do(tmp_path, tied):
    torch = pytest.importorskip("torch")
    import transformers

    source, model, weights = tiny.load(tiny.write_llama(tmp_path / "source", tie_word_embeddings=tied))
    weights[EMBEDDING] = np.asarray(weights[EMBEDDING])[::-1] * 1.5
    prompt = [7, 8, 9]
    (reply,) = models.generate(model, weights, [prompt], max_tokens=6, stop_tokens=(), dtype="float32")
    hf.export(weights, model, source, tmp_path / "out", stop_tokens=[reply[2]])

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = theirs(torch.tensor([prompt])).logits[:, -1].detach().numpy()
    ours = models.Decoder(model, weights, "float32").start([prompt], 6)
    np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)
    generated = theirs.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, 3:].tolist()
    assert generated == reply[: reply.index(reply[2]) + 1]
