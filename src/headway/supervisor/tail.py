"""Reading a file as it grows."""

from pathlib import Path

MOST_AT_ONCE = 2**19


class Tail:
    def __init__(self, path: Path) -> None:
        self.path, self._read = path, 0

    def take(self, whole_lines: bool = True) -> str:
        """What the file has gained, up to `MOST_AT_ONCE` bytes."""
        try:
            size = self.path.stat().st_size
            if size == self._read:
                return ""
            with self.path.open("rb") as file:
                self._read = file.seek(self._read if size > self._read else 0)
                gained = file.read(MOST_AT_ONCE)
        except OSError:
            return ""
        if whole_lines:
            # A progress bar ends its lines with a bare carriage return.
            end = max(gained.rfind(b"\n"), gained.rfind(b"\r")) + 1
            gained = gained[:end] if end or len(gained) < MOST_AT_ONCE else gained
        self._read += len(gained)
        return gained.decode(errors="replace")
