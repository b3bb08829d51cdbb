"""Tokens are transformers', for documents of any length and from the saved tokenizer alike."""

import json
import random

import numpy as np
import pytest
from tokenizers import normalizers, processors
from transformers import AutoTokenizer

from headway import hub
from headway.config.formatting import FormattingSettings
from headway.data.conversation import Document
from headway.data.formatting import Formatter, fingerprint, tokenizer
from headway.errors import InputError
from tests import tiny
from tests.data.formatting.chats import chat, edited_tokenizer, reply, shown, user

DEFAULTS = FormattingSettings()


def add_start_token(backend):
    backend.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", tiny.START)]
    )


def prose(words):
    choices = ["the ", "and ", "is", "ing", " of", "\n", "\n\n", "  ", "é", "😀", "user", "1234", "<|turn|>"]
    return "".join(random.Random(0).choices(choices, k=words))


@pytest.mark.parametrize("text", ["Text", "Text<|end|>"])
def test_a_document_ends_with_one_end_token_which_is_trained(make, text):
    assert shown(make(), Document(text)) == "«Text<|end|>»"


@pytest.mark.parametrize("template", ["{{ bos_token }}" + tiny.CHAT_TEMPLATE, None], ids=["own", "default"])
def test_there_is_one_start_token_where_tokenizer_and_template_both_write_it(tmp_path, template):
    formatter = Formatter(edited_tokenizer(tmp_path, add_start_token, template), DEFAULTS)
    items = [chat(user("Q"), reply("A")), Document("Text"), Document("<|start|>Text")]
    found = [examples[0].tokens for examples in formatter.encode_batch(items)]
    for tokens in [*found, formatter.prompt([user("Q")]), formatter.text_prompt("Text")]:
        assert np.flatnonzero(np.equal(tokens, tiny.START)).tolist() == [0]


def test_a_text_to_continue_has_no_template_and_no_end(make):
    formatter = make()
    assert formatter.decode(formatter.text_prompt("Once upon")) == "Once upon"
    assert formatter.text_prompt("") == [tiny.END]


def test_limits_saved_in_a_tokenizer_cut_and_pad_nothing(tmp_path):
    source = edited_tokenizer(tmp_path, lambda t: (t.enable_truncation(4), t.enable_padding(length=32)))
    assert shown(Formatter(source, DEFAULTS), Document("0123456789")) == "«0123456789<|end|>»"


@pytest.mark.parametrize("parts", [["one\n", "the two\n", "three"], ["one", " the two", " and three"]])
def test_a_document_in_parts_gets_the_tokens_of_the_whole(tmp_path, parts):
    def like_sentencepiece(backend):
        add_start_token(backend)
        backend.normalizer = normalizers.Prepend(" ")

    formatter = Formatter(edited_tokenizer(tmp_path, like_sentencepiece), DEFAULTS)
    documents = [Document(text, first=n == 0, last=n == 2) for n, text in enumerate(parts)]
    tokens = np.concatenate([examples[0].tokens for examples in formatter.encode_batch(documents)])
    assert tokens.tolist() == [*AutoTokenizer.from_pretrained(tmp_path).encode("".join(parts)), tiny.END]


def test_a_long_document_is_tokenized_in_windows_with_the_same_result(make, source, monkeypatch):
    for name, value in {"LONG": 1000, "WINDOW": 500, "OVERLAP": 64}.items():
        monkeypatch.setattr(tokenizer, name, value)
    sizes, window = [], tokenizer.Tokenizer._window
    monkeypatch.setattr(tokenizer.Tokenizer, "_window", lambda *args: sizes.append(args[-1]) or window(*args))
    text = prose(5000)
    (example,) = make().encode(Document(text))
    assert example.tokens.tolist() == [*AutoTokenizer.from_pretrained(source.folder).encode(text), tiny.END]
    assert len(sizes) > 10
    assert max(sizes) < 2000


@pytest.mark.parametrize(
    "model", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)]
)
def test_a_second_run_has_transformers_tokens_without_transformers(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWAY_CACHE", str(tmp_path / "cache"))
    source = hub.resolve(model) if model else edited_tokenizer(tmp_path / "model", split_special_tokens=True)
    first = Formatter(source, DEFAULTS)
    monkeypatch.delattr(hub, "load_tokenizer")
    second = Formatter(source, DEFAULTS)
    # SmolLM2's tokenizer.json splits the spaces before a digit otherwise than transformers does.
    text = "x  1\n\n2 " + prose(200)
    expected = AutoTokenizer.from_pretrained(source.name).encode(text)
    assert first.text_prompt(text) == second.text_prompt(text) == expected
    assert first.chat_template == second.chat_template


@pytest.mark.parametrize("fault", ["unwritable", "damaged"])
def test_a_faulty_cache_changes_no_token(source, tmp_path, monkeypatch, fault):
    expected = Formatter(source, DEFAULTS).text_prompt("the end")
    monkeypatch.setenv("HEADWAY_CACHE", str(tmp_path / "cache"))
    if fault == "unwritable":
        (tmp_path / "cache").write_text("a file")
    else:
        Formatter(source, DEFAULTS)
        (saved,) = (tmp_path / "cache").rglob("tokenizer.json")
        saved.write_bytes(saved.read_bytes()[:100])
    assert Formatter(source, DEFAULTS).text_prompt("the end") == expected


@pytest.mark.parametrize("name", ["tokenizer.json", "conventions.json"])
def test_a_damaged_saved_tokenizer_is_built_again_only_once(source, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HEADWAY_CACHE", str(tmp_path))
    expected = Formatter(source, DEFAULTS).text_prompt("the end")
    (saved,) = tmp_path.rglob(name)
    saved.write_bytes(saved.read_bytes()[:100])
    Formatter(source, DEFAULTS)
    monkeypatch.delattr(hub, "load_tokenizer")
    assert Formatter(source, DEFAULTS).text_prompt("the end") == expected


def test_a_changed_tokenizer_is_not_read_from_the_cache(tmp_path):
    assert len(Formatter(edited_tokenizer(tmp_path), DEFAULTS).text_prompt("<new>")) == 5
    source = edited_tokenizer(tmp_path, lambda backend: backend.add_tokens(["<new>"]))
    assert len(Formatter(source, DEFAULTS).text_prompt("<new>")) == 1


def test_the_fingerprint_changes_with_whatever_changes_the_examples(tmp_path):
    source, template = edited_tokenizer(tmp_path / "model"), tmp_path / "template.jinja"
    changes = [{}, {"train_on": "last"}, {"template_args": {"a": 1}}, {"fold_system": True}]
    prints = [fingerprint(source, FormattingSettings(**change)) for change in changes]
    assert fingerprint(source, FormattingSettings(initialize_chat_tokens=True)) == prints[0]
    for text in ("one", "two"):
        template.write_text(text)
        prints.append(fingerprint(source, FormattingSettings(chat_template=str(template))))
    # transformers chooses the tokenizer's class by the kind of model.
    (source.folder / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    prints.append(fingerprint(source, DEFAULTS))
    prints.append(fingerprint(edited_tokenizer(source.folder, eos_token="<|pad|>"), DEFAULTS))
    assert len(set(prints)) == len(prints)


def test_a_tokenizer_without_an_end_token_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no end token"):
        Formatter(edited_tokenizer(tmp_path, eos_token=None), DEFAULTS)
