"""What users are told: notes, and errors whose message the command line prints with no traceback."""

import sys
from collections.abc import Callable
from contextlib import suppress

Tell = Callable[[str], None]


def tell(text: str) -> None:
    """A log that is full or closed must not stop a run: Ctrl-C also ends the `tee` that it writes to."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def tell_nobody(text: str) -> None:
    pass


def first_line(error: object) -> str:
    """Of a library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


class HeadwayError(Exception):
    """A run or a check failed. The message names the cause and the fix."""

    exit_status = 1


class InputError(HeadwayError):
    """A file, model or setting cannot be used. The message names the place, the cause and the fix."""

    exit_status = 2


class LaterVersion(InputError):
    """What a later release stored may mean something else, so none of it is read."""


def refuse_later(stored: object, version: int, newest: int) -> None:
    if version > newest:
        raise LaterVersion(
            f"{stored} has format version {version}, and this Headway reads up to {newest}. Upgrade Headway."
        )


class Interrupted(HeadwayError):
    """A signal stopped a run, after its state was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
