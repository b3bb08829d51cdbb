"""The files of a durable step: Orbax's layout of plain Zarr arrays, and an index with a checksum for each chunk.

Orbax's own writer takes no s3:// path, keeps no checksums, and leaves every host waiting when one cannot write.
"""

import json
import math
import time
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np

from headway.checkpoint import chunks
from headway.checkpoint.chunks import Box, Damaged, Offer
from headway.errors import HeadwayError, refuse_later
from headway.shelf import COMMIT_FILE, Away, Shelf, cause

VERSION = 1
INDEX = "headway.json"
ITEM = "state"
CHUNK_BYTES = 2**26
HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"


def chunk_shape(shard: tuple[int, ...], itemsize: int) -> list[int]:
    """A shard in equal parts, small enough to send again, and for a reader of another layout to pick from."""
    shape = list(shard)
    for factor, axis in product((2, 3, 5, 7), range(len(shape))):
        while shape[axis] % factor == 0 and math.prod(shape) * itemsize > CHUNK_BYTES:
            shape[axis] //= factor
    return [max(size, 1) for size in shape]


def describe(state: Any) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "shape": list(array.shape),
            "dtype": array.dtype.name,
            "chunks": chunk_shape(array.sharding.shard_shape(array.shape), array.dtype.itemsize),
        }
        for name, array in chunks.by_name(state).items()
    }


def own_files(state: Any, arrays: dict[str, dict[str, Any]]) -> dict[str, np.ndarray]:
    """Views of the chunks that this process writes. Processes that hold the same shard share its chunks out."""
    files = {}
    for name, array in chunks.by_name(state).items():
        for box, shard in chunks.local_shards(array).items():
            ranks = chunks.holders(array.sharding, array.shape)[box]
            for file, place in _grid(name, box, arrays[name]["chunks"]):
                if ranks[zlib.crc32(file.encode()) % len(ranks)] == jax.process_index():
                    files[file] = np.asarray(shard)[chunks.within(place, box)]
    return files


def closing_files(
    arrays: dict[str, dict[str, Any]], checksums: dict[str, int], notes: dict[str, Any]
) -> dict[str, bytes]:
    """What makes a step of the chunks, by path in its folder."""
    tree = {
        str((name,)): {
            "key_metadata": [{"key": name, "key_type": 2}],
            # As a jax.Array it would need a stored sharding, or one from every caller.
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in arrays
    }
    plain = {"compressor": None, "filters": None, "fill_value": None, "order": "C", "zarr_format": 2}
    index = {"arrays": arrays, "checksums": checksums, "notes": notes}
    files: dict[str, Any] = {
        INDEX: {"version": VERSION, "checksum": _seal(index), **index},
        "_CHECKPOINT_METADATA": {"item_handlers": {ITEM: HANDLER}, "commit_timestamp_nsecs": time.time_ns()},
        f"{ITEM}/_METADATA": {
            "tree_metadata": tree,
            "use_ocdbt": False,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
        },
        f"{ITEM}/{COMMIT_FILE}": "whole",
    }
    for name, array in arrays.items():
        dtype = np.dtype(array["dtype"])
        spelled = dtype.str if dtype.isbuiltin == 1 else dtype.name
        files[f"{ITEM}/{name}/.zarray"] = array | plain | {"dtype": spelled}
    return {path: json.dumps(content).encode() for path, content in files.items()}


def read(shelf: Shelf, step: int, like: Any) -> tuple[Any, dict[str, Any]]:
    """The arrays that `like` describes, in its layout, and the step's notes."""
    if has_no_index(shelf, step):
        from headway.checkpoint import ocdbt

        return ocdbt.read(shelf.path(f"{step}/{ITEM}"), like), {}
    index = read_index(shelf, step)
    for name, wanted in chunks.by_name(like).items():
        stored = index["arrays"].get(name, {})
        if (stored.get("shape"), stored.get("dtype")) != (list(wanted.shape), wanted.dtype.name):
            raise HeadwayError(
                f"{shelf.path(step)} is not of this model: it has no {name} of shape {wanted.shape} in "
                f"{wanted.dtype.name}. Move it away if it came from another run."
            )

    def checked(file: str) -> np.ndarray:
        data = np.frombuffer(_read(shelf, step, file), np.uint8)
        if chunks.checksum(data) != index["checksums"][file]:
            raise Damaged(f"{file} does not match its checksum")
        return data

    def offers(name: str, box: Box) -> Iterator[Offer]:
        grid = _grid(name, box, index["arrays"][name]["chunks"])
        return ((place, partial(checked, file)) for file, place in grid)

    return chunks.assemble(like, offers), index["notes"]


def has_no_index(shelf: Shelf, step: int) -> bool:
    """Whether it is of a run folder of version 1."""
    return INDEX not in shelf.names(str(step)) and "manifest.ocdbt" in shelf.names(f"{step}/{ITEM}")


def read_index(shelf: Shelf, step: int) -> dict[str, Any]:
    try:
        index = json.loads(_read(shelf, step, INDEX))
        refuse_later(shelf.path(step), index.pop("version"), VERSION)
        expected = index.pop("checksum")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{INDEX} is garbled") from None
    if _seal(index) != expected:
        raise Damaged(f"{INDEX} does not match its checksum")
    return index


def _read(shelf: Shelf, step: int, file: str) -> bytes:
    try:
        return shelf.read(f"{step}/{file}")
    except (Away, PermissionError):
        raise
    except OSError as error:
        fault = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({cause(error)})"
        raise Damaged(f"{file} {fault}") from error


def _seal(index: dict[str, Any]) -> int:
    return chunks.checksum(np.frombuffer(json.dumps(index).encode(), np.uint8))


def _grid(name: str, box: Box, chunk: list[int]) -> Iterator[tuple[str, Box]]:
    """The file and the place of each chunk that overlaps the box."""
    spans = [range(start // size, -(-stop // size)) for (start, stop), size in zip(box, chunk, strict=True)]
    for cell in product(*spans):
        place = tuple((number * size, (number + 1) * size) for number, size in zip(cell, chunk, strict=True))
        yield f"{ITEM}/{name}/{'.'.join(map(str, cell)) or 0}", place
