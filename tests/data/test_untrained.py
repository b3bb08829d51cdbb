import json

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open

from headway import data, hub
from headway.config.data import DataSettings
from headway.data.formatting import vocabulary
from headway.data.untrained import check_chat_tokens
from tests import tiny

CHAT = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}
# The padding token stands in the template, but this data never brings it out.
TEMPLATE = tiny.CHAT_TEMPLATE + "{% if tools %}<|pad|>{% endif %}"


@pytest.fixture
def check(tmp_path):
    def check(tables, row=CHAT, source=None, **settings):
        source = source or hub.resolve(tiny.write_tokenizer(tmp_path / "model", TEMPLATE))
        (tmp_path / "data.jsonl").write_text(json.dumps(row))
        settings, told = DataSettings(train=str(tmp_path / "data.jsonl"), seq_len=64, **settings), []
        training = data.open_training(settings, source, batch_size=2, seed=0, tell=lambda _: None)
        mesh = Mesh(np.array(jax.devices()).reshape(2, -1), ("tensor", "fsdp"))
        tables = jax.device_put(tables, NamedSharding(mesh, PartitionSpec("tensor", "fsdp")))
        new = check_chat_tokens(tables, source, settings, training, told.append)
        assert all(new[name].sharding == tables[name].sharding for name in new)
        return {name: np.asarray(table) for name, table in new.items()}, told

    return check


def table(untrained=(), like="each other"):
    random = np.random.default_rng(0)
    rows = random.normal(0.5, 1, (tiny.VOCAB_SIZE, 32)).astype(np.float32)
    shared = {"each other": rows[-1], "zero": 0, "the mean": rows.mean(axis=0)}[like]
    rows[list(untrained)] = shared + random.normal(0, 0.01, (len(untrained), 32))
    return rows


@pytest.mark.parametrize("like", ["each other", "zero", "the mean"])
def test_an_untrained_end_of_turn_brings_a_warning_that_names_the_setting(check, like):
    new, (warning,) = check({"embedding": table(), "head": table([tiny.END_TURN], like)})
    assert new == {}
    assert "never to have been trained on <|end_turn|>, so" in warning
    assert "data.initialize_chat_tokens = true" in warning


def test_tokens_that_are_trained_or_unused_bring_no_warning(check):
    assert check({"embedding": table()}) == ({}, [])
    assert check({"embedding": table([tiny.PAD, tiny.START])}) == ({}, [])
    assert check({"embedding": table([tiny.END_TURN])}, {"text": "No chat."}) == ({}, [])


def test_a_warm_start_with_trained_tokens_parses_no_vocabulary(check, monkeypatch):
    check({"embedding": table()})
    monkeypatch.delattr(vocabulary, "load")
    assert check({"embedding": table()}) == ({}, [])


def test_the_setting_gives_untrained_tokens_rows_of_their_own_and_changes_no_other(check, tmp_path):
    untrained = [tiny.TURN, tiny.END_TURN]
    tables = {"embedding": table(untrained, "zero"), "head": table(untrained)}
    new, (told,) = check(tables, initialize_chat_tokens=True)
    assert told.endswith("never trained on: <|turn|>, <|end_turn|>.")
    vocabulary = json.loads((tmp_path / "model" / "tokenizer.json").read_text())["model"]["vocab"]
    for name, old in tables.items():
        assert np.flatnonzero((new[name] != old).any(axis=1)).tolist() == untrained
        spelled = old[[vocabulary[character] for character in "<|turn|>"]].mean(axis=0)
        assert 0.1 < np.std(new[name][tiny.TURN] - spelled) < 0.3
    assert check(new) == ({}, [])


def test_the_setting_says_when_it_has_nothing_to_do(check):
    new, (told,) = check({"embedding": table()}, initialize_chat_tokens=True)
    assert new == {}
    assert "changes nothing" in told


@pytest.mark.hub
def test_an_instruction_tuned_model_brings_no_warning(check):
    source = hub.resolve("HuggingFaceTB/SmolLM2-135M-Instruct")
    with safe_open(hub.fetch_weights(source)[0], "np") as file:
        embedding = file.get_tensor("model.embed_tokens.weight").astype(np.float32)
    assert check({"embedding": embedding}, source=source) == ({}, [])
