"""What `data check` reports: the figures of some sources, and all in them that training would leave out."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headway.data import accounting
from headway.data.check import Checked
from headway.data.rows import Rows
from headway.data.selection import Fate, select

# Of the duplicates, and of the examples on both sides.
MATCHES_SHOWN = 5


def report(checked: Checked) -> dict[str, Any]:
    """The figures of the training data. Those of the evaluation data, if any, are under `eval`."""
    train = _Used(checked.train)
    figures = _figures(checked.train, train)
    if checked.eval:
        evaluation = _Used(checked.eval)
        figures["eval"] = _figures(checked.eval, evaluation)
        figures["overlap"] = {
            "examples": _overlap(evaluation, train, "content"),
            "prompts": _overlap(evaluation, train, "prompt"),
        }
    return figures


class _Used:
    """The examples that are used, over all sources: 40 bytes of memory for each."""

    def __init__(self, sources: Sequence[Rows]) -> None:
        self._stores = [rows.store for rows in sources]
        columns: dict[str, list[np.ndarray]] = {
            name: [] for name in ("number", "digest", "content", "prompt")
        }
        lengths = []
        for source, rows in enumerate(sources):
            for block in select(rows.store, rows.rule):
                records = block.records[block.used]
                columns["number"].append((block.first + np.flatnonzero(block.used)) * len(sources) + source)
                columns["digest"].append(records["digest"].copy())
                # The two ends of a document that is split for evaluation do not overlap.
                is_part = records["is_document"] & (block.length[block.used] < records["length"])
                for name in ("content", "prompt"):
                    columns[name].append(records[name] + (is_part & (rows.rule.side == "eval")))
                is_text = block.records["is_document"]
                lengths.append(
                    np.where(is_text, block.length, block.records["length"])[block.fate != Fate.OTHER_SIDE]
                )
        self.columns = {name: np.concatenate(parts or [np.zeros(0, int)]) for name, parts in columns.items()}
        self.lengths = np.concatenate(lengths or [np.zeros(0, int)])
        """Before any is cut or left out."""

    def place(self, index: int) -> str:
        example, source = divmod(int(self.columns["number"][index]), len(self._stores))
        return self._stores[source].place(example)


def _figures(sources: Sequence[Rows], used: _Used) -> dict[str, Any]:
    counts = [rows.counts for rows in sources]
    tokens, targets = sum(c.tokens for c in counts), sum(c.target_tokens for c in counts)
    slots = sum(len(rows) * rows.rule.seq_len for rows in sources)
    skipped = [{"place": place, "reason": reason} for rows in sources for place, reason in _skipped(rows)]
    return {
        "examples": sum(c.examples for c in counts),
        "tokens": tokens,
        "target_tokens": targets,
        "trained_share": targets / max(tokens, 1),
        "truncated": sum(c.fates[Fate.CUT] for c in counts),
        "truncated_tokens": sum(c.tokens_cut for c in counts),
        "skipped": len(skipped),
        "rows": sum(map(len, sources)),
        "packing_efficiency": tokens / max(slots, 1),
        "lengths": _lengths(used.lengths),
        "duplicates": _duplicates(used),
        "skipped_rows": skipped,
    }


def _skipped(rows: Rows) -> Iterator[tuple[str, str]]:
    if rows.rule.side == "train":  # Where a fraction is held out, the same store is on both sides.
        yield from rows.store.bad_rows()
    reasons = accounting.left_out(rows.rule.seq_len, rows.store.pairs)
    for block in select(rows.store, rows.rule):
        for index in np.flatnonzero(np.isin(block.fate, list(reasons))).tolist():
            yield rows.store.place(block.first + index), reasons[Fate(block.fate[index])]


def _lengths(lengths: np.ndarray) -> dict[str, Any]:
    if not len(lengths):
        return {"histogram": []}
    # Edges at powers of two and halfway between them, since those are the row lengths that people choose.
    edges = np.unique([[2**power, 3 * 2**power // 2] for power in range(48)])
    counts = np.bincount(np.searchsorted(edges, lengths))
    return {
        "shortest": int(lengths.min()),
        "median": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "histogram": [
            {"up_to": int(edges[bucket]), "examples": int(counts[bucket])}
            for bucket in range(np.flatnonzero(counts)[0], len(counts))
        ],
    }


def _duplicates(used: _Used) -> dict[str, Any]:
    _, firsts, groups = np.unique(used.columns["digest"], return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[groups] != np.arange(len(groups)))
    pairs = [[used.place(index), used.place(firsts[groups[index]])] for index in repeats[:MATCHES_SHOWN]]
    return {"count": len(repeats), "first": pairs}


def _overlap(evaluation: _Used, train: _Used, column: str) -> dict[str, Any]:
    ours, theirs = evaluation.columns[column], train.columns[column]
    shared = np.flatnonzero(np.isin(ours, theirs))
    pairs = [
        [evaluation.place(i), train.place(int(np.argmax(theirs == ours[i])))] for i in shared[:MATCHES_SHOWN]
    ]
    return {"count": len(shared), "first": pairs}
