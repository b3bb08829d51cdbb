"""TFRecord and ArrayRecord files of `tf.Example`, without TensorFlow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

from google.protobuf import message

from headway import tfrecords
from headway.data.conversation import BadRow
from headway.data.reading.compression import damaged, local_copy, open_bytes
from headway.data.reading.files import File
from headway.data.reading.parsing import MAX_CHARACTERS, TOO_LONG, unpack
from headway.data.reading.pieces import FileRows, Piece, Place
from headway.errors import InputError

MAX_RECORD_BYTES = 4 * MAX_CHARACTERS
BATCH_ROWS = 256


def is_tfrecord(head: bytes) -> bool:
    return tfrecords.length_in(head) is not None


def read_tfrecord(piece: Piece) -> FileRows:
    with open_bytes(piece.file) as stream:
        for index in count(1):
            place = Place(piece, "row", index)
            if not (header := stream.read(tfrecords.HEADER_BYTES)):
                return
            if (length := tfrecords.length_in(header)) is None:
                raise damaged(piece.file, f"row {index} does not begin as a TFRecord does")
            if length > MAX_RECORD_BYTES:
                raise InputError(f"{place}: {TOO_LONG}")
            record = stream.read(length)
            if stream.read(tfrecords.CHECKSUM_BYTES) != tfrecords.checksum(record):
                raise damaged(piece.file, f"row {index} fails its checksum")
            yield place, columns_of(record)


def split_arrayrecord(file: File, piece_bytes: int) -> list[Piece]:
    with _open_arrayrecord(file) as reader:
        total = reader.num_records()
    step = max(1, total * piece_bytes // file.size)
    ranges = [(start, min(start + step, total)) for start in range(0, total, step)]
    return [Piece(file, file.size * (stop - start) // total, start, stop) for start, stop in ranges]


def read_arrayrecord(piece: Piece) -> FileRows:
    with _open_arrayrecord(piece.file) as reader:
        stop = reader.num_records() if piece.stop is None else piece.stop
        for start in range(piece.start, stop, BATCH_ROWS):
            records = reader.read(start, min(start + BATCH_ROWS, stop))
            for index, record in enumerate(records, start - piece.start + 1):
                yield Place(piece, "row", index), columns_of(record)


@contextmanager
def _open_arrayrecord(file: File) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    with local_copy(file) as path:
        try:
            reader = ArrayRecordReader(path, "readahead_buffer_size:0")
            if reader.ok():
                yield reader
            reader.close()  # Raises what kept it from opening.
        except RuntimeError as error:
            raise damaged(file, error) from error


def columns_of(record: bytes) -> Any:
    """A feature is a list; one of a single value is given as that value."""
    if record.startswith(b"{"):
        try:
            return unpack(record, "the record")
        except BadRow as fault:
            return fault
    try:
        entries = _example_type().FromString(record).features.entries
    except message.DecodeError:
        entries = []
    if not entries:
        return BadRow("the record is neither a tf.Example nor a JSON object. Write it as one of them.")
    columns = {}
    for entry in sorted(entries, key=lambda entry: entry.key):
        feature = entry.feature
        floats = [float(f"{value:.7g}") for value in feature.floats.values]
        values = [*feature.bytes.values, *floats, *feature.integers.values]
        columns[entry.key] = values[0] if len(values) == 1 else values
    return columns


@cache
def _example_type() -> Any:
    """`tf.Example` on the wire: only the fields' numbers and types matter, and a map is a list of entries."""
    messages = {
        "Bytes": {1: "repeated bytes values"},
        "Floats": {1: "repeated float values"},
        "Integers": {1: "repeated int64 values"},
        "Feature": {1: "Bytes bytes", 2: "Floats floats", 3: "Integers integers"},
        "Entry": {1: "string key", 2: "Feature feature"},
        "Features": {1: "repeated Entry entries"},
        "Example": {1: "Features features"},
    }
    return tfrecords.message_class("Example", messages, "proto3")
