"""`headway data show` and `check`, and the bad input that the three commands refuse."""

import json
import os
import subprocess
import sys

import pytest

from headway import cli
from headway.data import showing
from tests.data.corpus import chat, chats, epoch, examples, expected, training, write


@pytest.fixture
def run(tiny_source, capsys):
    def run(*arguments, status=0, **settings):
        sets = [word for name, value in settings.items() for word in ("--set", f"data.{name}={value}")]
        ended = cli.run(["data", *map(str, arguments), "--model", str(tiny_source.folder), *sets])
        output = capsys.readouterr()
        assert ended == status, output.err
        return output

    return run


def lines(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_show_prints_a_line_of_json_for_each_example(run, tiny_source, tmp_path):
    path = write(tmp_path / "a.jsonl", [chat("1", "2"), *chats(9)])
    first, *others = lines(run("show", path, "--json"))
    assert first["text"] == "<|turn|>user\n1<|end_turn|>\n<|turn|>assistant\n2<|end_turn|>\n"
    assert (tuple(first["tokens"]), tuple(first["trained"])) == expected(tiny_source, chat("1", "2"))
    assert {type(flag) for flag in first["trained"]} == {int}
    assert (first["place"], len(others)) == (f"{path}, line 1", 2)


def test_show_shows_what_training_gets_from_a_file_and_from_prepared_data(run, tiny_source, tmp_path):
    path = write(tmp_path / "a.jsonl", [chat("1" * 50, "2"), *chats(20)])
    wanted = examples(epoch(training(tiny_source, path, seq_len=30, shuffle=False)))
    run("prepare", path, "--to", tmp_path / "prepared")
    for source in (path, tmp_path / "prepared"):
        output = run("show", source, "--rows", "all", "--json", seq_len=30)
        assert [(tuple(line["tokens"]), tuple(line["trained"])) for line in lines(output)] == wanted
        assert "line 1: left out, because its prompt alone fills a row" in output.err


def test_show_marks_the_trained_text_and_disarms_escapes(run, tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", [chat("[red]\x1b[2J", "é\nb")])
    assert "[red]\\x1b[2J<|end_turn|>\n<|turn|>assistant\n[[é\nb<|end_turn|>]]\n" in run("show", path).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "assistant\n\x1b[32mé↵\nb<|end_turn|>\x1b[0m\n" in run("show", path).out


def test_show_stops_before_a_bad_row_that_it_need_not_read(run, tmp_path):
    path = write(tmp_path / "a.jsonl", [*chats(2), "{broken"])
    assert len(lines(run("show", path, "--rows", 2, "--json"))) == 2
    assert "line 3" in run("show", path, status=2).err


def test_show_tokenizes_only_the_start_of_a_huge_text(run, tmp_path, monkeypatch):
    monkeypatch.setattr(showing, "TOKENS_OF_A_START", 1000)
    (tmp_path / "a.txt").write_text("to the end and of the is\n" * 45_000)
    (tmp_path / "b.txt").write_text("The second.")
    shown = run("show", tmp_path / "*.txt").out
    assert shown.count("--- ") == 2
    assert shown.count("only the start of this document was read") == 1
    assert "T[[he second.<|end|>]]" in shown


@pytest.fixture
def faulty(tmp_path):
    short = chat("1", "2")
    return write(tmp_path / "a.jsonl", [short, "{broken", chat("3", "4" * 40), short, chat("5" * 40, "6")])


def test_check_counts_what_a_run_would_get(run, faulty):
    """A question and an answer of one token make 12; the reply and its end are the targets."""
    [report] = lines(run("check", faulty, "--json", seq_len=30, bad_rows="skip"))
    wanted = {
        "examples": 3,
        "tokens": 12 + 30 + 12,
        "target_tokens": 2 + 21 + 2,
        "trained_share": 25 / 54,
        "truncated": 1,
        "truncated_tokens": 21,
        "skipped": 2,
        "rows": 2,
        "packing_efficiency": 54 / 60,
        "duplicates": {"count": 1, "first": [[f"{faulty}, line 4", f"{faulty}, line 1"]]},
    }
    assert {name: report[name] for name in wanted} == wanted
    assert [row["place"] for row in report["skipped_rows"]] == [f"{faulty}, line 2", f"{faulty}, line 5"]
    assert "prompt alone fills a row" in report["skipped_rows"][1]["reason"]
    histogram = {bucket["up_to"]: bucket["examples"] for bucket in report["lengths"]["histogram"]}
    assert histogram == {12: 2, 16: 0, 24: 0, 32: 0, 48: 0, 64: 2}


def test_check_prints_its_whole_report_and_then_fails_as_a_run_would(run, faulty):
    output = run("check", faulty, status=2, seq_len=30)
    for text in [
        "90.0% full",
        "46.3% of the tokens",
        "up to 64",
        f"{faulty}, line 2: ",
        f"{faulty}, line 5: ",
    ]:
        assert text in output.out
    assert f"error: {faulty}, line 2: " in output.err


def test_check_finds_what_evaluation_shares_with_training(run, tmp_path):
    train = write(tmp_path / "a.jsonl", [chat("1", "2"), chat("3", "4"), chat("5", "6")])
    test = write(tmp_path / "b.jsonl", [chat("7", "8"), chat("5", "6"), chat("1", "another answer")])
    [report] = lines(run("check", train, "--json", eval=test))
    assert report["overlap"]["examples"] == {"count": 1, "first": [[f"{test}, line 2", f"{train}, line 3"]]}
    assert report["overlap"]["prompts"]["count"] == 2
    assert f"{test}, line 3 has the prompt of {train}, line 1" in run("check", train, eval=test).out


def test_check_finds_no_overlap_in_a_held_out_fraction(run, tmp_path):
    (tmp_path / "book.txt").write_text("0123456789" * 30)
    files = write(tmp_path / "a.jsonl", chats(50)), tmp_path / "book.txt"
    [report] = lines(run("check", *files, "--json", eval=0.3))
    assert report["examples"] + report["eval"]["examples"] == 52
    assert report["overlap"]["examples"]["count"] == report["overlap"]["prompts"]["count"] == 0


def test_check_tells_how_often_a_mixture_repeats_each_source(run, tmp_path):
    a, b = write(tmp_path / "a.jsonl", chats(30)), write(tmp_path / "b.jsonl", chats(2, "b"))
    output = run("check", train=f"[{{path='{a}', weight=3}}, {{path='{b}', weight=1}}]", pack="false")
    assert f"{b}: 25.0% of the rows; passes over it in an epoch of the mixture: 5.0" in output.err


def test_a_sample_reads_no_further_and_is_never_taken_for_the_whole(run, tmp_path, small_shards, empty_cache):
    path = write(tmp_path / "a.jsonl", [*chats(90), "{broken"])
    [report] = lines(run("check", path, "--sample", 40, "--json"))
    assert (report["examples"], report["skipped"], report["sample"]) == (40, 0, 40)
    [report] = lines(run("check", path, "--json", status=2))
    assert (report["examples"], report["skipped"], report["sample"]) == (90, 1, None)


def test_a_row_that_nobody_chose_is_as_long_as_the_model_allows(run, tmp_path):
    path = write(tmp_path / "a.jsonl", chats(2))
    assert "of 512 tokens" in run("check", path).out
    assert "of 2,048 tokens" in run("check", path, seq_len=2048).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show", "no data is named"),
        ("show a.jsonl --rows 0", "give a number from 1 up"),
        ("check b.jsonl", "there is no such file"),
        ("check empty.jsonl", "is empty"),
        ("check a.jsonl --sample 0", "--sample"),
        ("check a.jsonl --set data.eval=1.5", "a fraction between 0 and 1"),
        ("check a.jsonl --set data.seq_len=1", "data.seq_len"),
        ("check --set data.train=[{path='a.jsonl',weight=1},'a.jsonl']", "a weight, or none"),
        ("check --set data.train=[{path='a.jsonl',weight=0}]", "greater than 0"),
        ("check a.jsonl --set data.eval=[{path='a.jsonl',weight=1}]", "remove the weights"),
        ("prepare a.jsonl --to out --shard 4/4", "I from 0 to N - 1"),
        ("prepare a.jsonl --to out --ray auto --workers 2", "Give one"),
        ("prepare a.jsonl --to .", "holds other files"),
        ("prepare a.jsonl --to empty.jsonl", "is a file"),
        ("prepare a.jsonl --to gs://bucket/out", "local or mounted"),
        ("prepare . --to out", "would become a part of the data"),
        ("prepare --to out --set data.train=['a.jsonl','a.jsonl']", "several sources"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", chats(2))
    write(tmp_path / "empty.jsonl", [])
    assert message in run(*arguments.split(), status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "empty.jsonl"]


def test_the_data_commands_import_neither_jax_nor_pytorch_and_with_a_warm_cache_no_transformers(
    tiny_source, tmp_path
):
    command = ["data", "check", write(tmp_path / "a.jsonl", chats(2)), "--model", str(tiny_source.folder)]
    code = f"import sys, headway.cli; assert not headway.cli.run({command}); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ, capture_output=True, text=True, check=True
    )
    assert not {"jax", "torch"} & set(done.stdout.split())
    warm = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"jax", "torch", "transformers", "pyarrow", "grain"} & set(warm.stdout.split())
