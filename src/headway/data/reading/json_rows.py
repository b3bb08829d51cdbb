"""JSON Lines, and JSON streamed a row at a time. The content tells them apart, not the name."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from headway.data.conversation import BadRow
from headway.data.reading.compression import open_bytes, stream_of
from headway.data.reading.encodings import Sample, as_lines, check_decoded
from headway.data.reading.parsing import MAX_CHARACTERS, TOO_DEEP, TOO_LONG, decode_json, syntax_fault
from headway.data.reading.pieces import FileRows, Piece, Place
from headway.data.reading.shapes import KNOWN
from headway.data.reading.values import plain_name, quote
from headway.errors import InputError

BLOCK = 1 << 16
# Files that were joined keep their byte-order marks, and lines cut from an array keep their commas.
GAP = re.compile(r"[\s,\ufeff]*")
WRAPPER_KEYS = {"data", "rows", "records", "examples", "items", "samples", "dataset", "train", "test"}
MEMBER = re.compile(r'[\s,]*"([^"]*)"\s*:\s*')
OBJECTS = re.compile(r"\[\s*\{")


def is_json_lines(sample: Sample) -> bool:
    first, second, *_ = [*re.split(r"\s*[\r\n]", sample.text.lstrip(), maxsplit=2), ""]
    if first.startswith("["):
        return first.endswith("]") and second.startswith("[")
    if not first.startswith("{") or second.startswith("{"):
        return True
    return _wrapper_end(sample.text) is None and (not second or first.endswith(("}", "},")))


def can_split(sample: Sample) -> bool:
    """Whether every newline byte ends a row."""
    plain = codecs.lookup(sample.encoding).name in ("utf-8", "utf-8-sig", "cp1252")
    return plain and _newline(sample) == "\n" and is_json_lines(sample)


def read_json(piece: Piece, sample: Sample) -> FileRows:
    with open_bytes(piece.file) as stream:
        if not is_json_lines(sample):
            yield from _Values(as_lines(stream, sample.encoding), piece, sample).rows()
            return
        if piece.stop is not None:
            stream = stream_of(_lines_between(stream, piece.start, piece.stop))
        lines = as_lines(stream, sample.encoding, _newline(sample))
        for index, line in enumerate(_limited_lines(lines), 1):
            place = Place(piece, "line", index)
            try:
                for value in _values_in(line, sample.encoding):
                    yield place, value
            except BadRow as fault:
                yield place, fault


def _newline(sample: Sample) -> str:
    return "\r" if "\r" in sample.text[:-1] and "\n" not in sample.text else "\n"


def _lines_between(stream: IO[bytes], start: int, stop: int) -> Iterator[bytes]:
    """The bytes of the lines that begin in this range."""
    position = stream.seek(max(start - 1, 0))
    block = b"" if start else b"\n"
    while not block.endswith(b"\n"):
        block = stream.readline(BLOCK)
        position += len(block)
        if not block or position >= stop:
            return
    while block and (position < stop or not block.endswith(b"\n")):
        block = stream.read(min(BLOCK, stop - position)) if position < stop else stream.readline(BLOCK)
        position += len(block)
        yield block


def _limited_lines(stream: IO[str]) -> Iterator[str]:
    """A line past the limit is given in part, at once, and its rest is passed over."""
    while line := stream.readline(MAX_CHARACTERS + 1):
        yield line
        while len(line) > MAX_CHARACTERS and not line.endswith(("\n", "\r")):
            line = stream.readline(MAX_CHARACTERS + 1)


def _values_in(line: str, encoding: str) -> list[Any]:
    if len(line) > MAX_CHARACTERS:
        raise BadRow(TOO_LONG)
    check_decoded(line, encoding)
    values = []
    position = _skip_gap(line, 0)
    while position < len(line):
        try:
            value, end = decode_json(line, position)
        except json.JSONDecodeError as error:
            fix = "Correct it: JSON Lines has one whole object on each line."
            raise BadRow(f"{syntax_fault(error)}. {fix}") from None
        values.append(value)
        position = _skip_gap(line, end)
    return values


def _skip_gap(text: str, position: int) -> int:
    gap = GAP.match(text, position)
    return gap.end() if gap else position


def _wrapper_end(text: str) -> int | None:
    """Where the list opens, in a file such as `{"version": 2, "data": [{...}, {...}]}`."""
    position = _skip_gap(text, 0) + 1
    while (key := MEMBER.match(text, position)) and plain_name(key[1]) not in KNOWN:
        if OBJECTS.match(text, key.end()):
            return key.end() if key[1].lower() in WRAPPER_KEYS else None
        try:
            position = decode_json(text, key.end())[1]
        except (json.JSONDecodeError, BadRow):
            break
    return None


class _Values:
    """The elements of arrays, or objects one after another, through a window that slides along the file."""

    def __init__(self, stream: IO[str], piece: Piece, sample: Sample) -> None:
        self.stream, self.piece, self.sample = stream, piece, sample
        self.window, self.position, self.line = "", 0, 1

    def rows(self) -> FileRows:
        if "\n" in self.sample.text.strip():
            return self._rows()
        # In a file that is all one line, a line number would not help to find a row.
        return ((Place(self.piece, "row", index), row) for index, (_, row) in enumerate(self._rows(), 1))

    def _rows(self) -> FileRows:
        if _wrapper_end(self.sample.text) is not None:
            yield from self._wrapped_array()
        while sign := self._next_sign():
            yield from self._array() if sign == "[" else [self._value()]

    def _wrapped_array(self) -> FileRows:
        self._extend(len(self.sample.text) + 1)
        self._advance(_wrapper_end(self.window) or 0)
        yield from self._array()
        while self._next_sign() == '"':
            _, key = self._value()
            self._expect(":")
            if self._next_sign() == "[" or plain_name(str(key)) in KNOWN:
                raise self._fault(
                    f"{quote(key)} follows the list of rows. Save that list as a file of its own."
                )
            self._value()
        self._expect("}")
        if self._next_sign():
            raise self._fault("more follows the object that holds the rows. Give each object its own file.")

    def _array(self) -> FileRows:
        self._expect("[")
        while self._next_sign() not in ("]", ""):
            yield self._value()
        self._expect("]")

    def _value(self) -> tuple[Place, Any]:
        place = Place(self.piece, "line", self.line)
        value, end = self._decode()
        text = self.window[self.position : end]
        self._advance(end)
        try:
            check_decoded(text, self.sample.encoding)
        except BadRow as fault:
            return place, fault
        return place, BadRow(TOO_LONG) if len(text) > MAX_CHARACTERS else value

    def _decode(self) -> tuple[Any, int]:
        """After broken syntax nothing tells where the next row begins, so it ends the reading."""
        while True:
            try:
                value, end = self._decode_in_window()
                if end < len(self.window) or not self._extend(BLOCK):
                    return value, end
            except json.JSONDecodeError as error:
                held = len(self.window) - self.position
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.window) - 16
                if may_go_on and held > MAX_CHARACTERS:
                    raise self._fault(TOO_LONG) from None
                if not (may_go_on and self._extend(max(held, BLOCK))):
                    self._advance(error.pos)
                    raise self._fault(f"{syntax_fault(error)}. Correct it.") from None

    def _decode_in_window(self) -> tuple[Any, int]:
        try:
            return decode_json(self.window, self.position)
        except BadRow as fault:
            try:
                lenient = json.JSONDecoder(strict=False, parse_int=str)
                return fault, lenient.raw_decode(self.window, self.position)[1]
            except RecursionError:
                raise self._fault(TOO_DEEP) from None

    def _next_sign(self) -> str:
        self._advance(_skip_gap(self.window, self.position))
        while self.position == len(self.window) and self._extend(BLOCK):
            self._advance(_skip_gap(self.window, self.position))
        return self.window[self.position : self.position + 1]

    def _expect(self, sign: str) -> None:
        if self._next_sign() != sign:
            raise self._fault(
                f"{quote(sign)} is missing here. The file may have been cut short; write it again."
            )
        self._advance(self.position + 1)

    def _advance(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def _extend(self, size: int) -> bool:
        if more := self.stream.read(size):
            self.window, self.position = self.window[self.position :] + more, 0
        return bool(more)

    def _fault(self, message: str) -> InputError:
        return InputError(f"{Place(self.piece, 'line', self.line)}: {message}")
