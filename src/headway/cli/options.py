"""Options and output that the commands share."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators

from headway.errors import InputError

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
Switch = Annotated[bool, Parameter(negative="", show_default=False)]
DryRun = Annotated[Switch, Parameter(help="Print what would be submitted to cluster.engine, and stop.")]
Json = Annotated[Switch, Parameter(name="--json", help="Print only JSON on standard output.")]
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Text = Annotated[str, Parameter(allow_leading_hyphen=True)]


def settings(config_file: Path | None, sets: list[str] | None, values: Mapping[str, Any]) -> "Config":
    """The file's settings, under `--set`, under the command's own flags."""
    from headway.config import load

    return load(config_file, sets or (), values)


def one_file(positional: Path | None, config: Path | None) -> Path | None:
    """For a command that also takes its file of settings as an argument."""
    if positional and config:
        raise InputError(f"two files of settings were given, {positional} and {config}. Give one.")
    return positional or config


def one_or_all(files: Sequence[str] | None) -> str | list[str] | None:
    return None if not files else files[0] if len(files) == 1 else list(files)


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
