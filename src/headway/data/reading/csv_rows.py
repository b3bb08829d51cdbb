"""CSV and TSV as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from headway.data.conversation import BadRow
from headway.data.reading.compression import open_bytes
from headway.data.reading.encodings import Sample, as_lines, check_decoded
from headway.data.reading.parsing import MAX_CHARACTERS, TOO_LONG
from headway.data.reading.pieces import FileRows, Piece, Place
from headway.data.reading.values import plain_name, quote
from headway.errors import InputError

SEPARATORS = ",\t;|"
SAMPLE_ROWS = 60
QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')


@dataclass(frozen=True, slots=True)
class Layout:
    separator: str
    title_lines: int
    header: list[str]
    known_names: int
    fitting_rows: int
    quoted: bool


def find_layout(sample: Sample, names: frozenset[str]) -> Layout:
    """The reading under which the header has the most of these column names, and the rows fit it best."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    text = re.sub(r"\r\n?", "\n", sample.text)
    if not sample.is_whole:
        text = text[: text.rfind("\n") + 1] or text
    layouts = [_layout(text, separator, names) for separator in SEPARATORS]
    return max(layouts, key=lambda one: (one.known_names, len(one.header) > 1, one.fitting_rows))


def _layout(text: str, separator: str, names: frozenset[str]) -> Layout:
    quoted = separator != "\t" or not _has_bare_quotes(text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=_quoting(quoted))
    rows: list[list[str]] = []
    first_lines = [0]
    with suppress(csv.Error):
        for cells in islice(reader, SAMPLE_ROWS):
            rows.append(cells)
            first_lines.append(reader.line_num)
    known = [len(names.intersection(plain_name(cell[:100].strip(' "')) for cell in row)) for row in rows]
    index = _header_index(rows, known)
    if index is None:
        return Layout(separator, 0, [], 0, 0, quoted)
    fitting = sum(len(row) == len(rows[index]) for row in rows[index + 1 :])
    return Layout(separator, first_lines[index], rows[index], known[index], fitting, quoted)


def _header_index(rows: list[list[str]], known: list[int]) -> int | None:
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    filled = [index for index, width in enumerate(widths) if width]
    for index in filled:
        # One known word may be a value, so it marks the header only if what lies above looks like a title.
        under_title = widths[index] > max(widths[:index], default=0) or not widths[index - 1]
        outdone = any(known[later] > 1 and widths[later] > widths[index] for later in filled if later > index)
        if known[index] > 1 or (known[index] and under_title and not outdone):
            return index
    return next((index for index in filled if widths[index] > 1), filled[0] if filled else None)


def _has_bare_quotes(text: str) -> bool:
    """Many programs write tab-separated values with no quoting at all: a quote is then just a character."""
    tabs = {line.count("\t") for line in text.split("\n") if line.strip()}
    return len(tabs) == 1 and tabs != {0} and '"' in QUOTED_TSV_CELL.sub("", text)


def _quoting(quoted: bool) -> Any:
    return csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE


def read_csv(piece: Piece, sample: Sample, layout: Layout, notes: Counter[str]) -> FileRows:
    with open_bytes(piece.file) as stream:
        lines = _lines(as_lines(stream, sample.encoding), piece)
        for title in islice(lines, layout.title_lines):
            if title.strip(SEPARATORS + ' "\n'):
                notes["Lines above a table's header passed over"] += 1
        records = _records(lines, piece, layout)
        place, header = next(records, (Place(piece, "line", 1), []))
        if isinstance(header, BadRow):
            raise InputError(f"{place}: {header}")
        columns = _columns(header, place)
        for place, cells in records:
            if cells == header:
                notes["Repeated headers passed over"] += 1
                continue
            try:
                yield place, cells if isinstance(cells, BadRow) else _row(cells, columns, header, sample)
            except BadRow as fault:
                yield place, fault


def _lines(stream: IO[str], piece: Piece) -> Iterator[str]:
    for index, line in enumerate(iter(lambda: stream.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise InputError(f"{Place(piece, 'line', index)}: {TOO_LONG}")
        yield line.removeprefix("\ufeff")


def _records(lines: Iterable[str], piece: Piece, layout: Layout) -> Iterator[tuple[Place, Any]]:
    padded = len(layout.header) > 1 and all(cell.startswith(" ") for cell in layout.header[1:])
    reader = csv.reader(
        lines,
        delimiter=layout.separator,
        quoting=_quoting(layout.quoted),
        skipinitialspace=padded,
        strict=True,
    )
    while True:
        place = Place(piece, "line", layout.title_lines + reader.line_num + 1)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = 'a quoted cell is not closed properly. Close it, and write a quote inside it as "".'
            if layout.title_lines + reader.line_num > place.index:
                # The open quote took in later lines: skipping it would lose rows that nobody counted.
                raise InputError(f"{place}: {TOO_LONG if 'limit' in str(error) else cause}") from None
            yield place, BadRow(cause)
            continue
        if any(cell and not cell.isspace() for cell in cells):
            yield place, cells


def _columns(header: list[str], place: Place) -> list[str]:
    columns = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(columns).items():
        if count > 1:
            raise InputError(f"{place}: the header has the column {quote(name)} twice. Rename one.")
    return columns


def _row(cells: list[str], columns: list[str], header: list[str], sample: Sample) -> dict[str, str]:
    for cell in cells:
        check_decoded(cell, sample.encoding)
    # Whichever is longer may run on with empty cells, as a spreadsheet's rows do.
    if "".join(cells[len(header) :] + header[len(cells) :]).strip():
        raise BadRow(
            f"the header has {len(header)} cells and this row has {len(cells)}. "
            "Put quotes around a cell that holds the separator or a line break."
        )
    return {name: cell for name, title, cell in zip(columns, header, cells, strict=False) if title or cell}
