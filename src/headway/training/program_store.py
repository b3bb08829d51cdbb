"""A folder of compiled programs. Loading one runs its code, so only this user's or this run's own are given back."""

import hmac
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

SUFFIX = ".program"
SIGNATURE_BYTES = 32


@dataclass(frozen=True)
class ProgramStore:
    """Nothing here fails: what cannot be written, read or trusted is absent."""

    folder: Path
    secret: str | None = None
    """With one, its signature vouches for an entry. Without, nobody else may be able to write here."""
    most_bytes: int | None = None

    def read(self, key: str) -> bytes | None:
        try:
            stored = self._read_file(key + SUFFIX)
        except OSError:
            return None
        signature, content = stored[:SIGNATURE_BYTES], stored[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(key, content)):
            return None
        with suppress(OSError):
            os.utime(self.folder / (key + SUFFIX))
        return content

    def write(self, key: str, content: bytes) -> None:
        draft = self.folder / f"{key}.{uuid.uuid4().hex}.partial"
        with suppress(OSError):
            try:
                self.folder.mkdir(0o777 if self.secret else 0o700, parents=True, exist_ok=True)
                if self.is_open_to_others() or not self._make_room(SIGNATURE_BYTES + len(content)):
                    return
                with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                    file.write(self._signature(key, content) + content)
                draft.replace(self.folder / (key + SUFFIX))
            finally:
                draft.unlink(missing_ok=True)

    def is_open_to_others(self) -> bool:
        with suppress(OSError):
            return not self._trusts(self.folder.stat())
        return False

    def _read_file(self, name: str) -> bytes:
        """What is checked is what was opened, so nothing can be swapped in between."""
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not self._trusts(os.fstat(folder)):
                return b""
            with open(name, "rb", opener=partial(os.open, dir_fd=folder)) as file:
                return file.read() if self._trusts(os.fstat(file.fileno())) else b""
        finally:
            os.close(folder)

    def _trusts(self, status: os.stat_result) -> bool:
        return bool(self.secret) or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)

    def _signature(self, key: str, content: bytes) -> bytes:
        """It covers the key, so that an entry is worth nothing under another's name."""
        return hmac.digest(f"{self.secret or ''}/{key}".encode(), content, "sha256")

    def _make_room(self, needed: int) -> bool:
        """Remove what was used longest ago, which in time includes the drafts of writers that were killed."""
        if self.most_bytes is None:
            return True
        if needed > self.most_bytes:
            return False
        files = []
        for path in (path for path in self.folder.iterdir() if path.suffix in (SUFFIX, ".partial")):
            with suppress(FileNotFoundError):
                files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (needed := needed + size) > self.most_bytes:
                path.unlink(missing_ok=True)
        return True
