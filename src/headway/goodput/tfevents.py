"""TensorBoard's files: TFRecords of its `Event` message, of which scalars need only these fields."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from headway import tfrecords

_MESSAGES = {
    "Event": {
        1: "double wall_time",
        2: "int64 step",
        3: "bytes file_version",
        5: "Summary summary",
        7: "SessionLog session_log",
    },
    "Summary": {1: "repeated Value value"},
    "Value": {1: "bytes tag", 2: "float simple_value"},
    "SessionLog": {1: "int32 status"},
}
# proto3 would leave out a value of zero, and TensorBoard would then see no scalar.
Event = tfrecords.message_class("Event", _MESSAGES, "proto2")
SESSION_START = 1


def read_events(file: Path) -> Iterator[Any]:
    """Raises `DecodeError` at the place where the file is cut short or damaged."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        while header := stream.read(tfrecords.HEADER_BYTES):
            length = tfrecords.length_in(header)
            if length is None or length > size:
                raise DecodeError("no record begins here")
            record = stream.read(length)
            if stream.read(tfrecords.CHECKSUM_BYTES) != tfrecords.checksum(record):
                raise DecodeError("a record fails its checksum")
            yield Event.FromString(record)
