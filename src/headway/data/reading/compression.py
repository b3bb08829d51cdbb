"""A file's bytes, decompressed where its first bytes say that it is compressed."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import IO, Any

from headway.data.reading.files import File
from headway.errors import InputError, first_line


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks = filter(None, blocks)
        self.rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self.rest = self.rest or memoryview(next(self.blocks, b""))
        size = min(len(target), len(self.rest))
        target[:size], self.rest = self.rest[:size], self.rest[size:]
        return size


def stream_of(blocks: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Blocks(blocks), 1 << 16)


def _zstd_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """The library's own stream reader takes a file that was cut short for a complete one."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = decompressor.decompressobj()
    # The output of a call is unbounded, but a kibibyte cannot grow past 32 MiB.
    while block := stream.read(1024):
        while block:
            if frame.eof:
                frame = decompressor.decompressobj()
            try:
                yield frame.decompress(block)
            except zstandard.ZstdError as error:
                raise EOFError(error) from error
            block = frame.unused_data if frame.eof else b""
    if not frame.eof:
        raise EOFError("the compressed data ends early")


DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": lambda stream: gzip.GzipFile(fileobj=stream, mode="rb"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda stream: stream_of(_zstd_blocks(stream)),
    rb"BZh\d1AY&SY": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
}


def _decompressor(stream: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    start = stream.read(10)
    stream.seek(0)
    return next((opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, start)), None)


def is_compressed(file: File) -> bool:
    with file.open() as stream:
        return _decompressor(stream) is not None


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        decompress = _decompressor(stream)
        try:
            yield decompress(stream) if decompress else stream
        except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
            raise damaged(file, error) from error


@contextmanager
def local_copy(file: File) -> Iterator[str]:
    """A path to the plain bytes, for readers that must seek in a real file."""
    if not file.is_remote and not is_compressed(file):
        yield file.url
        return
    with NamedTemporaryFile(prefix="headway-") as copy:
        with open_bytes(file) as stream:
            shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name


def damaged(file: File, cause: object) -> InputError:
    return InputError(
        f"{file.name} is damaged or incomplete ({first_line(cause)}). Download or write it again."
    )
