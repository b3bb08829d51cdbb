"""From settings to batches."""

import os
from pathlib import Path
from typing import Any

from headway.config.data import DataSettings, DataSource
from headway.data import accounting, refusals
from headway.data.batches import EvaluationData, TrainingData
from headway.data.cached import cached_store
from headway.data.prepared import is_prepared, open_prepared
from headway.data.rows import Layout, Rows
from headway.data.selection import Rule, Side
from headway.data.store import Store
from headway.errors import InputError, Tell, tell_nobody
from headway.hub import Source


def open_training(
    settings: DataSettings, tokenizer: Source, *, batch_size: int, seed: int, tell: Tell
) -> TrainingData:
    sources = settings.sources("train")
    if not sources:
        raise InputError("There is no data to train on. Give --data FILE, or set data.train.")
    packed = [_accept(open_store(s, settings, tokenizer, tell), settings, "train", tell) for s in sources]
    stores = [rows.store for rows in packed]
    if any(map(is_prepared, sources + settings.sources("eval"))):  # Only then can the templates differ.
        # Training and evaluation both open these, and one of them tells of each.
        stores += [
            open_store(source, settings, tokenizer, tell_nobody) for source in settings.sources("eval")
        ]
    refusals.refuse_different_templates(stores)
    accounting.tell_mixture(packed, settings.weights, tell)
    return TrainingData(packed, settings.weights, batch_size, seed if settings.shuffle else None)


def open_evaluation(settings: DataSettings, tokenizer: Source, *, tell: Tell) -> EvaluationData | None:
    if settings.eval is None:
        return None
    if not settings.held_out:
        stores = (open_store(source, settings, tokenizer, tell) for source in settings.sources("eval"))
        return EvaluationData([_accept(store, settings, "eval", tell) for store in stores])

    if settings.train is None:
        raise InputError(f"data.eval = {settings.eval} holds out a part of data.train, which is not set.")
    stores = (open_store(source, settings, tokenizer, tell_nobody) for source in settings.sources("train"))
    packed = [pack(store, settings, "eval") for store in stores]
    for rows in packed:
        refusals.refuse_long_examples(rows, settings)
        accounting.tell_counts(rows, tell)
    refusals.refuse_if_none_held_out(packed, settings)
    return EvaluationData(packed)


def with_absolute_paths(settings: DataSettings) -> DataSettings:
    """The same settings, such that they mean the same from any working folder."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(entry) for entry in value]
        if isinstance(value, DataSource):
            return value.model_copy(update={"path": absolute(value.path)})
        if isinstance(value, str) and "://" not in value:
            return str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111 (Path's raises for ~name)
        return value

    paths = {name: getattr(settings, name) for name in ("train", "eval", "chat_template")}
    return settings.model_copy(update={name: absolute(value) for name, value in paths.items() if value})


def open_store(source: DataSource, settings: DataSettings, tokenizer: Source, tell: Tell) -> Store:
    if is_prepared(source):
        return open_prepared(source, settings, tokenizer, tell)
    store = cached_store(source, settings, tokenizer, tell)
    refusals.refuse_bad_rows(store, settings)  # A run that skipped them may have filled the cache.
    return store


def pack(store: Store, settings: DataSettings, side: Side, home: Path | None = None) -> Rows:
    held_out = settings.held_out
    rule = Rule(settings.seq_len, settings.long_examples == "cut", held_out, side if held_out else "train")
    layout: Layout = "packed" if settings.shuffle or side == "eval" else "packed in order"
    return Rows(store, rule, layout if settings.pack else "unpacked", home)


def pack_ahead(store: Store, settings: DataSettings, tell: Tell) -> Rows:
    """Keep the index beside prepared data, so that a run with the same settings only has to map it."""
    refusals.refuse_bad_rows(store, settings)
    if settings.held_out:
        pack(store, settings, "eval", store.folder)
    return _accept(store, settings, "train", tell, store.folder)


def _accept(store: Store, settings: DataSettings, side: Side, tell: Tell, home: Path | None = None) -> Rows:
    accounting.tell_reading(store, tell)
    accounting.tell_bad_rows(store, tell)
    rows = pack(store, settings, side, home)
    refusals.refuse_long_examples(rows, settings)
    accounting.tell_counts(rows, tell)
    refusals.refuse_if_empty(rows)
    return rows
