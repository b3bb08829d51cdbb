"""Bringing a store to completion, in the cache or in a prepared folder."""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from headway.config.data import DataSource
from headway.data import reading
from headway.data.accounting import tell_notes
from headway.data.atomic import write_json
from headway.data.store import (
    MANIFEST,
    Damaged,
    is_manifest,
    read_manifest,
    read_shard_summary,
    shard_folder,
    summarize,
)
from headway.data.tokenizing import Job, Shard
from headway.data.workers import write_locally
from headway.errors import InputError, Tell

Engine = Callable[[Job, Mapping[int, Shard]], Iterator[None]]
"""Has these shards written, here or elsewhere, and yields once for each."""

SECONDS_BETWEEN_REPORTS = 10
BYTES_WORTH_A_REPORT = 16 << 20


def source_files(source: DataSource, tell: Tell) -> list[reading.File]:
    notes: Counter[str] = Counter()
    files = reading.find_files(source.path, notes)
    for file in (file for file in files if Path(file.url).name == MANIFEST):
        with file.open() as stream:
            if is_manifest(stream):
                folder = file.name.removesuffix(MANIFEST).rstrip("/")
                raise InputError(
                    f"{source.path} takes in {folder}, which is prepared data. Such a folder is named by "
                    "its own path, as one source, and must lie on a local or mounted file system."
                )
    tell_notes(source.path, notes, tell)
    return files


def write_shards(
    job: Job, shards: Sequence[Shard], wanted: Iterable[int], tell: Tell, engine: Engine = write_locally
) -> int:
    """Write those of the wanted shards that are absent or damaged, and say how many that was."""
    missing = {number: shards[number] for number in wanted if not _keep_if_whole(job, number)}
    if not missing:
        return 0
    if (size := sum(piece.size for pieces in missing.values() for piece in pieces)) > BYTES_WORTH_A_REPORT:
        tell(f"{job.source.path}: tokenizing {size / 1e6:,.0f} MB")
    reported = time.monotonic()
    for done, _ in enumerate(engine(job, missing), 1):
        if done < len(missing) and time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
            tell(f"{job.source.path}: tokenized {done:,} of {len(missing):,} shards")
            reported = time.monotonic()
    return len(missing)


def write_summary(folder: Path) -> None:
    write_json(folder / "summary.json", summarize(folder, read_manifest(folder)))


def _keep_if_whole(job: Job, number: int) -> bool:
    folder = shard_folder(job.folder, number)
    if not folder.exists():
        return False
    try:
        read_shard_summary(job.folder, number, job.key)
    except Damaged:
        shutil.rmtree(folder, ignore_errors=True)
        return False
    return True
