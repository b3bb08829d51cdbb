"""For `data check`: opening the data past any fault, and then refusing it as a run would."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from headway.config.data import DataSettings, DataSource
from headway.data import accounting, refusals
from headway.data.building import source_files
from headway.data.cached import cached_store
from headway.data.opening import pack
from headway.data.prepared import is_prepared, open_prepared
from headway.data.rows import Rows
from headway.data.selection import Side
from headway.data.store import Store, write_manifest
from headway.data.tokenizing import Job, divide, shard_bytes
from headway.errors import InputError, Tell
from headway.hub import Source


@dataclass(frozen=True)
class Checked:
    train: list[Rows]
    eval: list[Rows]


@contextmanager
def read_all(settings: DataSettings, tokenizer: Source, sample: int | None, tell: Tell) -> Iterator[Checked]:
    """Pack the sources as a run would, but past any bad row. `sample` reads only the first rows of each."""
    lenient = settings.model_copy(update={"bad_rows": "skip"})
    with tempfile.TemporaryDirectory(prefix="headway-check-") as scratch:
        home = Path(scratch) if sample else None

        def open_store(source: DataSource) -> Store:
            if is_prepared(source):
                if sample:
                    raise InputError(
                        f"{source.path} is prepared, and quick to check whole. Leave --sample out."
                    )
                return open_prepared(source, settings, tokenizer, tell)
            if sample:
                job = Job(Path(tempfile.mkdtemp(dir=scratch)), "sample", source, lenient, tokenizer)
                return _sample_store(job, sample, tell)
            return cached_store(source, lenient, tokenizer, tell)

        def pack_all(stores: list[Store], side: Side) -> list[Rows]:
            return [pack(store, settings, side, home) for store in stores]

        train = [open_store(source) for source in settings.sources("train")]
        evaluation = train if settings.held_out else [open_store(s) for s in settings.sources("eval")]
        for store in dict.fromkeys(train + evaluation):
            accounting.tell_reading(store, tell)
        checked = Checked(pack_all(train, "train"), pack_all(evaluation, "eval"))
        accounting.tell_mixture(checked.train, settings.weights, tell)
        yield checked


def refuse_as_a_run_would(checked: Checked, settings: DataSettings) -> None:
    for rows in checked.train + checked.eval:
        if rows.store.summary.bad_rows and settings.bad_rows == "refuse" and not rows.store.is_prepared:
            place, cause = next(rows.store.bad_rows())
            raise InputError(
                f"{place}: {cause.rstrip('.')}. A run would stop here. Mend the bad rows "
                f'({rows.store.summary.bad_rows:,}), or set data.bad_rows = "skip".'
            )
        refusals.refuse_long_examples(rows, settings)
        if rows.rule.side == "train":
            refusals.refuse_if_empty(rows)
    refusals.refuse_different_templates(rows.store for rows in checked.train + checked.eval)
    if settings.held_out:
        refusals.refuse_if_none_held_out(checked.eval, settings)


def _sample_store(job: Job, rows: int, tell: Tell) -> Store:
    files = source_files(job.source, tell)
    pieces = tuple(piece for shard in divide(files, job.source, shard_bytes(files)) for piece in shard)
    write_manifest(job.folder, {"key": job.key, "shards": 1}, job.source.pairs)
    job.write_shard(0, pieces, limit=rows)
    return Store(job.folder, job.source.path, [pieces])
