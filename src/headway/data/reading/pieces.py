"""The units of work that a file divides into, and the places of their rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from headway.data.reading.files import File

FileRows = Iterator[tuple["Place", Any]]
"""What the reader of a format gives: for each row its columns, a `Document` or a `BadRow`."""


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of a file that is read without the rest."""

    file: File
    size: int
    """About how many bytes of the file it covers."""
    start: int = 0
    stop: int | None = None
    """Bytes in JSON Lines (a piece has the lines that begin in its range), and rows elsewhere."""


@dataclass(frozen=True, slots=True)
class Place:
    piece: Piece
    unit: Literal["line", "row"]
    index: int
    """From 1, within the piece."""

    @property
    def number(self) -> int:
        """From 1, within the file. For a line this reads what lies before the piece, once."""
        start = self.piece.start
        if self.unit == "row" or start == 0:
            return start + self.index
        return _newlines_before(self.piece.file, start - 1) + 1 + self.index

    def __str__(self) -> str:
        return f"{self.piece.file.name}, {self.unit} {self.number}"


@lru_cache(maxsize=64)
def _counted_newlines(file: File) -> dict[int, int]:
    return {0: 0}


def _newlines_before(file: File, offset: int) -> int:
    counted = _counted_newlines(file)
    if offset not in counted:
        position = max(known for known in counted if known < offset)
        count = counted[position]
        with file.open() as stream:
            stream.seek(position)
            while block := stream.read(min(1 << 20, offset - position)):
                count += block.count(b"\n")
                position += len(block)
        counted[offset] = count
    return counted[offset]
