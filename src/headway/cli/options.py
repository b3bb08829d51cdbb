"""Options and output that the commands share."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from headway.errors import tell as tell

if TYPE_CHECKING:
    from headway.config import Config

ConfigFile = Annotated[Path | None, Parameter(name="--config", help="A TOML file of settings.")]
Sets = Annotated[
    list[str] | None,
    Parameter(
        name="--set", help="A setting, as section.key=value. May be repeated.", negative="", json_list=False
    ),
]
DataFiles = Annotated[list[str] | None, Parameter(name="--data", negative="", json_list=False)]
DryRun = Annotated[
    bool, Parameter(help="Print what would be submitted to cluster.engine, and stop.", negative="")
]
Json = Annotated[bool, Parameter(name="--json", help="Print only JSON on standard output.", negative="")]


def settings(config_file: Path | None, sets: list[str] | None, values: Mapping[str, Any]) -> "Config":
    """The file's settings, under `--set`, under the command's own flags."""
    from headway.config import load

    return load(config_file, sets or (), values)


def one_or_all(files: list[str] | None) -> str | list[str] | None:
    return files[0] if files and len(files) == 1 else files


@contextmanager
def libraries_off_standard_output() -> Iterator[None]:
    """Gloo announces each connection there, from C++."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)
