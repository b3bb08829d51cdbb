"""The place that holds a run's durable steps: a disk, a mount or an object store.

A step is whole or invisible. On a disk it is written as a draft and then renamed. Object stores, and the FUSE
mounts that front them, cannot rename a folder at once, so there a step counts when it has its commit file.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from headway.errors import InputError, first_line

# Orbax's names, so that it too knows which steps are whole.
COMMIT_FILE = "commit_success.txt"
DRAFT = ".orbax-checkpoint-tmp"
EXTRAS = {"s3": "s3", "gs": "gcs"}
MOUNT_IS_AWAY = (errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ECONNABORTED)


class Away(OSError):
    """The store does not answer now, and may later. This says nothing of what it holds."""


class Shelf:
    """Names are relative to `location`. Every failure is an `OSError`."""

    def __init__(self, location: str | Path) -> None:
        self.location = str(location).rstrip("/")
        self.is_remote = "://" in self.location

    def __str__(self) -> str:
        return self.location

    def path(self, name: str | int) -> str:
        return f"{self.location}/{name}"

    def steps(self) -> list[int]:
        """The whole ones, oldest first."""
        return sorted(step for step in self.numbers() if self.renames or COMMIT_FILE in self.names(str(step)))

    def numbers(self) -> list[int]:
        return [int(name) for name in self.names("") if name.isdecimal() and name == str(int(name))]

    def begin(self, step: int, start: int) -> str:
        """The folder in which every host of this start writes the step."""
        if self.renames:
            return f"{step}{DRAFT}-{start}"
        self.remove(f"{step}/{COMMIT_FILE}")
        return str(step)

    def commit(self, draft: str, step: int) -> None:
        if not self.renames:
            self.write(f"{draft}/{COMMIT_FILE}", b"whole\n")
        elif draft in self.names(""):  # An earlier attempt may have failed after the rename.
            self.write(f"{draft}/{COMMIT_FILE}", b"whole\n")
            for folder, _, _ in os.walk(self.path(draft)):
                _sync(folder)
            self.discard(step)
            Path(self.path(draft)).rename(self.path(step))
            _sync(self.location)

    def hide(self, step: int, suffix: str) -> str:
        """Make a step invisible at once. Returns the name that its files then have."""
        if not self.renames:
            self.remove(f"{step}/{COMMIT_FILE}")
            return str(step)
        self.remove(name := f"{step}{suffix}")
        with suppress(FileNotFoundError):
            Path(self.path(step)).rename(self.path(name))
        return name

    def discard(self, step: int) -> None:
        self.remove(self.hide(step, DRAFT))

    def sweep(self, but: str) -> None:
        """Remove what saves that never ended have left."""
        unfinished = [
            name for name in self.names("") if name.partition(DRAFT)[0].isdecimal() and DRAFT in name
        ]
        for name in {*unfinished, *map(str, set(self.numbers()) - set(self.steps()))} - {but}:
            self.remove(name)

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError), self._asking():
            if self.is_remote:
                listed = self._store.ls(self.path(folder), detail=False)
                return [path.rstrip("/").rpartition("/")[2] for path in listed]
            return [path.name for path in Path(self.path(folder)).iterdir()]
        return []

    def files(self, folder: str) -> set[str]:
        """All that are in a folder, at any depth."""
        top = self.path(folder).rpartition("://")[2]
        with self._asking():
            if self.is_remote:
                found = self._store.find(self.path(folder))
            else:
                found = [f"{place}/{name}" for place, _, names in os.walk(top) for name in names]
        return {path.removeprefix(f"{top}/") for path in found}

    def read(self, name: str) -> bytes:
        with self._asking():
            return (
                self._store.cat_file(self.path(name))
                if self.is_remote
                else Path(self.path(name)).read_bytes()
            )

    def write(self, name: str, data: bytes) -> None:
        with self._asking():
            if self.is_remote:
                self._store.pipe_file(self.path(name), data)
                return
            path = Path(self.path(name))
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._asking():
            if self.is_remote:
                self._store.rm(self.path(name), recursive=True)
            elif Path(self.path(name)).is_dir():
                shutil.rmtree(self.path(name))
            else:
                Path(self.path(name)).unlink()

    @cached_property
    def renames(self) -> bool:
        if self.is_remote:
            return False
        import psutil

        folder = Path(os.path.realpath(self.location))
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        kind = next((kinds[above] for above in (folder, *folder.parents) if above in kinds), "")
        return kind.partition(".")[0] not in ("fuse", "macfuse")

    @cached_property
    def _store(self) -> Any:
        import fsspec

        protocol = self.location.partition("://")[0]
        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if protocol == "s3":
            # A save tries again by itself, and says so. The client's own attempts would hide a fault for a minute.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "read_timeout": 60} | configured
        try:
            store = fsspec.filesystem(protocol, **options)
        except ImportError as error:
            raise InputError(
                f"{self}: checkpoints on {protocol}:// need a package that is missing. "
                f"Run: pip install 'headway[{EXTRAS[protocol]}]'"
            ) from error
        store.retries = 2
        return store

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Each store's client has errors of its own, with no common base."""
        try:
            yield
        except (InputError, FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            number = getattr(error, "errno", None)
            if self.is_remote or number in MOUNT_IS_AWAY or (number == errno.EIO and not self.renames):
                raise Away(cause(error)) from error
            raise


def cause(error: BaseException) -> str:
    return first_line(getattr(error, "strerror", None) or error)


def _sync(folder: str) -> None:
    """So that the folder's entries survive a power cut. Not every file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)
