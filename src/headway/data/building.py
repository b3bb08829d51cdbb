"""Bringing a store to completion, and the cache of stores that runs share."""

import hashlib
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from headway.cache import cache_folder
from headway.config.data import DataSettings, DataSource
from headway.data import reading
from headway.data.accounting import tell_notes
from headway.data.atomic import cannot_write, write_json
from headway.data.recipe import key_of, recipe
from headway.data.store import (
    MANIFEST,
    Damaged,
    Store,
    is_manifest,
    read_manifest,
    read_shard_summary,
    shard_folder,
    summarize,
    write_manifest,
)
from headway.data.tokenizing import Job, Shard, divide, shard_bytes
from headway.data.workers import write_locally
from headway.errors import InputError, Tell
from headway.hub import Source

Engine = Callable[[Job, Mapping[int, Shard]], Iterator[None]]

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


def cached_store(source: DataSource, settings: DataSettings, tokenizer: Source, tell: Tell) -> Store:
    """The source's tokens, made now unless the cache has them."""
    files = source_files(source, tell)
    shards = divide(files, source, shard_bytes(files))
    # A file's name can tell how to read it; its folder cannot.
    known = {file: (reading.fingerprint(file), Path(file.url).name) for file in files}
    pieces = [[(known[piece.file], piece.start, piece.stop) for piece in shard] for shard in shards]
    key = key_of([pieces, recipe(source, settings, tokenizer), _code_fingerprint()])
    folder = cache_folder("tokens") / key
    with suppress(Damaged):
        return Store(folder, source.path, shards)

    with _one_builder(folder, source.path, tell):
        write_manifest(folder, {"key": key, "shards": len(shards)}, source.pairs)
        write_shards(Job(folder, key, source, settings, tokenizer), shards, range(len(shards)), tell)
        write_summary(folder)
    return Store(folder, source.path, shards)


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


@contextmanager
def _one_builder(folder: Path, name: str, tell: Tell) -> Iterator[None]:
    """Saves a second builder the work. Shards appear atomically, so nothing else rests on the lock."""
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=2)
        except Timeout:
            tell(f"{name}: waiting for another process, which is tokenizing the same data")
            lock.acquire()
    except NotImplementedError:  # This file system has no locks.
        pass
    except OSError as error:
        raise cannot_write(folder.parent, error) from error
    try:
        yield
    finally:
        lock.release()


@cache
def _code_fingerprint() -> str:
    """Any change to the code that makes tokens retires the cache, so nobody has to remember to."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
