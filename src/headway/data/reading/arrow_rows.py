"""Parquet and Arrow, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from headway.data.conversation import BadRow
from headway.data.reading.compression import damaged, is_compressed, local_copy, open_bytes
from headway.data.reading.files import File
from headway.data.reading.parsing import check_depth, unpack
from headway.data.reading.pieces import FileRows, Piece, Place
from headway.data.reading.values import quote
from headway.errors import InputError

BATCH_ROWS = 128
Restorer = Callable[[Any], Any]


def split_parquet(file: File, piece_bytes: int) -> list[Piece]:
    pieces: list[Piece] = []
    start = stop = size = 0
    with _open_seekable(file) as stream:
        metadata = pq.read_metadata(stream)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        stop += group.num_rows
        size += sum(group.column(index).total_compressed_size for index in range(group.num_columns))
        if stop > start and (size >= piece_bytes or stop == metadata.num_rows):
            pieces.append(Piece(file, size, start, stop))
            start, size = stop, 0
    return pieces


def read_parquet(piece: Piece) -> FileRows:
    with _open_seekable(piece.file) as stream:
        table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        yield from _rows(_parquet_batches(table, piece), piece)


def _parquet_batches(table: pq.ParquetFile, piece: Piece) -> Iterator[pa.RecordBatch]:
    start = 0
    for group in range(table.num_row_groups):
        if start >= piece.start and (piece.stop is None or start < piece.stop):
            yield from table.iter_batches(BATCH_ROWS, [group], use_threads=False)
        start += table.metadata.row_group(group).num_rows


def read_arrow(piece: Piece, head: bytes) -> FileRows:
    with _open_seekable(piece.file) as stream:
        if head.startswith(b"ARROW1"):
            table = pa.ipc.open_file(stream)
            yield from _rows(map(table.get_batch, range(table.num_record_batches)), piece)
        else:
            yield from _rows(pa.ipc.open_stream(stream), piece)


@contextmanager
def _open_seekable(file: File) -> Iterator[IO[bytes]]:
    if file.is_remote and not is_compressed(file):
        with open_bytes(file) as stream, _explained(file):
            yield stream
    else:
        with local_copy(file) as path, _explained(file), pa.OSFile(path) as stream:
            yield stream


@contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise damaged(file, error) from error


def _rows(batches: Iterable[pa.RecordBatch], piece: Piece) -> FileRows:
    index = 0
    for batch in batches:
        names = batch.schema.names
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{piece.file.name} has the column {quote(twice[0])} twice. Rename one.")
        restorers = {field.name: _restorer(field.type) for field in batch.schema}
        nested = {name: restore for name, restore in restorers.items() if restore is not _unchanged}
        for start in range(0, len(batch), BATCH_ROWS):
            columns = [_values(column) for column in batch.slice(start, BATCH_ROWS).columns]
            for values in zip(*columns, strict=True):
                index += 1
                yield Place(piece, "row", index), _as_written(dict(zip(names, values, strict=True)), nested)


def _values(column: pa.Array) -> list[Any]:
    # Python has no type for a time in nanoseconds, and would print a float32 0.1 as 0.10000000149.
    if pa.types.is_temporal(column.type) or pa.types.is_float32(column.type):
        column = column.cast(pa.string())
    try:
        return column.to_pylist(maps_as_pydicts="strict" if "map<" in str(column.type) else None)
    except UnicodeDecodeError:
        if column.type.num_fields:
            raise
        return column.cast(pa.large_binary()).to_pylist()  # Only the rows that hold such bytes are bad.


def _as_written(row: dict[str, Any], restorers: dict[str, Restorer]) -> dict[str, Any] | BadRow:
    try:
        for name, restore in restorers.items():
            if row[name] is not None:
                row[name] = restore(row[name])
                check_depth([row[name]])
    except BadRow as fault:
        return fault
    return row


def _restorer(kind: pa.DataType) -> Restorer:
    """Undoes what a column's type did to its values, which are not null."""
    if isinstance(kind, pa.JsonType):
        return lambda text: unpack(text, "a JSON column")
    if isinstance(kind, pa.StructType):
        # A struct has the keys of every row in the column, with null where this row had none.
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if isinstance(kind, pa.MapType):
        restore = _restorer(kind.item_type)
        return lambda value: {
            str(key): None if item is None else restore(item) for key, item in value.items()
        }
    if kind.num_fields and not pa.types.is_union(kind):
        restore = _restorer(kind.field(0).type)
        return lambda value: [None if item is None else restore(item) for item in value]
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value
