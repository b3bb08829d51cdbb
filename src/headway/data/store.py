"""A token store: the tokenized examples of one source, in shards that are read at any place.

store.json       the format's version, the number of shards, and what they are made from
shards/000000/   see shard.py; a shard that exists is whole
summary.json     the shards' sizes and totals, once all exist
rows/KEY/        see rows.py; only in prepared data
"""

import json
import os
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np

from headway.data.atomic import write_json
from headway.data.reading import Piece, Place
from headway.data.shard import ARRAYS, EXAMPLE, Summary, file_sizes
from headway.errors import InputError

FORMAT = "headway-tokens"
VERSION = 1
# Pairs have a version of their own, so that a Headway from before them refuses them, and does not misread them.
VERSION_OF_PAIRS = "1-pairs"
MANIFEST = "store.json"
RECORDS_AT_ONCE = 1 << 16
# Over all stores. A process may often have only 256 files open.
OPEN_FILES = 128


class Damaged(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is missing or damaged. Copy it again, or repeat `headway data prepare` to rebuild it."
        )


def shard_folder(store: Path, number: int) -> Path:
    return store / "shards" / f"{number:06}"


def missing_shards(store: Path, wanted: Iterable[int]) -> list[int]:
    # A listing shows what other machines wrote, where NFS may answer a look-up from its cache.
    present = {path.name for path in (store / "shards").glob("*")}
    return [number for number in wanted if shard_folder(store, number).name not in present]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Damaged(path) from error


def is_manifest(stream: IO[bytes]) -> bool:
    return FORMAT.encode() in stream.read(100)


def is_store(folder: Path) -> bool:
    try:
        with (folder / MANIFEST).open("rb") as stream:
            return is_manifest(stream)
    except (OSError, ValueError):
        return False


def write_manifest(folder: Path, fields: dict[str, Any], pairs: bool) -> None:
    version = VERSION_OF_PAIRS if pairs else VERSION
    write_json(folder / MANIFEST, {"format": FORMAT, "version": version, **fields})


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if manifest.get("version") not in (VERSION, VERSION_OF_PAIRS):
        raise InputError(
            f"{folder} is in version {manifest.get('version')} of the token format, and this Headway reads "
            f"version {VERSION}. Upgrade Headway, or prepare the data again."
        )
    return manifest


def read_shard_summary(store: Path, number: int, key: str) -> Summary:
    folder = shard_folder(store, number)
    summary = Summary(**read_json(folder / "summary.json"))
    if summary.key != key:
        raise Damaged(folder)
    _check_sizes(folder, summary.examples, summary.tokens)
    return summary


def summarize(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    total, sizes = Summary(manifest["key"]), []
    for number in range(manifest["shards"]):
        summary = read_shard_summary(folder, number, total.key)
        total.extend(summary)
        sizes.append((summary.examples, summary.tokens))
    return {**asdict(total), "shards": sizes}


class Store:
    """A complete store. Examples and tokens are numbered through all the shards.

    With `pieces`, which the shards were made from, places are named as the source is named today.
    """

    def __init__(self, folder: Path, name: str, pieces: Sequence[Sequence[Piece]] | None = None) -> None:
        self.folder, self.name, self._pieces = folder, name, pieces
        self.manifest = read_manifest(folder)
        self.pairs = self.manifest["version"] == VERSION_OF_PAIRS
        self.is_prepared = pieces is None
        saved = folder / "summary.json"
        fields = read_json(saved) if saved.exists() else summarize(folder, self.manifest)
        self._sizes = fields.pop("shards")
        self.summary = Summary(**fields)
        for number, (examples, tokens) in enumerate(self._sizes):
            _check_sizes(shard_folder(folder, number), examples, tokens)
        self._first_examples = [0, *accumulate(examples for examples, _ in self._sizes)]
        self._first_tokens = [0, *accumulate(tokens for _, tokens in self._sizes)]
        self._identity = object()  # A folder may be deleted and filled anew while its old files are open.
        self._origins = lru_cache(1)(lambda shard: read_json(shard_folder(folder, shard) / "pieces.json"))

    def read(self, array: str, start: int, length: int) -> np.ndarray:
        """A stretch of one example, from one of the per-token arrays."""
        shard = bisect_right(self._first_tokens, start) - 1
        file = _open_array(self._identity, self.folder, shard, array)
        return file.read(start - self._first_tokens[shard], length)

    def records(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Every example's record, in blocks: the first one's number, the records, and where each starts."""
        for shard, (examples, _) in enumerate(self._sizes):
            start = self._first_tokens[shard]
            for first in range(0, examples, RECORDS_AT_ONCE):
                records = self._read_records(shard, first, min(RECORDS_AT_ONCE, examples - first))
                ends = start + np.cumsum(records["length"])
                yield self._first_examples[shard] + first, records, ends - records["length"]
                start = int(ends[-1])

    def place(self, example: int) -> str:
        shard = bisect_right(self._first_examples, example) - 1
        [record] = self._read_records(shard, example - self._first_examples[shard], 1)
        return self._name_place(shard, int(record["piece"]), int(record["index"]))

    def bad_rows(self) -> Iterator[tuple[str, str]]:
        """The place and the cause of each row that could not be used."""
        for shard in range(len(self._sizes) if self.summary.bad_rows else 0):
            with (shard_folder(self.folder, shard) / "bad_rows.jsonl").open() as lines:
                for piece, index, cause in map(json.loads, lines):
                    yield self._name_place(shard, piece, index), cause

    def _name_place(self, shard: int, piece: int, index: int) -> str:
        origin = self._origins(shard)[piece]
        name, unit, start = origin["name"], origin["unit"], origin["start"]
        if self._pieces is not None:
            return str(Place(self._pieces[shard][piece], unit, index))
        if unit == "line" and start:
            return f"{name}, line {index} after byte {start}"
        return f"{name}, {unit} {start + index}"

    def _read_records(self, shard: int, first: int, count: int) -> np.ndarray:
        path = shard_folder(self.folder, shard) / "examples.bin"
        return np.fromfile(path, EXAMPLE, count, offset=first * EXAMPLE.itemsize)


class _ArrayFile:
    """Unlike a memory map, this takes no memory, and a file that fails gives an error and not a crash."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self._path, self._dtype = path, dtype
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError as error:
            raise Damaged(path) from error
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, length: int) -> np.ndarray:
        values = np.empty(length, self._dtype)
        if os.preadv(self._descriptor, [values.data], start * values.itemsize) < values.nbytes:
            raise Damaged(self._path)
        return values


@lru_cache(OPEN_FILES)
def _open_array(identity: object, store: Path, shard: int, array: str) -> _ArrayFile:
    return _ArrayFile(shard_folder(store, shard) / f"{array}.bin", ARRAYS[array])


def _check_sizes(shard: Path, examples: int, tokens: int) -> None:
    for name, size in file_sizes(examples, tokens).items():
        try:
            if (shard / name).stat().st_size != size:
                raise Damaged(shard / name)
        except OSError as error:
            raise Damaged(shard / name) from error
