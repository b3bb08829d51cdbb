"""Finding the files that a pattern names, here or in an object store, and telling when they change."""

import glob
import hashlib
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import IO, Any

from headway.cache import cache_folder
from headway.data.reading import remote
from headway.data.reading.names import choose_data_files
from headway.errors import InputError

# File systems stamp times coarsely, so a file this young may change again and keep its stamp.
SETTLING_SECONDS = 3


@dataclass(frozen=True, slots=True)
class File:
    url: str
    """An absolute path, or a URL."""
    name: str
    """As the user wrote it, for messages."""
    size: int
    stamp: str
    """Changes when the file does, and costs no reading."""

    @property
    def is_remote(self) -> bool:
        return "://" in self.url

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.is_remote:
            with remote.open_file(self.url) as stream:
                yield stream
            return
        try:
            with Path(self.url).open("rb") as stream:
                yield stream
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror or error}.") from error


def find_files(pattern: str, notes: Counter[str] | None = None) -> list[File]:
    """The files of a path, folder, glob or URL, in an order that depends on their names alone."""
    pattern = pattern.removeprefix("file://")
    if "://" in pattern:
        found, is_folder = remote.list_files(pattern)
        files = {url: File(url, url, size, stamp) for url, size, stamp in found}
        names = list(files)
    else:
        files = {}
        names, is_folder = _list_local(pattern)
    if not names:
        raise InputError(f"{pattern}: there is no such file. {_suggestion(pattern)}")
    names.sort(key=_natural_order)
    if is_folder or names != [pattern]:
        names = choose_data_files(pattern, names, is_folder, Counter() if notes is None else notes)
    return [files.get(name) or _local_file(name) for name in names]


def fingerprint(file: File) -> str:
    """Names the file's content. A local file is hashed once for each stamp."""
    if file.is_remote:
        return hashlib.sha256(file.stamp.encode()).hexdigest() if file.stamp else _hash_content(file)
    stamp = _local_file(file.url).stamp
    memo = cache_folder("fingerprints") / hashlib.sha256(os.fsencode(f"{file.url} {stamp}")).hexdigest()
    with suppress(OSError):
        if len(remembered := memo.read_text(errors="replace")) == 64:
            return remembered
    settled = time.time() - Path(file.url).stat().st_ctime > SETTLING_SECONDS
    digest = _hash_content(file)
    if _local_file(file.url).stamp != stamp:
        raise InputError(f"{file.name} is still being written. Run again when it is complete.")
    if settled:
        with suppress(OSError):  # Without the memo, the next run only has to hash again.
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest


def _hash_content(file: File) -> str:
    stream: Any
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _list_local(pattern: str) -> tuple[list[str], bool]:
    path = os.path.expanduser(pattern)  # noqa: PTH111 (messages keep the user's spelling)
    if os.path.isdir(path):  # noqa: PTH112 (false, not an error, for an impossible name)
        return _walk(path), True
    if os.path.lexists(path):
        return [pattern], False
    matches = glob.glob(path, recursive=True)  # noqa: PTH207
    names = [name for match in matches for name in (_walk(match) if Path(match).is_dir() else [match])]
    return list({Path(name): name for name in names}.values()), False


def _walk(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}.")

    names: list[str] = []
    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names += (str(Path(parent, name)) for name in files if not name.startswith("."))
    return names


def _local_file(name: str) -> File:
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{name} is a pipe or a device, and data is read twice. Save it to a file first.")
    # The change time moves even when a tool puts the modification time back.
    return File(
        str(path), name, status.st_size, f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    )


def _natural_order(name: str) -> tuple[list[int | str], str]:
    """Puts part-2 before part-10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _suggestion(pattern: str) -> str:
    if "://" in pattern:
        return "Check the address, and that your credentials may read it."
    path = Path(pattern)
    with suppress(OSError, ValueError):
        for name in get_close_matches(path.name, [entry.name for entry in path.parent.iterdir()], 1, 0.8):
            return f"Did you mean {path.parent / name}?"
    if re.fullmatch(r"\w[\w.-]*/[\w-]+", pattern) and not path.parent.exists():
        return f"For a data set on the Hugging Face Hub, write hf://datasets/{pattern}."
    return "Give a file, a folder, a glob or a URL."
