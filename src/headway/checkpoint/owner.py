"""Which run a `checkpoint.path` belongs to: two runs in one place would resume and delete each other's steps."""

import json
from contextlib import suppress

from headway.checkpoint import steps
from headway.checkpoint.chunks import Damaged
from headway.errors import InputError, refuse_later
from headway.shelf import Shelf

FILE = "headway-run.json"
VERSION = 1


def of(shelf: Shelf) -> str | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        fields = json.loads(shelf.read(FILE))
        refuse_later(shelf.path(FILE), fields["version"], VERSION)
        return fields["run"]
    # Steps that were moved here by hand.
    for step in shelf.steps():
        with suppress(Damaged):
            return steps.read_index(shelf, step)["notes"]["run"]
    return None


def claim(shelf: Shelf, run: str) -> None:
    shelf.write(FILE, json.dumps({"version": VERSION, "run": run}).encode())


def refuse_anothers(shelf: Shelf, run: str) -> None:
    if (numbers := shelf.numbers()) and of(shelf) != run:
        raise InputError(
            f"checkpoint.path: {shelf.path(max(numbers))} is not this run's, and its checkpoints would replace "
            "it. Give each run a path of its own; to resume a run, give its folder as --out."
        )
