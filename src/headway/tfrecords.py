"""TFRecord's framing and the protobuf messages inside it, for data files and TensorBoard, without TensorFlow."""

import struct
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google_crc32c import value as crc32c

HEADER_BYTES, CHECKSUM_BYTES = 12, 4


def framed(record: bytes) -> bytes:
    """A record is stored as its length, that length's checksum, the data, and the data's checksum."""
    length = struct.pack("<Q", len(record))
    return length + checksum(length) + record + checksum(record)


def length_in(header: bytes) -> int | None:
    """None if these bytes do not begin a record."""
    return int.from_bytes(header[:8], "little") if header[8:HEADER_BYTES] == checksum(header[:8]) else None


def checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def message_class(name: str, messages: Mapping[str, Mapping[int, str]], syntax: str) -> Any:
    """One of `messages`, which give each field by its number, spelled as in a .proto file: "repeated float values"."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", syntax=syntax)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, spelled in fields.items():
            *repeated, kind, field_name = spelled.split()
            typed = {"type_name": f".{kind}"} if kind in messages else {"type": f"TYPE_{kind.upper()}"}
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            message.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
