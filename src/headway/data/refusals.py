"""Refusing a source that is unfit for a run."""

from collections.abc import Iterable, Sequence

from headway.config.data import DataSettings
from headway.data.rows import Rows
from headway.data.selection import Fate
from headway.data.store import Store
from headway.errors import InputError


def bad_row_error(place: object, cause: object) -> InputError:
    return InputError(
        f"{place}: {str(cause).rstrip('.')}. `headway data check` lists all such rows, "
        'and data.bad_rows = "skip" leaves them out.'
    )


def refuse_bad_rows(store: Store, settings: DataSettings) -> None:
    if store.summary.bad_rows and settings.bad_rows == "refuse":
        raise bad_row_error(*next(store.bad_rows()))


def refuse_long_examples(rows: Rows, settings: DataSettings) -> None:
    first = rows.counts.first_with_fate[Fate.TOO_LONG]
    if first is not None and settings.long_examples == "refuse":
        example = "pair, with its prompt twice," if rows.store.pairs else "example"
        raise InputError(
            f"{rows.store.place(first)}: this {example} is longer than a row of {settings.seq_len:,} tokens "
            f"(such examples: {rows.counts.fates[Fate.TOO_LONG]:,}). Raise data.seq_len to "
            f'{rows.counts.longest_conversation:,}, or set data.long_examples to "cut" or "drop".'
        )


def refuse_if_none_held_out(sources: Sequence[Rows], settings: DataSettings) -> None:
    if not any(map(len, sources)):
        raise InputError(
            f"data.eval = {settings.eval} holds out nothing to evaluate on: there are too few different "
            "examples. Raise the fraction, or name a file."
        )


def refuse_if_empty(rows: Rows) -> None:
    if len(rows):
        return
    counts = rows.counts
    if counts.fates[Fate.TOO_LONG] or counts.fates[Fate.NO_TARGET_IN_ROW]:
        fix = f"Raise data.seq_len: the longest example has {counts.longest_conversation:,} tokens."
    elif counts.fates[Fate.NO_TARGET] and rows.store.pairs:
        fix = "The chosen and the rejected reply of each pair are identical. Check those columns."
    elif counts.fates[Fate.NO_TARGET]:
        fix = 'No conversation has a reply to train on. Check the roles, or set data.train_on = "all".'
    elif counts.fates[Fate.OTHER_SIDE]:
        fix = "All are held out; lower data.eval."
    else:
        fix = "`headway data check` lists the rows that were skipped."
    raise InputError(f"{rows.store.name} has no example left to use. {fix}")


def refuse_different_templates(stores: Iterable[Store]) -> None:
    names = {store.summary.chat_template: store.name for store in stores if store.summary.chat_template}
    if len(names) > 1:
        raise InputError(
            f"{' and '.join(names.values())} were tokenized with different chat templates, and a model has "
            "one. Set data.chat_template to the one that the data was prepared with, or prepare it again."
        )
