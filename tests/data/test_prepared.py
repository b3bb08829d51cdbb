import hashlib
import json
import os
import shutil
import socket
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from headway import cli, hub
from headway.data.recipe import key_of
from headway.errors import InputError
from tests import tiny
from tests.data import corpus, ray_head
from tests.data.corpus import as_lists, chats, epoch, evaluation, examples, expected_all, training, write

pytestmark = pytest.mark.usefixtures("empty_cache", "small_shards")


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a.jsonl", chats(100))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prepared"


@pytest.fixture
def command(tiny_source, file, folder):
    model = str(tiny_source.folder)
    return ["data", "prepare", file, "--model", model, "--to", str(folder), "--set", "data.seq_len=64"]


@pytest.fixture
def assert_same_as_file(tiny_source, file, folder):
    def check():
        prepared, direct = training(tiny_source, str(folder)), training(tiny_source, file)
        assert prepared.fingerprint == direct.fingerprint
        assert as_lists(epoch(prepared, 1)) == as_lists(epoch(direct, 1))
        assert Counter(examples(epoch(prepared))) == expected_all(tiny_source, chats(100))

    return check


def test_prepared_data_trains_anywhere_without_its_source_or_a_cache(
    tiny_source, command, file, folder, tmp_path, empty_cache
):
    assert cli.run([*command, "--set", "data.eval=0.2"]) == 0
    Path(file).unlink()
    shutil.rmtree(empty_cache, ignore_errors=True)
    moved = str(folder.rename(tmp_path / "moved"))
    opened = training(tiny_source, moved, eval=0.2)
    held = examples(evaluation(tiny_source, train=moved, eval=0.2).batches(4, range(4)))
    assert Counter(examples(epoch(opened)) + held) == expected_all(tiny_source, chats(100))
    assert opened.chat_template == tiny.CHAT_TEMPLATE
    assert tiny.END_TURN in opened.stop_tokens
    assert not empty_cache.exists(), "something had to be built"
    longer = training(tiny_source, moved, seq_len=200)
    assert Counter(examples(epoch(longer))) == expected_all(tiny_source, chats(100))


