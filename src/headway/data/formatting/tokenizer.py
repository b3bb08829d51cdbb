"""Text to tokens: in batches, with masks from character spans, and in bounded memory for long texts."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Bool, Int32

from headway import hub
from headway.data.conversation import Document
from headway.data.formatting import vocabulary
from headway.data.formatting.marks import Span

Tokens = Int32[np.ndarray, " length"]
Mask = Bool[np.ndarray, " length"]

# The tokenizer needs some hundred bytes for each character that it is given at once.
BATCH_CHARACTERS = 2**20
# So a text of more characters than `LONG` is given in windows, which overlap.
LONG = 2**21
WINDOW = 2**16
OVERLAP = 2**10

Item = TypeVar("Item")


class Tokenizer:
    def __init__(self, source: hub.Source) -> None:
        self._backend, conventions = vocabulary.load(source)
        self.templates, self.named_tokens = conventions.templates, conventions.named_tokens
        self.start_token, self.end_token = conventions.start_token, conventions.end_token
        self.escapes_special_text = conventions.escapes_special_text
        self.markers = conventions.markers
        self._added_ids = set(conventions.added_tokens.values())
        added = self._backend.get_added_tokens_decoder().values()
        self.special = {token.content for token in added if token.special}

    def decode(self, tokens: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in tokens], skip_special_tokens=False)

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[Tokens, Mask]]:
        """Each whole text's tokens, and which of them hold any character of its spans."""
        encodings = _encode_all(self._backend.encode_batch, texts)
        return [self._masked(encoding, own) for encoding, own in zip(encodings, spans, strict=True)]

    def _masked(self, encoding: Any, spans: Sequence[Span]) -> tuple[Tokens, Mask]:
        ids = encoding.ids
        mask = np.zeros(len(ids), bool)
        positions, extent = range(len(ids)), encoding.token_to_chars
        for span in spans:
            first = bisect_right(positions, span.start, key=lambda position: extent(position)[1])
            stop = bisect_left(positions, span.end, first, key=lambda position: extent(position)[0])
            # A header's marker may swallow the white space after it, and is still the header.
            if first < stop and ids[first] in self._added_ids and extent(first)[0] < span.start:
                first += 1
            mask[first:stop] = True
        return np.array(ids, np.int32), mask

    def encode_documents(self, documents: Sequence[Document]) -> list[Tokens]:
        """With one start token, if the model uses one, and one end token."""
        # Some tokenizers put a space before any text, which a later part of a document must not get.
        leads = ["" if part.first else "a" if part.text[:1].isspace() else "a\n" for part in documents]
        texts = [lead + document.text for lead, document in zip(leads, documents, strict=True)]
        encodings = _encode_all(
            self._backend.encode_batch_fast, [text for text in texts if len(text) <= LONG]
        )
        results = []
        for document, lead, text in zip(documents, leads, texts, strict=True):
            tokens = np.array(next(encodings).ids, np.int32) if len(text) <= LONG else self._encode_long(text)
            if lead:
                led = self.encode(lead)
                apart = tokens[: len(led)].tolist() == led
                tokens = tokens[len(led) :] if apart else self._encode_long(document.text)
            opens = document.first and self.start_token is not None and self.start_token not in tokens[:1]
            closes = document.last and self.end_token not in tokens[-1:]
            start, end = [self.start_token] * opens, [self.end_token] * closes
            results.append(np.concatenate([np.array(start, np.int32), tokens, np.array(end, np.int32)]))
        return results

    def _encode_long(self, text: str) -> Tokens:
        """Tokenizes overlapping windows, and passes from one to the next where they agree."""
        parts = []
        begin, size, kept = 0, WINDOW, 0
        tokens, starts = self._window(text, begin, size)
        while begin + size < len(text):
            end = begin + size
            following = int(starts[np.searchsorted(starts, end - OVERLAP, side="right") - 1])
            next_tokens, next_starts = self._window(text, following, end - following + WINDOW)
            # The edges of a window may be tokenized wrongly; the middle of the overlap is far from both.
            middle = [end - OVERLAP * 3 // 4, end - OVERLAP // 4]
            ours, theirs = (
                slice(*np.searchsorted(starts, middle)),
                slice(*np.searchsorted(next_starts, middle)),
            )
            if (
                ours.start < ours.stop
                and np.array_equal(tokens[ours], next_tokens[theirs])
                and np.array_equal(starts[ours], next_starts[theirs])
            ):
                parts.append(tokens[kept : ours.start])
                tokens, starts, kept = next_tokens, next_starts, theirs.start
                begin, size = following, end - following + WINDOW
            else:
                size *= 2
                tokens, starts = self._window(text, begin, size)
        return np.concatenate([*parts, tokens[kept:]])

    def _window(self, text: str, begin: int, size: int) -> tuple[Tokens, np.ndarray]:
        encoding = self._backend.encode(text[begin : begin + size], add_special_tokens=False)
        return np.array(encoding.ids, np.int32), begin + np.array([start for start, _ in encoding.offsets])


def in_batches(
    items: Iterable[Item], characters_of: Callable[[Item], int], characters: int, most_items: float = math.inf
) -> Iterator[list[Item]]:
    """A batch ends with the item that brings it to either limit."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += characters_of(item)
        if size >= characters or len(batch) >= most_items:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode_all(encode_batch: Callable[..., list[Any]], texts: Iterable[str]) -> Iterator[Any]:
    for batch in in_batches(texts, len, BATCH_CHARACTERS):
        yield from encode_batch(batch, add_special_tokens=False)
