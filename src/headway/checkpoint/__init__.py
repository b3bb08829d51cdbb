"""The training state, saved in two tiers: snapshots in the hosts' memory, and durable steps beneath them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headway.checkpoint import steps
from headway.checkpoint.chunks import Damaged
from headway.errors import HeadwayError
from headway.rundir import RunFolder
from headway.shelf import Shelf, cause


def restore(folder: RunFolder, step: int, like: Any) -> Any:
    """Read the arrays that `like` describes, in its layout, whatever layout they were saved from."""
    with _explaining(folder, step) as shelf:
        return steps.read(shelf, step, like)[0]


def read_index(folder: RunFolder, step: int) -> dict[str, Any]:
    """Empty for a step of a run folder of version 1."""
    with _explaining(folder, step) as shelf:
        return {} if steps.has_no_index(shelf, step) else steps.read_index(shelf, step)


@contextmanager
def _explaining(folder: RunFolder, step: int) -> Iterator[Shelf]:
    shelf = folder.shelf()
    try:
        yield shelf
    except Damaged as error:
        raise HeadwayError(
            f"{shelf.path(step)} is damaged: {error}. Move it away, or choose another step. "
            "A resume passes over it by itself."
        ) from error
    except OSError as error:
        raise HeadwayError(
            f"{shelf.path(step)} cannot be read: {cause(error)}. Check that you can reach it, and may read it."
        ) from error
