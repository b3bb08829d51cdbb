"""Taking a folder for a run: is it fit for one, does it hold other files, and is another process using it?"""

import fcntl
import os
import re
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from headway.config import Config
from headway.errors import InputError
from headway.rundir import RunFolder


def folder_for_training(config: Config) -> RunFolder:
    """The folder of `train.out`, unless a run there would lose its checkpoints or change its inputs."""
    out = config.train.out
    assert out is not None
    if "://" in out:
        raise InputError(f"{out}: a run folder cannot be a URL. Give --out a local or mounted folder.")
    # Orbax takes its own path for a glob, and then saves checkpoints that cannot be read.
    if odd := re.search(r"[\[*?\udc80-\udcff]", str(_real(out))):
        raise InputError(
            f"{_real(out)}: checkpoints cannot be kept under a path with {odd[0]!r} in it. "
            "Choose an --out whose whole path is UTF-8, without [, * or ?."
        )
    for name in filter(None, (config.model.source, config.model.tokenizer)):
        # A folder with a Hub id's name would be taken for that model.
        hides = not os.path.lexists(_real(name)) and _real(out).is_relative_to(_real(name))
        if hides or _real(name) == _real(out):
            raise InputError(f"{out} would hide {name}, which the run starts from. Choose another --out.")
    for source in config.data.sources("train") + config.data.sources("eval"):
        if _real(out).is_relative_to(folder := _real(source.path)) and folder.is_dir():
            raise InputError(
                f"{out} is inside the data folder {source.path}, so the run's own files would be read "
                "as data. Choose an --out elsewhere."
            )
    return RunFolder(Path(out).expanduser())


@contextmanager
def claim(run: RunFolder, keep: bool = False) -> Iterator[None]:
    """Hold the folder against other processes. The lock dies with the process, so it is never stale.

    `keep` is for a folder that is another program's, and so never becomes a run of Headway's own.
    """
    new = not _real(run.path).exists()
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        lock = (run.path / ".lock").open("a+b", buffering=0)
    except OSError as error:
        raise InputError(
            f"{run.path}: the run folder cannot be written ({error.strerror}). Choose another --out."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            owner = lock.read().decode(errors="replace") or "not known"
            raise InputError(
                f"{run.path} is in use by another process ({owner}). Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"{run.path}: this file system has no locks ({error.strerror}). "
                "Mount it with flock support, or choose another --out."
            ) from None
        if not keep:
            _refuse_foreign_files(run)
        with suppress(OSError):
            lock.truncate(0)
            lock.write(f"pid {os.getpid()} on {socket.gethostname()}".encode())
        try:
            yield
        finally:
            if new and not keep and not run.is_run():
                _remove_if_unused(run)


def _remove_if_unused(run: RunFolder) -> None:
    """Whatever someone else has put here in the meantime stays."""
    shutil.rmtree(run.events, ignore_errors=True)
    shutil.rmtree(run.path / "supervisor", ignore_errors=True)
    with suppress(OSError):
        (run.path / ".lock").unlink()
        run.path.rmdir()


def _refuse_foreign_files(run: RunFolder) -> None:
    for path in (run.config_file, run.metrics_file, run.reference_file, run.checkpoints, run.model):
        if path.exists() and not run.is_run():
            raise InputError(
                f"{run.path} is not a run folder, and a run would overwrite its {path.name}. "
                "Choose a new or empty folder for --out."
            )


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  Path's own raise on odd names.
