"""Read the ends of JSON Lines files, in a time that does not grow with them."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

BLOCK_BYTES = 65_536


def first_record(path: Path) -> dict[str, Any]:
    with suppress(OSError), path.open("rb") as file:
        return _parse(file.readline(BLOCK_BYTES))
    return {}


def records_from_the_end(path: Path, holding: bytes = b"") -> Iterator[dict[str, Any]]:
    """Newest first. A line that is torn, or still being written, is passed over."""
    with suppress(OSError), path.open("rb") as file:
        end, rest = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(0, end - BLOCK_BYTES))
            block, end = file.read(end - start) + rest, start
            rest, _, block = block.partition(b"\n") if start else (b"", b"", block)
            if holding in block:
                yield from filter(
                    None, (_parse(line) for line in block.split(b"\n")[::-1] if holding in line)
                )


def _parse(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
