"""What `data show` shows: examples in the files' order, exactly as training would get them."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from headway.config.data import DataSettings, DataSource
from headway.data import pairs, reading
from headway.data.accounting import left_out, tell_notes
from headway.data.building import source_files
from headway.data.conversation import BadRow, Document
from headway.data.formatting import Formatter
from headway.data.prepared import is_prepared, open_prepared
from headway.data.refusals import bad_row_error
from headway.data.selection import Fate, fit_in_row, fit_pair_in_row
from headway.data.tokenizing import encode, is_conversation
from headway.errors import InputError, Tell
from headway.hub import Source

# A document may be gigabytes long.
TOKENS_OF_A_START = 1 << 20
ONLY_THE_START = "only the start of this document was read"


@dataclass(frozen=True)
class Shown:
    place: str
    tokens: np.ndarray
    trained: np.ndarray
    is_document: bool
    notes: tuple[str, ...] = ()
    sides: dict[str, "Shown"] = field(default_factory=dict)
    """A pair's `chosen` and `rejected` sequence."""


Stream = Generator[Shown, None, None]


def examples(
    settings: DataSettings, tokenizer: Source, formatter: Formatter, tell: Tell, *, whole_documents: bool
) -> Stream:
    """Reads no further than it is asked to. What training would leave out is told of, and passed over."""
    for source in settings.sources("train"):
        if is_prepared(source):
            uncut = _prepared(source, settings, tokenizer, tell, whole_documents)
        else:
            uncut = _encoded(source, settings, formatter, tell, whole_documents)
        with closing(uncut):
            yield from filter(None, (_fit(example, settings, tell) for example in uncut))


def _fit(example: Shown, settings: DataSettings, tell: Tell) -> Shown | None:
    room = len(example.tokens) if example.is_document else settings.seq_len
    cut = settings.long_examples == "cut"
    if settings.pairs:
        fate = fit_pair_in_row(example.tokens, example.trained, room, cut)
    else:
        fate = fit_in_row(example.trained, room, cut)
    if reason := left_out(settings.seq_len, settings.pairs).get(fate):
        if fate == Fate.TOO_LONG and settings.long_examples == "refuse":
            raise InputError(f'{example.place}: {reason}. Raise that, or set data.long_examples = "cut".')
        tell(f"{example.place}: left out, because {reason}.")
        return None
    notes = example.notes + ((f"cut from {len(example.tokens):,} tokens",) if fate == Fate.CUT else ())
    if settings.pairs:
        sides = {
            name: Shown(
                f"{example.place}, {name}", example.tokens[side], example.trained[side] == 1, False, notes
            )
            for name, side in zip(("chosen", "rejected"), pairs.sides(example.trained, room), strict=True)
        }
        tokens = np.concatenate([side.tokens for side in sides.values()])
        trained = np.concatenate([side.trained for side in sides.values()])
        return Shown(example.place, tokens, trained, False, notes, sides)
    trained = example.trained[:room].astype(bool)
    trained[0] = False  # Nothing predicts it.
    return Shown(example.place, example.tokens[:room], trained, example.is_document, notes)


def _encoded(
    source: DataSource, settings: DataSettings, formatter: Formatter, tell: Tell, whole_documents: bool
) -> Stream:
    notes: Counter[str] = Counter()
    pieces = [reading.Piece(file, file.size) for file in source_files(source, tell)]
    parts: list[np.ndarray] = []
    has_conversations = False
    try:
        for place, row in (entry for piece in pieces for entry in reading.read_piece(piece, source, notes)):
            if isinstance(row, Document) and not row.first and not parts:
                continue  # Its start has been shown.
            [result] = encode(formatter, [row])
            if isinstance(result, BadRow):
                if settings.bad_rows == "refuse":
                    raise bad_row_error(place, result)
                tell(f"{place}: skipped: {result}")
            elif isinstance(row, Document):
                if row.first:
                    parts, first_place = [], str(place)
                parts += [example.tokens for example in result]
                if row.last or (not whole_documents and sum(map(len, parts)) >= TOKENS_OF_A_START):
                    tokens, parts = np.concatenate(parts), []
                    remarks = () if row.last else (ONLY_THE_START,)
                    yield Shown(first_place, tokens, np.ones(len(tokens), bool), True, remarks)
            else:
                has_conversations |= is_conversation(row)
                yield from (Shown(str(place), e.tokens, e.trained, False, e.notes) for e in result)
    finally:
        tell_notes(source.path, notes, tell)
        for notice in formatter.notices if has_conversations else ():
            tell(notice)


def _prepared(
    source: DataSource, settings: DataSettings, tokenizer: Source, tell: Tell, whole_documents: bool
) -> Stream:
    store = open_prepared(source, settings, tokenizer, tell)
    for first, records, starts in store.records():
        for number, (record, start) in enumerate(zip(records, starts.tolist(), strict=True), first):
            length, is_document = int(record["length"]), bool(record["is_document"])
            read = min(length, TOKENS_OF_A_START) if is_document and not whole_documents else length
            tokens, trained = store.read("tokens", start, read), store.read("trained", start, read)
            remarks = (ONLY_THE_START,) if read < length else ()
            yield Shown(store.place(number), tokens, trained, is_document, remarks)
