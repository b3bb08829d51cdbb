"""A store packed into rows: an index that is built once, and mapped into memory from then on.

spans.bin     stretches of the store's tokens, row after row
rows.bin      where each row's spans begin, and where the last row's end
counts.json   what became of the examples
"""

import hashlib
import json
import mmap
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from headway.cache import cache_folder
from headway.data import packing, pairs
from headway.data.atomic import whole_folder
from headway.data.permutation import permute
from headway.data.selection import Fate, Rule, select
from headway.data.store import Damaged, Store, read_json

# Raise this whenever the same data would give other rows or another order: a resume checks it.
VERSION = 1
# So many examples are packed together.
WINDOW = 1 << 16

# The part of an example that is used, among the store's tokens.
EXTENT = np.dtype([("start", "<i8"), ("length", "<i8")])
# Where a span `continues`, its example goes on in another row, and its last token still has a target.
# A pair is one span of its whole length, even where its row has room only for a part.
SPAN = np.dtype([("start", "<i8"), ("length", "<i4"), ("continues", "?")])
ROW = np.dtype("<i8")

Batch = dict[str, np.ndarray]
Segment = tuple[np.ndarray, np.ndarray, int]
"""Its tokens, which of them are trained, and how many are inputs. One further token is only a target."""
Layout = Literal["packed", "packed in order", "unpacked"]


@dataclass
class Counts:
    rows: int = 0
    spans: int = 0
    examples: int = 0
    tokens: int = 0
    target_tokens: int = 0
    tokens_cut: int = 0
    longest_conversation: int = 0
    fates: list[int] = field(default_factory=lambda: [0] * len(Fate))
    first_with_fate: list[int | None] = field(default_factory=lambda: [None] * len(Fate))


class Rows:
    """The rows of one source. The index is looked for beside prepared data, then in the cache."""

    def __init__(self, store: Store, rule: Rule, layout: Layout, home: Path | None = None) -> None:
        self.store, self.rule = store, rule
        summary = store.summary
        identity = [VERSION, summary.fingerprint, summary.documents, asdict(rule), layout]
        self.fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
        try:
            self._open(store.folder / "rows" / self.fingerprint)
        except Damaged:
            self._open_or_build((home or cache_folder("tokens")) / "rows" / self.fingerprint, layout)

    def __len__(self) -> int:
        return self.counts.rows

    def fill(self, batch: Batch, slot: int, row: int) -> None:
        """Write a row into an empty slot of the batch. A pair takes two segments, of which the chosen is first."""
        fill_slot(batch, slot, self._segments(row))

    def _segments(self, row: int) -> Iterator[Segment]:
        for start, length, continues in self._spans[self._rows[row] : self._rows[row + 1]].tolist():
            tokens = self.store.read("tokens", start, length + continues)
            trained = self.store.read("trained", start, length + continues)
            if self.store.pairs:
                for side in pairs.sides(trained, self.rule.seq_len):
                    yield tokens[side], trained[side], side.stop - side.start
            else:
                yield tokens, trained, length

    def _open(self, folder: Path) -> None:
        self.counts = Counts(**read_json(folder / "counts.json"))
        self._spans = _map_array(folder / "spans.bin", SPAN)
        self._rows = _map_array(folder / "rows.bin", ROW)
        if (len(self._spans), len(self._rows)) != (self.counts.spans, self.counts.rows + 1):
            raise Damaged(folder)

    def _open_or_build(self, folder: Path, layout: Layout) -> None:
        if folder.exists():
            try:
                return self._open(folder)
            except Damaged:
                shutil.rmtree(folder, ignore_errors=True)
        with whole_folder(folder) as draft:
            _write_index(draft, self.store, self.rule, layout)
        return self._open(folder)


def empty_batch(rows: int, seq_len: int) -> Batch:
    batch = {
        name: np.zeros((rows, seq_len), np.int32) for name in ("tokens", "positions", "segments", "targets")
    }
    return {**batch, "weights": np.zeros((rows, seq_len), np.float32)}


