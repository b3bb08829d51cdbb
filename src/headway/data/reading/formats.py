"""Telling a file's format, dividing it into pieces, and handing each to its reader."""

import re
from collections import Counter
from itertools import pairwise

from headway.config.reading import Format, ReadingSettings
from headway.data.reading import csv_rows, json_rows, text_rows
from headway.data.reading.compression import is_compressed, open_bytes
from headway.data.reading.encodings import GUESSED, Sample, sample_text
from headway.data.reading.files import File
from headway.data.reading.names import SUFFIXES, suffix_of
from headway.data.reading.pieces import FileRows, Piece
from headway.data.reading.shapes import expected_columns
from headway.errors import InputError

HEAD_BYTES = 1 << 18
SIGNATURES: dict[bytes, Format] = {
    b"PAR1\x15": "parquet",
    b"ARROW1\x00": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "arrayrecord",
}
NOT_DATA = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"/annex/objects/": "is a git-annex pointer, not the data. Run `git annex get`.",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a workbook, document or zip archive. Save it as CSV or text, or unzip it.",
    rb"(?s).{257}ustar[\x00 ]": "is a tar archive. Unpack it, and name the folder.",
    rb"%PDF-": "is a PDF. Extract its text first.",
}


def split_file(file: File, settings: ReadingSettings, piece_bytes: int) -> list[Piece]:
    """Pieces of about this size where the format allows it. Their rows, in order, are the file's."""
    whole = [Piece(file, file.size)]
    if file.size <= piece_bytes or settings.columns.conversation or is_compressed(file):
        return whole
    form, _, sample = _inspect(file, settings)
    if form == "json" and json_rows.can_split(sample):
        count = -(-file.size // piece_bytes)
        edges = [file.size * index // count for index in range(count + 1)]
        return [Piece(file, stop - start, start, stop) for start, stop in pairwise(edges)]
    if form == "parquet":
        from headway.data.reading.arrow_rows import split_parquet

        return split_parquet(file, piece_bytes) or whole
    if form == "arrayrecord" and not file.is_remote:
        from headway.data.reading.record_rows import split_arrayrecord

        return split_arrayrecord(file, piece_bytes) or whole
    return whole


def read_rows(piece: Piece, settings: ReadingSettings, notes: Counter[str]) -> FileRows:
    form, head, sample = _inspect(piece.file, settings)
    if form == "text" and any(column for _, column in settings.columns):
        notes["Files of plain text, to which data.columns does not apply"] += 1
    if form != "text" and settings.document_separator and piece.start == 0:
        notes["Files of rows, which data.document_separator does not divide"] += 1
    if form in ("parquet", "arrow"):
        from headway.data.reading.arrow_rows import read_arrow, read_parquet

        return read_parquet(piece) if form == "parquet" else read_arrow(piece, head)
    if form in ("tfrecord", "arrayrecord"):
        from headway.data.reading.record_rows import read_arrayrecord, read_tfrecord

        return read_tfrecord(piece) if form == "tfrecord" else read_arrayrecord(piece)
    if sample.encoding == GUESSED and not settings.encoding and piece.start == 0:
        notes[f"Files that are not UTF-8, read as {GUESSED} (data.encoding names another)"] += 1
    if form == "json":
        return json_rows.read_json(piece, sample)
    if form == "csv":
        layout = csv_rows.find_layout(sample, expected_columns(settings.columns))
        return csv_rows.read_csv(piece, sample, layout, notes)
    return text_rows.read_text(piece, sample, settings.document_separator, notes)


def _inspect(file: File, settings: ReadingSettings) -> tuple[Format, bytes, Sample]:
    """The content is believed before the name, which is often wrong."""
    with open_bytes(file) as stream:
        head = stream.read(HEAD_BYTES)
    for signature, complaint in NOT_DATA.items():
        if re.match(signature, head):
            raise InputError(f"{file.name} {complaint}")
    named = settings.format or SUFFIXES.get(suffix_of(file.name.partition("?")[0]))
    form = next((form for signature, form in SIGNATURES.items() if head.startswith(signature)), None)
    if form or (form := _tfrecord(head)):
        return form, head, Sample("", "utf-8", is_whole=False)
    sample = sample_text(head, len(head) < HEAD_BYTES, settings.encoding)
    if sample.is_whole and not sample.text.strip():
        raise InputError(f"{file.name} is empty. Check the step that wrote or downloaded it.")
    if named != "text" and re.match(r"\s*<(!doctype html|html)", sample.text, re.IGNORECASE):
        raise InputError(f"{file.name} is a web page, not the data. Download the raw file instead.")
    if named in (None, "json", "csv", "text") and sample.text.count("\0") > 3 + len(sample.text) / 1000:
        raise InputError(
            f"{file.name} is not text, and not Parquet, Arrow, ArrayRecord or TFRecord. Convert it."
        )
    return settings.format or _text_format(file, named, sample, settings), head, sample


def _tfrecord(head: bytes) -> Format | None:
    if head[4:8] != bytes(4):  # The upper half of the first record's length.
        return None
    from headway.data.reading.record_rows import is_tfrecord

    return "tfrecord" if is_tfrecord(head) else None


def _text_format(file: File, named: Format | None, sample: Sample, settings: ReadingSettings) -> Format:
    if named == "json" or _opens_as_json(sample):
        return "json"
    if named in (None, "text"):
        layout = csv_rows.find_layout(sample, expected_columns(settings.columns))
        if layout.known_names > 1 and layout.fitting_rows and layout.title_lines < 5:
            return "csv"
    if named is None:
        raise InputError(
            f"{file.name}: its name does not tell its format. Set data.format to json, csv or text."
        )
    return named


def _opens_as_json(sample: Sample) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', sample.text) is not None
