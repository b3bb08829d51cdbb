import io
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

import headway
from headway import cli, models
from headway.inference.replying import pieces_of_text
from tests import tiny
from tests.inference.conftest import SETS

SAMPLED = {"max_tokens": 12, "temperature": 0.9, "top_p": 0.95}
# A suite that runs in the background passes an ignored SIGINT on to its children.
IN_FOREGROUND = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    "from headway import cli; cli.main()"
)


@pytest.fixture
def prompts_read(monkeypatch, llama_folder):
    """The text of each prompt that the model is given."""
    texts, start = [], models.Decoder.start
    tokenizer = Tokenizer.from_file(str(llama_folder / "tokenizer.json"))

    def record(self, prompts, *arguments, **options):
        texts.extend(tokenizer.decode(prompt, skip_special_tokens=False) for prompt in prompts)
        return start(self, prompts, *arguments, **options)

    monkeypatch.setattr(models.Decoder, "start", record)
    return texts


def test_a_character_of_several_tokens_is_streamed_whole(llama_folder):
    tokenizer = Tokenizer.from_file(str(llama_folder / "tokenizer.json"))
    tokens = tokenizer.encode("é the 日😀").ids
    assert list(pieces_of_text(tokens, tokenizer.decode)) == ["é", " the", " ", "日", "😀"]
    assert "".join(pieces_of_text(tokens[:-1], tokenizer.decode)) == "é the 日\ufffd"


def test_streaming_keeps_the_spaces_and_the_bytes_of_a_sentencepiece_tokenizer():
    tokenizer = Tokenizer(BPE({"▁a": 0, "▁": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    pieces = list(pieces_of_text([0, 0, 1, 0, 2, 3, 2, 3, 0], tokenizer.decode))
    assert pieces == ["a", " a", " ", " a", "é", "é", " a"]


def test_a_stream_gives_its_first_text_before_the_rest_is_decoded(loaded, llama_folder, monkeypatch):
    (whole,) = loaded.generate(["the"], seed=1, **SAMPLED)
    steps, step = [], models.Decoder.step
    monkeypatch.setattr(models.Decoder, "step", lambda self, new: steps.append(new) or step(self, new))
    stream = loaded.stream("the", seed=1, **SAMPLED)
    first, steps_before = next(stream), len(steps)
    assert first + "".join(stream) == whole.text
    assert steps_before < len(steps) == 11 and stream.reply == whole
    assert whole.text == Tokenizer.from_file(str(llama_folder / "tokenizer.json")).decode(whole.tokens, False)


def test_two_open_streams_do_not_disturb_each_other(loaded):
    expected = [loaded.generate([prompt], seed=1, **SAMPLED)[0] for prompt in ("the", "of")]
    streams = [loaded.stream(prompt, seed=1, **SAMPLED) for prompt in ("the", "of")]
    list(zip(*streams, strict=False))
    assert [stream.reply for stream in streams] == expected


def test_a_seed_gives_the_same_reply_whatever_else_is_in_the_batch(loaded):
    (alone,) = loaded.generate(["the"], seed=1, **SAMPLED)
    assert loaded.generate(["a longer prompt", "the", "of"], seed=1, **SAMPLED)[1] == alone
    others = [loaded.generate(["the"], seed=2, **SAMPLED), loaded.generate(["the"], max_tokens=12)]
    others += [loaded.generate(["the"], **SAMPLED) for _ in range(2)]
    assert len({tuple(reply.tokens) for (reply,) in [[alone], *others]}) == 5


def test_a_repeated_prompt_gets_other_samples_and_the_seed_repeats_them_all(loaded):
    replies = loaded.generate(["the"] * 3, seed=1, **SAMPLED)
    assert len({tuple(reply.tokens) for reply in replies}) == 3
    assert loaded.generate(["the"] * 3, seed=1, **SAMPLED) == replies
    assert loaded.generate(["the"], seed=1, **SAMPLED) == replies[:1]


def test_the_command_prints_the_text_that_its_json_holds(loaded, llama_folder, capsys):
    (expected,) = loaded.generate(["the"], seed=3, **SAMPLED)
    command = ["generate", str(llama_folder), "--prompt=the", "--seed=3", *SETS]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in SAMPLED.items()]
    assert (cli.run(command), capsys.readouterr().out) == (0, expected.text + "\n")
    assert cli.run([*command, "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"text": expected.text, "tokens": expected.tokens, "finished": False}
    assert "cut at 12 tokens" in printed.err


def test_a_chat_puts_its_history_through_the_template(llama_folder, prompts_read, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\r\n\ntwo"))
    command = [
        "generate",
        str(llama_folder),
        "--max-tokens=3",
        "--json",
        "--set=data.system_prompt=Hi",
        *SETS,
    ]
    assert cli.run(command) == 0
    first, _ = map(json.loads, capsys.readouterr().out.splitlines())
    opening = "<|turn|>system\nHi<|end_turn|>\n<|turn|>user\none<|end_turn|>\n<|turn|>assistant\n"
    following = "<|end_turn|>\n<|turn|>user\ntwo<|end_turn|>\n<|turn|>assistant\n"
    assert prompts_read == [opening, opening + first["text"] + following]


def test_a_chat_goes_on_after_an_empty_reply(loaded, prompts_read):
    turns = [("user", "a"), ("assistant", ""), ("user", "b")]
    loaded.generate([[{"role": role, "content": text} for role, text in turns]], max_tokens=1)
    assert "assistant\n<|end_turn|>\n<|turn|>user\nb" in prompts_read[0]


@pytest.mark.parametrize(
    ("chat", "message"),
    [([], "nothing to reply to"), ([{"role": "bot", "content": "a"}], 'in message 1, the role "bot"')],
)
def test_a_chat_that_cannot_be_answered_is_refused(loaded, chat, message):
    with pytest.raises(headway.InputError, match=message):
        loaded.stream(chat)


def test_a_model_without_a_template_cannot_chat(tmp_path):
    with pytest.raises(headway.InputError, match="no place for a chat"):
        headway.load(tiny.write_llama(tmp_path, chat_template=None)).stream(
            [{"role": "user", "content": "a"}]
        )


@pytest.mark.parametrize("status", [130, pytest.param(0, marks=pytest.mark.slow)], ids=["ctrl-c", "ctrl-d"])
def test_a_chat_at_a_terminal_ends_cleanly(llama_folder, status):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-c", IN_FOREGROUND, "generate", str(llama_folder), "--max-tokens=2", "--json"]
    with subprocess.Popen(
        command,
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
    ) as process:
        try:
            os.write(keyboard, b"the\n")
            assert len(json.loads(process.stdout.readline())["tokens"]) == 2
            process.send_signal(signal.SIGINT) if status else os.write(keyboard, b"\x04")
            out, errors = process.communicate(timeout=120)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (process.returncode, out, "Traceback" in errors) == (status, "", False)
