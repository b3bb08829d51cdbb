"""Python's own settings, for the seconds in which a run starts."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 100_000
SECONDS_BETWEEN_THREADS = 0.0005


@contextmanager
def starting_up() -> Iterator[None]:
    """Imports and tracing make many objects and little garbage, and they keep the threads that read files waiting."""
    (objects, *older), seconds = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(objects and max(objects, OBJECTS_BETWEEN_COLLECTIONS), *older)
    sys.setswitchinterval(min(seconds, SECONDS_BETWEEN_THREADS))
    try:
        yield
    finally:
        gc.set_threshold(objects, *older)
        sys.setswitchinterval(seconds)