def test_the_tasks_of_an_array_each_write_their_own_shards_in_any_order(
    tiny_source, command, folder, shards_written, capsys, assert_same_as_file
):
    def run_task(task):
        assert cli.run([*command, "--shard", f"{task}/4", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["complete"]

    assert [run_task(3), run_task(0)] == [False, False]
    with pytest.raises(InputError, match=r"lacks 3 of its 6 shards.* with --shard 1/4, --shard 2/4 to"):
        training(tiny_source, str(folder))
    assert [run_task(2), run_task(1), run_task(1)] == [False, True, True]
    assert shards_written == [3, 0, 4, 2, 1, 5]
    assert_same_as_file()


def test_more_tasks_than_rows_is_no_fault(tiny_source, command, file, folder):
    write(Path(file), chats(2))
    assert [cli.run([*command, "--shard", f"{task}/5"]) for task in range(5)] == [0] * 5
    assert Counter(examples(epoch(training(tiny_source, str(folder))))) == expected_all(tiny_source, chats(2))


def test_the_same_command_continues_after_a_kill(
    tiny_source, command, folder, start_paused, shards_written, assert_same_as_file
):
    killed = start_paused(45, *command)
    corpus.read_until(killed, "paused")
    killed.kill()
    killed.wait()
    with pytest.raises(InputError, match="incomplete: it lacks 4 of its 6 shards"):
        training(tiny_source, str(folder))
    assert cli.run(command) == 0
    assert shards_written == [2, 3, 4, 5]
    assert_same_as_file()


def test_a_task_that_was_started_twice_does_no_harm(command, start_paused, assert_same_as_file):
    slow = start_paused(45, *command)
    corpus.read_until(slow, "paused")
    assert cli.run(command) == 0
    print(file=slow.stdin, flush=True)
    assert corpus.read_until(slow, "status").startswith("status 0")
    assert_same_as_file()


def test_a_damaged_shard_is_refused_and_prepared_again(
    tiny_source, command, folder, shards_written, assert_same_as_file
):
    assert cli.run(command) == 0
    os.truncate(folder / "shards" / "000003" / "trained.bin", 10)
    with pytest.raises(InputError, match=r"000003/trained\.bin is missing or damaged"):
        training(tiny_source, str(folder))
    shards_written.clear()
    assert cli.run(command) == 0
    assert shards_written == [3]
    assert_same_as_file()


def test_another_version_of_the_format_is_refused(tiny_source, command, folder):
    assert cli.run(command) == 0
    manifest = json.loads((folder / "store.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("headway-tokens", 1)
    (folder / "store.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(InputError, match="version 2 of the token format"):
        training(tiny_source, str(folder))


def test_prepared_data_refuses_a_tokenizer_or_setting_that_it_cannot_follow(
    tiny_source, command, folder, tmp_path
):
    assert cli.run(command) == 0
    other = tiny.write_tokenizer(tmp_path / "other")
    vocabulary = other / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<|pad|>", "<|gap|>"))
    with pytest.raises(InputError, match="prepared with the tokenizer of"):
        training(hub.resolve(other), str(folder))
    with pytest.raises(InputError, match=r"prepared with another data\.train_on"):
        training(tiny_source, str(folder), train_on="all")


def test_sources_with_different_templates_are_not_mixed(tiny_source, command, file, folder, tmp_path):
    (tmp_path / "other.jinja").write_text("Hi" + tiny.CHAT_TEMPLATE)
    assert cli.run([*command, "--set", f"data.chat_template={tmp_path / 'other.jinja'}"]) == 0
    with pytest.raises(InputError, match="different chat templates"):
        training(tiny_source, [str(folder), file])


def test_evaluation_data_has_the_template_of_the_training_data(tiny_source, command, file, folder, tmp_path):
    other = tmp_path / "other.jinja"
    other.write_text("Hi" + tiny.CHAT_TEMPLATE)
    assert cli.run([*command, "--set", f"data.chat_template={other}"]) == 0
    for train, held in [(str(folder), file), (file, str(folder))]:
        with pytest.raises(InputError, match="different chat templates"):
            training(tiny_source, train, eval=held)
        check = ["data", "check", train, "--model", str(tiny_source.folder), "--set", f"data.eval={held}"]
        assert cli.run(check) == 2
        assert training(tiny_source, train, eval=held, chat_template=str(other)).examples == 100


def test_prepared_data_names_the_settings_that_it_keeps_and_leaves_the_others_free(
    tiny_source, command, folder
):
    assert cli.run([*command, "--set", "data.train_on=last"]) == 0
    told = []
    training(tiny_source, str(folder), told=told, initialize_chat_tokens=True)
    assert any('prepared with: data.train_on = "last". Other' in line for line in told)


def test_a_folder_of_format_1_opens_as_it_is_and_resumes_its_runs(tiny_source, tmp_path, empty_cache):
    folder = shutil.copytree(Path(__file__).parents[1] / "released" / "1" / "prepared", tmp_path / "old")
    manifest = json.loads((folder / "store.json").read_text())
    # The bytes of the tiny tokenizer's file depend on the library that writes it.
    manifest["vocabulary"] = key_of(
        [hashlib.sha256((tiny_source.folder / "tokenizer.json").read_bytes()).hexdigest()]
    )
    (folder / "store.json").write_text(json.dumps(manifest))

    told = []
    old = training(tiny_source, str(folder), told=told)
    assert not (empty_cache / "tokens").exists(), "its index was not found"
    assert Counter(examples(epoch(old))) == expected_all(tiny_source, chats(5))
    assert any("Bad rows skipped: 1. The first is a.jsonl, line 6" in line for line in told)
    anew = training(tiny_source, write(tmp_path / "b.jsonl", chats(5)))
    assert old.fingerprint == anew.fingerprint == "13b1e00b9779d51c3eaa806d736013a6"


def test_a_folder_is_not_continued_with_other_files_or_settings(command, file, capsys):
    assert cli.run([*command, "--shard", "0/2"]) == 0
    for setting, cause in [
        ("train_on=all", "another tokenizer, chat"),
        ("system_prompt=Hi", "other settings"),
    ]:
        assert cli.run([*command, "--shard", "1/2", "--set", f"data.{setting}"]) == 2
        assert f"was prepared with {cause}" in capsys.readouterr().err
    write(Path(file), chats(100, "b"))
    assert cli.run([*command, "--shard", "1/2"]) == 2
    assert "was prepared from other files" in capsys.readouterr().err


def test_prepared_data_is_never_read_as_plain_files(tiny_source, command, tmp_path):
    assert cli.run(command) == 0
    with pytest.raises(InputError, match="which is prepared data"):
        training(tiny_source, str(tmp_path / "prep*"))


def test_skipped_rows_are_told_to_whoever_trains_on_prepared_data(tiny_source, command, file, folder):
    write(Path(file), ["{broken", *chats(100)])
    assert cli.run(command) == 2
    assert cli.run([*command, "--set", "data.bad_rows=skip"]) == 0
    told = []
    assert training(tiny_source, str(folder), told=told).examples == 100
    assert any(f"Bad rows skipped: 1. The first is {file}, line 1" in line for line in told)


def own_workers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * ("headway.data.workers" in " ".join(child.cmdline()))
    return found


def test_worker_processes_write_the_same_data(command, shards_written, assert_same_as_file):
    assert cli.run([*command, "--workers", "2"]) == 0
    assert not shards_written, "this process did the work"
    assert not own_workers()
    assert_same_as_file()


def test_workers_report_the_first_bad_row(command, file, capsys):
    write(Path(file), [*chats(30), "{broken", *chats(5), "{broken", *chats(60), "{broken"])
    assert cli.run([*command, "--workers", "2"]) == 2
    assert "a.jsonl, line 31: " in capsys.readouterr().err


def test_a_worker_that_dies_gets_a_message(command, capsys):
    done = threading.Event()

    def kill_workers():
        while not done.wait(0.05):
            for worker in own_workers():
                with suppress(psutil.Error):
                    worker.kill()

    threading.Thread(target=kill_workers).start()
    try:
        assert cli.run([*command, "--workers", "2"]) == 1
    finally:
        done.set()
    assert "A worker ended with status -9" in capsys.readouterr().err


def test_an_address_where_no_ray_listens_is_refused(command, capsys):
    pytest.importorskip("ray")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert cli.run([*command, "--ray", f"127.0.0.1:{reserved.getsockname()[1]}"]) == 2
    assert "No Ray cluster answers at 127.0.0.1:" in capsys.readouterr().err


@pytest.fixture
def ray_address(monkeypatch):
    pytest.importorskip("ray")
    for name, value in ray_head.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    # A socket's path has room for about a hundred bytes, which pytest's own folders would use up.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as scratch:
        head = corpus.start("ray_head", scratch)
        try:
            address = corpus.read_until(head, "listening at").split()[-1]
            assert address.startswith("127.0.0.1:")
            yield address
        finally:
            head.communicate()


def test_ray_writes_what_is_missing_and_reports_a_bad_row(
    command, file, folder, ray_address, start_paused, capsys, assert_same_as_file, tmp_path
):
    assert cli.run([*command, "--shard", "1/3"]) == 0
    driver = start_paused(0, *command, "--ray", ray_address)
    assert corpus.read_until(driver, "shards written").endswith("shards written: 4; already there: 2")
    assert corpus.read_until(driver, "status") == "status 0, tokenized 0"
    assert_same_as_file()

    shutil.rmtree(folder)
    write(Path(file), [*chats(3), "{broken"])
    driver = start_paused(0, *command, "--ray", ray_address)
    assert "a.jsonl, line 4: " in corpus.read_until(driver, "error")
    assert corpus.read_until(driver, "status") == "status 2, tokenized 0"
