"""A file that readers find whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to. That file replaces `path` if the block ends well, and is removed otherwise."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
