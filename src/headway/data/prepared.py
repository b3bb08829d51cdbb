"""Data that is tokenized ahead of time into a folder, which then stands in for its source."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headway.config.data import DataSettings, DataSource
from headway.config.formatting import FormattingSettings
from headway.config.reading import ReadingSettings
from headway.data import formatting, reading
from headway.data.atomic import PARTIAL
from headway.data.building import Engine, source_files, write_shards, write_summary
from headway.data.recipe import key_of, reading_settings, recipe
from headway.data.store import (
    MANIFEST,
    VERSION_OF_PAIRS,
    Store,
    is_store,
    missing_shards,
    read_manifest,
    write_manifest,
)
from headway.data.tokenizing import Job, divide, shard_bytes
from headway.data.workers import write_locally
from headway.errors import InputError, Tell
from headway.hub import Source

# Up to this size files are known by their content. Past it, each task of an array would read them all.
HASHED_BYTES = 1 << 30


def prepare(
    source: DataSource,
    settings: DataSettings,
    tokenizer: Source,
    folder: Path,
    tell: Tell,
    *,
    part: tuple[int, int] = (0, 1),
    engine: Engine = write_locally,
) -> Store | None:
    """Write what the folder lacks of part I of N. Returns the store once no part is missing."""
    if is_prepared(source):
        raise InputError(f"{source.path} is prepared already. Train on it with --data {source.path}.")
    _refuse_unfit_folder(folder, source)
    files = source_files(source, tell)
    made_from = {"files": _identify(files), **recipe(source, settings, tokenizer)}
    if is_store(folder):
        manifest = read_manifest(folder)
        _refuse_another_job(folder, manifest["made_from"], made_from)
        shards = divide(files, source, manifest["shard_bytes"])
    else:
        size = min(shard_bytes(files), -(-sum(file.size for file in files) // part[1]) or 1)
        shards = divide(files, source, size)
        manifest = {
            "key": key_of([made_from, size]),
            "shards": len(shards),
            "shard_bytes": size,
            "parts": part[1],
            "source": source.path,
            "tokenizer": tokenizer.name,
            "vocabulary": _vocabulary(tokenizer),
            "formatting": formatting.token_settings(settings),
            "made_from": made_from,
        }
        write_manifest(folder, manifest, source.pairs)

    wanted = range(part[0], len(shards), part[1])
    job = Job(folder.absolute(), manifest["key"], source, settings, tokenizer)
    written = write_shards(job, shards, wanted, tell, engine)
    tell(f"{folder}: shards written: {written:,}; already there: {len(wanted) - written:,}")
    if part[1] > len(shards):
        tell(f"{source.path} has fewer shards ({len(shards):,}) than tasks, so some tasks have no work.")
    if missing := missing_shards(folder, range(len(shards))):
        tell(f"{folder}: shards that other tasks have yet to write: {len(missing):,} of {len(shards):,}")
        return None
    write_summary(folder)
    return Store(folder, str(folder))


def is_prepared(source: DataSource) -> bool:
    return is_store(_local_path(source))


def open_prepared(source: DataSource, settings: DataSettings, tokenizer: Source, tell: Tell) -> Store:
    folder = _local_path(source)
    manifest = read_manifest(folder)
    if missing := missing_shards(folder, range(manifest["shards"])):
        parts = manifest["parts"]
        tasks = [f"--shard {part}/{parts}" for part in sorted({number % parts for number in missing})]
        how = (
            f" with {', '.join(tasks[:5])}{' and others' if len(tasks) > 5 else ''}"
            if parts > 1
            else " again"
        )
        raise InputError(
            f"{source.path} is incomplete: it lacks {len(missing):,} of its {manifest['shards']:,} shards. "
            f"Run `headway data prepare`{how} to finish it."
        )
    if source.pairs != (manifest["version"] == VERSION_OF_PAIRS):
        raise InputError(
            f'{source.path} was prepared without train.objective = "dpo", so it has no pairs. Prepare it with that.'
            if source.pairs
            else f'{source.path} holds preference pairs. Set train.objective = "dpo".'
        )
    if manifest["vocabulary"] != _vocabulary(tokenizer):
        raise InputError(
            f"{source.path} was prepared with the tokenizer of {manifest['tokenizer']}, and {tokenizer.name} "
            "has another. Prepare the data again with this model."
        )

    defaults, kept = formatting.token_settings(FormattingSettings()), []
    for name, value in formatting.token_settings(settings).items():
        then = manifest["formatting"].get(name, defaults[name])
        if value not in (defaults[name], then):
            raise InputError(
                f"{source.path} was prepared with another data.{name}, and its tokens cannot change now. "
                "Remove the setting, or prepare the data again with it."
            )
        if value != then:
            kept.append(f"data.{name}" + ("" if name == "chat_template" else f" = {json.dumps(then)}"))
    if kept:
        tell(
            f"{source.path}: It keeps what it was prepared with: {', '.join(kept)}. "
            "Other data and generation follow only the settings that are given now."
        )
    elif manifest["made_from"]["formatting"] != formatting.fingerprint(tokenizer, settings):
        tell(f"{source.path}: It keeps the chat template and settings that it was prepared with.")
    defaults = reading_settings(ReadingSettings())
    for name, value in reading_settings(source).items():
        if value not in (defaults[name], manifest["made_from"]["reading"].get(name)):
            tell(f"{source.path}: It is prepared already, so data.{name} does not apply to it.")
    return Store(folder, source.path)


def _local_path(source: DataSource) -> Path:
    return Path(os.path.expanduser(source.path.removeprefix("file://")))  # noqa: PTH111 (Path's raises for ~name)


def _identify(files: Sequence[reading.File]) -> str:
    small = sum(file.size for file in files) <= HASHED_BYTES
    return key_of([(Path(f.url).name, reading.fingerprint(f) if small else f.stamp) for f in files])


def _vocabulary(tokenizer: Source) -> str:
    """Names how text becomes ids. A fine-tuned model, with another template or end token, has the same."""
    files = tokenizer.files(["tokenizer.json"]) or tokenizer.files(
        ["tokenizer.model", "vocab.json", "merges.txt"]
    )
    return key_of([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])


def _refuse_unfit_folder(folder: Path, source: DataSource) -> None:
    if folder.resolve().is_relative_to(_local_path(source).resolve()):
        raise InputError(
            f"{folder} would become a part of the data in {source.path}. Give --to another folder."
        )
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --to a new folder.")
    # Another task of the array may be writing the manifest at this moment.
    names = {entry.name for entry in folder.iterdir()} - {PARTIAL} if folder.exists() else set()
    if names and not is_store(folder):
        raise InputError(f"{folder} holds other files, and no {MANIFEST}. Give --to a new folder.")


def _refuse_another_job(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    causes = {
        "files": "from other files, or from these before they changed",
        "versions": "by another version of Headway",
        "reading": "with other settings for reading the files, or for another train.objective",
        "formatting": "with another tokenizer, chat template, setting for them, or version of transformers",
    }
    for name, cause in causes.items():
        if before.get(name) != now[name]:
            raise InputError(f"{folder} was prepared {cause}. Give --to a new folder, or delete this one.")