def fill_slot(batch: Batch, slot: int, segments: Iterable[Segment]) -> None:
    """Lay the segments end to end in an empty row of the batch."""
    at = 0
    for number, (tokens, trained, length) in enumerate(segments, 1):
        end, last_target = at + length, at + len(tokens) - 1
        batch["tokens"][slot, at:end] = tokens[:length]
        batch["positions"][slot, at:end] = np.arange(length)
        batch["segments"][slot, at:end] = number
        batch["targets"][slot, at:last_target] = tokens[1:]
        batch["weights"][slot, at:last_target] = trained[1:]
        at = end


def _map_array(path: Path, dtype: np.dtype) -> np.ndarray:
    try:
        if path.stat().st_size == 0:
            return np.empty(0, dtype)
        with path.open("rb") as stream:
            return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), dtype)
    except (FileNotFoundError, ValueError) as error:
        raise Damaged(path) from error


def _write_index(folder: Path, store: Store, rule: Rule, layout: Layout) -> None:
    conversations, documents = folder / "conversations", folder / "documents"
    counts = _write_extents(conversations, documents, store, rule)
    with (folder / "spans.bin").open("wb") as span_file, (folder / "rows.bin").open("wb") as row_file:
        for path in (conversations, documents):
            for extents, plan in _plans(_map_array(path, EXTENT), path == documents, rule.seq_len, layout):
                spans = np.empty(len(plan.example), SPAN)
                spans["start"] = extents["start"][plan.example] + plan.offset
                spans["length"] = plan.length
                spans["continues"] = plan.offset + plan.length < extents["length"][plan.example]
                if store.pairs:
                    spans["length"], spans["continues"] = extents["length"][plan.example], False
                span_file.write(spans.tobytes())
                row_file.write((counts.spans + np.flatnonzero(plan.opens_row)).astype(ROW).tobytes())
                counts.spans += len(spans)
                counts.rows += int(plan.opens_row.sum())
            path.unlink()
        row_file.write(np.array(counts.spans, ROW).tobytes())
    (folder / "counts.json").write_text(json.dumps(asdict(counts)))


def _write_extents(conversations: Path, documents: Path, store: Store, rule: Rule) -> Counts:
    """Write the extent of each example that is used. On disk, a shuffle reaches them all in little memory."""
    counts = Counts()
    with conversations.open("wb") as conversation_file, documents.open("wb") as document_file:
        for block in select(store, rule):
            extents = np.empty(len(block.fate), EXTENT)
            is_document, full_length = block.records["is_document"], block.records["length"]
            extents["start"], extents["length"] = block.start, full_length if store.pairs else block.length
            conversation_file.write(extents[block.used & ~is_document].tobytes())
            document_file.write(extents[block.used & is_document].tobytes())

            counts.examples += int(block.used.sum())
            counts.tokens += int(block.length[block.used].sum())
            counts.target_tokens += int(block.targets[block.used].sum())
            counts.tokens_cut += int((full_length - block.length)[block.fate == Fate.CUT].sum())
            counts.longest_conversation = int(
                full_length[~is_document].max(initial=counts.longest_conversation)
            )
            for fate, first, count in zip(*np.unique(block.fate, True, return_counts=True), strict=True):
                if not counts.fates[fate]:
                    counts.first_with_fate[fate] = block.first + int(first)
                counts.fates[fate] += int(count)
    return counts


def _plans(
    extents: np.ndarray, are_documents: bool, seq_len: int, layout: Layout
) -> Iterator[tuple[np.ndarray, packing.Plan]]:
    filled = 0
    for first in range(0, len(extents), WINDOW):
        positions = np.arange(first, min(first + WINDOW, len(extents)))
        # The seed is fixed, so that all runs share one index. A run's seed orders the rows.
        window = extents[permute(positions, len(extents), "packing") if layout == "packed" else positions]
        lengths = window["length"] if are_documents else np.minimum(window["length"], seq_len)
        if layout == "unpacked":
            yield window, packing.unpacked(lengths, seq_len)
        elif are_documents:
            yield window, packing.join_and_split(lengths, seq_len, filled, first + WINDOW >= len(extents))
        else:
            yield window, (packing.best_fit if layout == "packed" else packing.in_order)(lengths, seq_len)
        filled += int(lengths.sum())
