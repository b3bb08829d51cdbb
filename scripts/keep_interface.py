"""Write tests/released/interface.txt: the public interface, which every later version must still offer.

Run `python -m scripts.keep_interface` at a release. It needs PyTorch.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import headway
from headway.config import Config
from headway.config.data import DataSource
from headway.config.reading import Columns
from headway.layers import Layer
from scripts.reference import DOCS, choices, commands, is_positional

FILE = DOCS.parent / "tests" / "released" / "interface.txt"
PACKAGES = ("", ".goodput", ".ops", ".layers", ".torch", ".bringup")
SINGLE_NAMES = {
    "headway.sharding": ("RULES", "balanced", "exchange", "gather", "in_order", "own", "shard"),
    "headway.models": ("register",),
}
# Users are handed these, and neither import nor build them. Where they are defined may change.
HANDED = {
    "Account": "headway.goodput.results",
    "Accuracy": "headway.inference",
    "Evaluation": "headway.inference",
    "Fields": "headway.models",
    "FinishedStep": "headway.training.callbacks",
    "Ledger": "headway.goodput.ledger",
    "LoadedModel": "headway.inference",
    "Outcome": "headway.rundir",
    "Prediction": "headway.inference",
    "Reply": "headway.inference",
    "Scope": "headway.layers",
    "Stream": "headway.inference.replying",
    "Verdict": "headway.bringup",
}


def command_lines() -> Iterator[str]:
    for name, _, arguments in commands():
        yield f"command {name}"
        for number, argument in enumerate(arguments, 1):
            flags = [flag for flag in argument.names if flag.startswith("-")]
            for word in flags + [f"argument-{number}"] * is_positional(argument):
                yield f"command {name} {word}"
        yield from (f"required {name} {it.name}" for it in arguments if it.required and it.name[0] == "-")


def setting_lines() -> Iterator[str]:
    sections = {name: type(section) for name, section in Config()}
    for name, section in (sections | {"data.columns": Columns, "data.train[]": DataSource}).items():
        for key, field in section.model_fields.items():
            default = field.default if isinstance(field.default, str | int | float) else None
            yield f"setting {name}.{key} default {json.dumps(default)}"
            yield from (f"setting {name}.{key} takes {value}" for value in choices(field.annotation))


def find(name: str) -> Any:
    """As `from a.b import c` would: `ops.linear` is the function, and not the module that it hides."""
    parent, _, last = name.rpartition(".")
    if not parent:
        return getattr(import_module(HANDED[name]), name) if name in HANDED else import_module(name)
    owner = find(parent)
    return getattr(owner, last) if hasattr(owner, last) else import_module(name)


def members(kind: type) -> set[str]:
    """Its public methods, properties and fields, but for what it inherits from a library."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("headway")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def signature(value: Any) -> str:
    """Without annotations, and with `...` for a default that is no plain value."""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        is_plain = (
            isinstance(parameter.default, str | int | float | None) or parameter.default is parameter.empty
        )
        default = parameter.default if is_plain else ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def python_lines() -> Iterator[str]:
    """A class's members count as public where the docs or the examples show them."""
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", _text(DOCS.glob("*.md")), re.DOTALL))
    shown = set(re.findall(r"\w+", code + _text((DOCS.parent / "examples").rglob("*.py"))))
    for name in [*sorted(_public_names()), *HANDED]:
        value = find(name)
        is_class = inspect.isclass(value)
        is_built = is_class and value.__name__ not in HANDED and not issubclass(value, Exception | Config)
        if name not in HANDED:
            is_called = is_built or (not is_class and inspect.isfunction(inspect.unwrap(value)))
            yield f"python {name}{signature(value) if is_called else ''}"
        # What a constructor takes is in its own line.
        if is_class and (name in HANDED or is_built):
            taken = inspect.signature(value).parameters if is_built else ()
            # A layer's inherited methods are listed once, with `Layer`.
            inherited = members(Layer) if issubclass(value, Layer) and value is not Layer else set()
            for member in sorted(members(value) & shown - {*taken, *inherited}):
                method = getattr(value, member, None)
                yield f"python {name}.{member}{signature(method) if inspect.isfunction(method) else ''}"


def _public_names() -> set[str]:
    names = {f"headway{it}.{name}" for it in PACKAGES for name in find(f"headway{it}").__all__}
    names |= {f"{module}.{name}" for module, some in SINGLE_NAMES.items() for name in some}
    # `headway model new` copies a family's file for the user, with its imports.
    families = (Path(headway.__file__).parent / "models" / "families").glob("*.py")
    for node in (node for file in families for node in ast.parse(file.read_text()).body):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("headway."):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                names |= _functions_of(name) if inspect.ismodule(find(name)) else {name}
    return names


def _functions_of(module: str) -> set[str]:
    functions = inspect.getmembers(find(module), inspect.isfunction)
    return {f"{module}.{name}" for name, it in functions if it.__module__ == module and name[0] != "_"}


def _text(files: Iterator[Path]) -> str:
    return "\n".join(file.read_text() for file in files)


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in (*command_lines(), *setting_lines(), *python_lines())))
