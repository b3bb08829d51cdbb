"""Write docs/settings.md and docs/commands.md from the code's own definitions."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from cyclopts import App, Argument
from pydantic import BaseModel

from headway import cli
from headway.config import Config
from headway.config.data import DataSource
from headway.config.reading import Columns, ReadingSettings

DOCS = Path(__file__).parents[1] / "docs"

SETTINGS = """# Settings

Give them in a TOML file, or as `--set section.key=value`, which overrides the file. A value after `--set` is \
read as TOML, and as plain text where it is not TOML; `null` unsets a setting. An unknown key is refused, with \
the nearest known one. `scripts/reference.py` writes this page.
"""

COMMANDS = """# Commands

`headway COMMAND --help` prints the same, and `headway --version` the version. Results go to standard output, \
and progress and warnings to standard error. A command's own flags override `--set`, which overrides the \
file of [settings](settings.md). `scripts/reference.py` writes this page.
"""

# They mean the same in every command that takes them.
COMMON = ("--config", "--set", "--json")

STATUSES = """## Exit status

| Status | Means |
|--:|---|
| 0 | Success. That includes a run that stopped early, and one that was submitted or requeued. |
| 1 | A run or a check failed. |
| 2 | Bad input: a file, a model, a setting or a flag cannot be used. |
| 128 + N | Signal N stopped it: 130 for Ctrl-C, 143 for SIGTERM, 141 for a closed pipe. A run saves first. |
"""

VARIABLES = """## Environment variables

