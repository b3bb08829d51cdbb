"""Dividing a source into shards, and turning the rows of one shard into tokens."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from headway.config.data import DataSettings, DataSource
from headway.data import formatting, pairs, reading
from headway.data.atomic import whole_folder
from headway.data.conversation import BadRow, Conversation, Document, Pair
from headway.data.formatting.tokenizer import in_batches
from headway.data.reading import File, Piece
from headway.data.refusals import bad_row_error
from headway.data.shard import ShardWriter
from headway.data.store import shard_folder
from headway.errors import InputError
from headway.hub import Source

# A shard is what one worker does at a time, and what an interruption loses.
SHARD_BYTES = range(4 << 20, 256 << 20)
SHARDS_WANTED = 256
# One call to the tokenizer takes this much. Its results are over a hundred times the size of the text.
BATCH_ROWS = 256
BATCH_CHARACTERS = 1 << 18
# While the tokenizer has one batch, without Python's lock, the template renders the next.
THREADS = 2

Row = Conversation | Document | Pair | BadRow
Shard = tuple[Piece, ...]
Entry = tuple[int, reading.Place, Row]
"""A row, after its piece's number in the shard and its place."""
Encoded = list[formatting.Example] | BadRow


def shard_bytes(files: Sequence[File]) -> int:
    return min(max(sum(file.size for file in files) // SHARDS_WANTED, SHARD_BYTES.start), SHARD_BYTES.stop)


def divide(files: Sequence[File], source: DataSource, size: int) -> list[Shard]:
    """Large files are split, and small ones share a shard."""
    shards: list[list[Piece]] = []
    room = -1
    for file in files:
        for piece in reading.split_file(file, source, size):
            if piece.size > room:
                shards.append([])
                room = size
            shards[-1].append(piece)
            room -= piece.size
    return [tuple(pieces) for pieces in shards]


@dataclass
class Job:
    """What a worker needs to write any shard of one store. It can be pickled until it has written one."""

    folder: Path
    key: str
    source: DataSource
    settings: DataSettings
    tokenizer: Source

    @cached_property
    def formatter(self) -> formatting.Formatter:
        return formatting.Formatter(self.tokenizer, self.settings)

    def write_shard(self, number: int, pieces: Shard, limit: int | None = None) -> None:
        """Write the shard whole or not at all. `limit` stops it after that many rows."""
        notes: Counter[str] = Counter()
        has_conversations = False
        origins = [{"name": piece.file.name, "start": piece.start, "unit": "row"} for piece in pieces]
        rows = (
            (piece_number, place, row)
            for piece_number, piece in enumerate(pieces)
            for place, row in reading.read_piece(piece, self.source, notes)
        )
        with (
            whole_folder(shard_folder(self.folder, number)) as draft,
            ShardWriter(draft, self.key) as writer,
        ):
            for (piece, place, row), result in self._encoded(islice(rows, limit)):
                origins[piece]["unit"] = place.unit
                if not isinstance(row, BadRow) and not isinstance(result, BadRow):
                    has_conversations |= is_conversation(row)
                    for example in result:
                        arrays = {"tokens": example.tokens, "trained": example.trained}
                        writer.add(row, arrays, piece, place.index)
                    for note in dict.fromkeys(note for example in result for note in example.notes):
                        notes[f"Examples where {note}"] += 1
                elif self.settings.bad_rows == "refuse":
                    raise bad_row_error(place, result)
                else:
                    writer.add_bad_row(str(result), piece, place.index)
            writer.end_document()
            writer.summary.notes = dict(notes)
            if has_conversations:
                writer.summary.notices = list(self.formatter.notices)
                writer.summary.chat_template = self.formatter.chat_template
                writer.summary.stop_tokens = list(self.formatter.stop_tokens)
            writer.write_summary(origins)
            _refuse_if_changed(pieces)

    def _encoded(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Encoded]]:
        pending: deque[Future[list[tuple[Entry, Encoded]]]] = deque()
        with ThreadPoolExecutor(THREADS) as threads:
            for batch in in_batches(
                entries, lambda entry: _characters(entry[2]), BATCH_CHARACTERS, BATCH_ROWS
            ):
                pending.append(threads.submit(_encode, self.formatter, batch))
                if len(pending) > THREADS:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()


def encode(formatter: formatting.Formatter, rows: Sequence[Row]) -> list[Encoded]:
    single = iter(formatter.encode_batch([row for row in rows if isinstance(row, Conversation | Document)]))
    paired = iter(pairs.encode(formatter, [row for row in rows if isinstance(row, Pair)]))
    return [
        row if isinstance(row, BadRow) else next(paired if isinstance(row, Pair) else single) for row in rows
    ]


def is_conversation(row: Row) -> bool:
    return isinstance(row.chosen if isinstance(row, Pair) else row, Conversation)


def _encode(formatter: formatting.Formatter, batch: list[Entry]) -> list[tuple[Entry, Encoded]]:
    return list(zip(batch, encode(formatter, [row for *_, row in batch]), strict=True))


def _refuse_if_changed(pieces: Shard) -> None:
    """Tokens of a file that changed while it was read belong neither to its old content nor to its new."""
    for file in dict.fromkeys(piece.file for piece in pieces):
        if [now.stamp for now in reading.find_files(file.url)] != [file.stamp]:
            raise InputError(f"{file.name} changed while it was being read. Run again when it is complete.")


def _characters(row: Row) -> int:
    if isinstance(row, Pair):
        return _characters(row.chosen) + _characters(row.rejected)
    if isinstance(row, Conversation):
        return sum(len(message.content) + len(message.reasoning or "") for message in row.messages)
    return len(row.text) if isinstance(row, Document) else 0
