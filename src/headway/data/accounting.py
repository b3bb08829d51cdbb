"""Telling what became of a source's examples."""

from collections.abc import Mapping, Sequence

from headway.data.rows import Rows
from headway.data.selection import Fate
from headway.data.store import Store
from headway.errors import Tell


def left_out(seq_len: int, pairs: bool) -> dict[Fate, str]:
    """Why an example is left out, by its fate."""
    row = f"a row of {seq_len:,} tokens (data.seq_len)"
    if pairs:
        return {
            Fate.TOO_LONG: f"its two sequences together are longer than {row}",
            Fate.NO_TARGET: "its chosen and rejected replies are identical",
            Fate.NO_TARGET_IN_ROW: f"its two sequences do not differ in the part that fits {row}",
        }
    return {
        Fate.TOO_LONG: f"it is longer than {row}",
        Fate.NO_TARGET: "it has no token to train on",
        Fate.NO_TARGET_IN_ROW: f"its prompt alone fills {row}",
    }


def tell_notes(name: str, notes: Mapping[str, int], tell: Tell) -> None:
    for note, count in notes.items():
        tell(f"{name}: {note}: {count:,}")


def tell_reading(store: Store, tell: Tell) -> None:
    tell_notes(store.name, store.summary.notes, tell)
    for notice in store.summary.notices:
        tell(notice)


def tell_bad_rows(store: Store, tell: Tell) -> None:
    if store.summary.bad_rows:
        place, cause = next(store.bad_rows())
        tell(f"{store.name}: Bad rows skipped: {store.summary.bad_rows:,}. The first is {place}: {cause}")


def tell_counts(rows: Rows, tell: Tell) -> None:
    counts, rule = rows.counts, rows.rule
    name = rows.store.name + (" (held out)" if rule.side == "eval" else "")

    def tell_fate(fate: Fate, text: str) -> None:
        if (first := counts.first_with_fate[fate]) is not None:
            tell(f"{name}: {text}: {counts.fates[fate]:,}. The first is {rows.store.place(first)}.")

    noun = "pair" if rows.store.pairs else "example"
    tell_fate(
        Fate.CUT, f"{noun.title()}s cut to {rule.seq_len:,} tokens ({counts.tokens_cut:,} tokens are lost)"
    )
    for fate, reason in left_out(rule.seq_len, rows.store.pairs).items():
        tell_fate(fate, f"{noun.title()}s left out, each because {reason}")
    if len(rows):
        tell(
            f"{name}: {_count(counts.examples, noun)} in {_count(len(rows), 'row')} of {rule.seq_len:,}, "
            f"{counts.tokens / (len(rows) * rule.seq_len):.1%} full; "
            f"{counts.tokens:,} tokens, of which {counts.target_tokens:,} are targets"
        )


def tell_mixture(sources: Sequence[Rows], weights: Sequence[float], tell: Tell) -> None:
    if not (weights and all(map(len, sources))):
        return
    epoch = max(len(rows) / weight for rows, weight in zip(sources, weights, strict=True))
    for rows, weight in zip(sources, weights, strict=True):
        tell(
            f"{rows.store.name}: {weight / sum(weights):.1%} of the rows; "
            f"passes over it in an epoch of the mixture: {epoch * weight / len(rows):,.1f}"
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