| Variable | Does |
|---|---|
| `HEADWAY_CACHE` | Holds what Headway can rebuild, such as [tokens](data.md#the-cache) and \
[compiled steps](training.md#the-cache-of-compiled-steps). \
Default: `headway` in `XDG_CACHE_HOME`, or in `~/.cache`. |
| `HEADWAY_FAMILIES` | Files that [add model families](bring-up.md), separated by `:`. |
| `HF_TOKEN`, `HF_HOME`, `HF_HUB_OFFLINE` | Hugging Face's own: the login, the downloads' folder, and no network. |
| `JAX_PLATFORMS`, `CUDA_VISIBLE_DEVICES` | Choose the devices. A run uses all that JAX sees. |
| `JAX_ENABLE_COMPILATION_CACHE` | `false` switches off the cache of compiled steps. |
| `JAX_NUM_CPU_DEVICES` | Makes several devices of a CPU, to try a layout. |
| `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES`, `JAX_PROCESS_ID` | [Place a process](processes.md) in a run. |
| `XLA_FLAGS`, `LIBTPU_INIT_ARGS` | A flag that is given here replaces [Headway's choice](accelerators.md) for it. |
| `XLA_PYTHON_CLIENT_MEM_FRACTION` | The share of a GPU's memory that JAX takes. Headway's default: 0.9. |
| `RAY_ADDRESS` | The cluster that `ray.address = "auto"` and `--ray auto` mean. |
| `HEADWAY_HOST`, `HEADWAY_ATTEMPT`, `HEADWAY_EVENTS` | A supervisor sets them for \
[its program](recovery.md#supervising-your-own-program): the host's name, the attempt's number, and the \
recorder's folder. |

[Object stores](data-files.md#folders-globs-and-urls) and [the exporters](metrics.md) read their clients' usual \
variables.
"""


def settings_page() -> str:
    parts = [SETTINGS]
    for name, section in Config():
        parts.append(_settings_table(f"## {name}", type(section), f"{name}."))
        if name == "data":
            parts.append(_settings_table("### data.columns", Columns, "data.columns."))
            parts.append(_settings_table("### A source in a list", DataSource, "", but=ReadingSettings))
    return "\n".join(parts)


def _settings_table(heading: str, section: type[BaseModel], prefix: str, but: Any = BaseModel) -> str:
    rows = []
    for key, field in section.model_fields.items():
        if key in but.model_fields:
            continue
        meaning = field.description or ""
        if values := choices(field.annotation):
            meaning += f" One of {', '.join(f'`{value}`' for value in values)}."
        is_shown = isinstance(field.default, str | int | float)
        rows.append((f"`{prefix}{key}`", f"`{json.dumps(field.default)}`" if is_shown else "", meaning))
    opening = "" if heading.startswith("## ") else f"{section.__doc__}\n\n"
    return f"{heading}\n\n{opening}{_table(('Key', 'Default', 'Meaning'), rows)}"


def choices(annotation: Any) -> tuple[str, ...]:
    """The values of a setting that takes only some, or may be unset."""
    kinds = [annotation] if get_origin(annotation) is Literal else get_args(annotation)
    kinds = [kind for kind in kinds if kind is not type(None)]
    return get_args(kinds[0]) if len(kinds) == 1 and get_origin(kinds[0]) is Literal else ()


def commands(app: App = cli.app, name: str = "headway") -> Iterator[tuple[str, str, list[Argument]]]:
    """Each one's name, description and arguments."""
    if app.default_command:
        description = (inspect.getdoc(app.default_command) or "").partition("\n\nParameters\n")[0]
        yield name, description, list(app.assemble_argument_collection(parse_docstring=True))
    for word in app:
        if not word.startswith("-"):
            yield from commands(app[word], f"{name} {word}")


def commands_page() -> str:
    found = list(commands())
    overview = [
        (f"[`{name.partition(' ')[2]}`](#{name.replace(' ', '-')})", _code(description.partition("\n")[0]))
        for name, description, _ in found
    ]
    common = {it.name: _meaning(it) for *_, arguments in found for it in arguments if it.name in COMMON}
    parts = [COMMANDS, _table(("Command", "Does"), overview)]
    parts.append(_table(("Common flag", "Meaning"), [(f"`{name}`", common[name]) for name in COMMON]))
    parts += [_command_section(*command) for command in found]
    return "\n".join([*parts, STATUSES, VARIABLES])


def _command_section(name: str, description: str, arguments: list[Argument]) -> str:
    words = [_usage(it) for it in arguments if it.required or is_positional(it)]
    usage = [name, *sorted(words, key=lambda word: word.startswith("-- "))]
    own = [it for it in arguments if it.name not in COMMON]
    rows = [(_names(it), _default(it), _meaning(it)) for it in own]
    common = ", ".join(f"`{it.name}`" for it in arguments if it.name in COMMON)
    parts = [f"## {name}\n", f"    {' '.join(usage)}\n", f"{_code(description)}\n"]
    parts += [_table(("Argument", "Default", "Meaning"), rows)] if rows else []
    return "\n".join(parts + ([f"Common flags: {common}.\n"] if common else []))


def is_positional(argument: Argument) -> bool:
    return argument.field_info.kind != inspect.Parameter.KEYWORD_ONLY


def _names(argument: Argument) -> str:
    is_either = argument.field_info.kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [argument.name.lstrip("-").upper()] * is_either + list(argument.names)
    return ", ".join(f"`{name}`" for name in names)


def _usage(argument: Argument) -> str:
    name = argument.name.lstrip("-").upper()
    if not is_positional(argument):
        return f"{argument.name} FOLDER" if name in ("OUT", "TO") else f"{argument.name} {name}"
    if name == "COMMAND":
        return "-- COMMAND..."
    if argument.field_info.kind == inspect.Parameter.VAR_POSITIONAL:
        return f"[{name}...]"
    return name if argument.required else f"[{name}]"


def _default(argument: Argument) -> str:
    default = argument.field_info.default
    is_shown = isinstance(default, str | int | float | Path) and not isinstance(default, bool)
    return "Required" if argument.required else f"`{default}`" if is_shown else ""


def _meaning(argument: Argument) -> str:
    return _code(argument.parameter.help or "")


def _code(text: str) -> str:
    """Flags and settings, which a help text leaves bare, between backticks."""
    names = rf"(?<![\w-])--[a-z][a-z-]*|\b(?:{'|'.join(Config.model_fields)})\.(?!toml|json)[a-z_]+"
    return re.sub(rf"`[^`]*`|({names})", lambda match: f"`{match[1]}`" if match[1] else match[0], text)


def _table(head: tuple[str, ...], rows: list[Any]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) for row in (head, *rows)]
    return f"| {lines[0]} |\n{'|---' * len(head)}|\n" + "".join(f"| {line} |\n" for line in lines[1:])


PAGES = {DOCS / "settings.md": settings_page, DOCS / "commands.md": commands_page}

if __name__ == "__main__":
    for page, render in PAGES.items():
        page.write_text(render())
