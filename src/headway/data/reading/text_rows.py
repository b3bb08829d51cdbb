"""Plain text: one document, or several with a separator. A long document is given in parts."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

from headway.data.conversation import BadRow, Document
from headway.data.reading.compression import open_bytes
from headway.data.reading.encodings import UNDECODABLE, Sample, as_lines, check_decoded
from headway.data.reading.pieces import FileRows, Piece, Place
from headway.errors import InputError

# Small enough for one call to the tokenizer to hold several parts, which it shares among the cores.
PART = 1 << 16
# The last place where tokenizers do not merge: after a lone line break, or else before a lone space.
CUTS = [re.compile(r".*\S\n(?=\w)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL)]


def read_text(piece: Piece, sample: Sample, separator: str | None, notes: Counter[str]) -> FileRows:
    # A shell passes '\n' as two characters.
    separator = (separator or "").replace("\\n", "\n")
    line, first = 1, True
    with open_bytes(piece.file) as stream:
        for whole, last in _parts(as_lines(stream, sample.encoding), separator):
            text = whole.lstrip("\ufeff\n" if separator else "\ufeff") if first else whole
            place = Place(piece, "line", line + whole.count("\n", 0, len(whole) - len(text)))
            line += whole.count("\n") + last * separator.count("\n")
            if separator and last:
                text = text.rstrip("\n")
            if first and last and not text.strip():
                continue
            try:
                check_decoded(text, sample.encoding)
            except BadRow as fault:
                place = Place(piece, "line", place.index + text.count("\n", 0, text.index(UNDECODABLE)))
                if not (first and last):
                    raise InputError(f"{place}: {fault}") from None
                yield place, fault
                continue
            notes["Documents read from plain text"] += first
            yield place, Document(text, first, last)
            first = last


def _parts(stream: IO[str], separator: str) -> Iterator[tuple[str, bool]]:
    """Each stretch of text, and whether it ends a document."""
    held = ""
    while block := stream.read(PART):
        *documents, held = (held + block).split(separator) if separator else [held + block]
        for document in documents:
            yield document, True
        while len(held) > PART + len(separator):
            matches = (pattern.match(held, PART // 2, PART) for pattern in CUTS)
            cut = next((match.end() for match in matches if match), PART)
            yield held[:cut], False
            held = held[cut:]
    yield held, True
