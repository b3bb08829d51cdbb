"""The cache of stores that runs share."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from headway.cache import cache_folder
from headway.config.data import DataSettings, DataSource
from headway.data import reading
from headway.data.atomic import cannot_write
from headway.data.building import source_files, write_shards, write_summary
from headway.data.recipe import key_of, recipe
from headway.data.store import (
    Damaged,
    Store,
    write_manifest,
)
from headway.data.tokenizing import Job, divide, shard_bytes
from headway.errors import Tell
from headway.hub import Source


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
