"""TFRecord and ArrayRecord files of `tf.Example`, without TensorFlow."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
from google_crc32c import value as crc32c

from headway.data.conversation import BadRow
from headway.data.reading.compression import damaged, local_copy, open_bytes
from headway.data.reading.files import File
from headway.data.reading.parsing import MAX_CHARACTERS, TOO_LONG, unpack
from headway.data.reading.pieces import FileRows, Piece, Place
from headway.errors import InputError

MAX_RECORD_BYTES = 4 * MAX_CHARACTERS
BATCH_ROWS = 256


def is_tfrecord(head: bytes) -> bool:
    return head[8:12] == _checksum(head[:8])


def read_tfrecord(piece: Piece) -> FileRows:
    """A record is its length, that length's checksum, the data, and the data's checksum."""
    with open_bytes(piece.file) as stream:
        for index in count(1):
            place = Place(piece, "row", index)
            if not (header := stream.read(12)):
                return
            if not is_tfrecord(header):
                raise damaged(piece.file, f"row {index} does not begin as a TFRecord does")
            (length,) = struct.unpack("<Q", header[:8])
            if length > MAX_RECORD_BYTES:
                raise InputError(f"{place}: {TOO_LONG}")
            record = stream.read(length)
            if stream.read(4) != _checksum(record):
                raise damaged(piece.file, f"row {index} fails its checksum")
            yield place, columns_of(record)


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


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
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    layouts: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("values", many, field.TYPE_BYTES)],
        "Floats": [("values", many, field.TYPE_FLOAT)],
        "Integers": [("values", many, field.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("integers", one, "Integers")],
        "Entry": [("key", one, field.TYPE_STRING), ("feature", one, "Feature")],
        "Features": [("entries", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for type_name, fields in layouts.items():
        layout = file.message_type.add(name=type_name)
        for number, (name, label, kind) in enumerate(fields, 1):
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            layout.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
