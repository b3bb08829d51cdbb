import errno
import os
from dataclasses import replace
from pathlib import Path

import pytest

from headway.training.program_store import SIGNATURE_BYTES, ProgramStore


@pytest.fixture
def store(tmp_path):
    store = ProgramStore(tmp_path / "cache" / "compiled")
    store.write("a", b"program")
    assert store.read("a") == b"program"
    return store


@pytest.mark.parametrize("spoil", [lambda it: it[:-1], lambda it: it[:-1] + b"?", lambda it: b""])
def test_a_damaged_entry_is_absent_and_can_be_replaced(store, spoil):
    (file,) = store.folder.iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    assert store.read("a") is None
    store.write("a", b"again")
    assert store.read("a") == b"again"


def test_an_entry_is_worth_nothing_under_another_name(store):
    (store.folder / "a.program").rename(store.folder / "b.program")
    assert store.read("b") is None


@pytest.mark.parametrize("name", [".", "a.program"])
@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_what_others_can_write_is_not_read(store, name, mode):
    (store.folder / name).chmod(mode)
    assert store.read("a") is None


def test_another_users_folder_is_neither_read_nor_written(store, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    store.write("b", b"program")
    assert store.read("a") is None and store.is_open_to_others()
    assert [path.name for path in store.folder.iterdir()] == ["a.program"]


def test_in_a_shared_folder_only_the_secret_vouches_for_an_entry(store):
    store.folder.chmod(0o777)
    signed = replace(store, secret="ours")
    signed.write("b", b"program")
    assert signed.read("b") == b"program"
    assert signed.read("a") is None and replace(store, secret="theirs").read("b") is None


def test_the_entries_used_longest_ago_make_room(tmp_path):
    store = ProgramStore(tmp_path / "compiled", most_bytes=3 * (SIGNATURE_BYTES + 10))
    for age, key in enumerate("abc"):
        store.write(key, bytes(10))
        os.utime(store.folder / f"{key}.program", (age, age))
    store.read("a")
    store.write("d", bytes(10))
    store.write("too large", bytes(1000))
    assert sorted(path.stem for path in store.folder.iterdir()) == ["a", "c", "d"]


@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_leaves_no_draft_and_is_still_read(store, monkeypatch, cause):
    def refuse(*_):
        raise OSError(cause, os.strerror(cause))

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    store.write("b", b"program")
    assert (store.read("a"), [path.name for path in store.folder.iterdir()]) == (b"program", ["a.program"])


def test_a_folder_that_cannot_be_made_keeps_nothing(store):
    beneath_a_file = ProgramStore(store.folder / "a.program" / "compiled")
    beneath_a_file.write("a", b"program")
    assert beneath_a_file.read("a") is None
