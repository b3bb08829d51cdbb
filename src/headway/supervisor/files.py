"""The supervisor's files in the run folder."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

VERSION = 1


class Files:
    def __init__(self, run: Path) -> None:
        self.run = run
        self.folder = run / "supervisor"
        self.contact = self.folder / "controller.json"
        self.status = self.folder / "status.json"
        self.fence = self.folder / "attempt"
        self.compiled = self.folder / "compiled"

    def read(self, path: Path) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, AttributeError):
            if (fields := json.loads(path.read_bytes())).get("version") == VERSION:
                return fields
        return None

    def write(self, path: Path, fields: dict[str, Any], mode: int = 0o666) -> None:
        partial = path.with_name(f".{path.name}.partial")
        partial.unlink(missing_ok=True)
        with open(partial, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(json.dumps({"version": VERSION, **fields}) + "\n")
        partial.replace(path)

    def last_attempt(self) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int(self.fence.read_bytes())
        return 0

    def admit_only(self, attempt: int) -> None:
        """Fence off every other attempt. Written in place and at one width, so that it works on a full disk."""
        file = os.open(self.fence, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(file, b"%12d\n" % attempt)
        finally:
            os.close(file)

    def append(self, folder: str, name: str, text: str) -> None:
        """What cannot be logged must not stop the run."""
        path = self.run / folder / Path(name).name
        with suppress(OSError):
            if not path.parent.is_dir():
                path.parent.mkdir()
            with path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(text)
