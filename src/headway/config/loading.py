"""Settings to and from TOML, with one clear message for each thing that is wrong."""

import codecs
import json
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from headway.config.nearest import nearest
from headway.config.settings import Config
from headway.errors import InputError

# Either one sets the length of a run, so giving one on the command line retires the file's other.
_RIVALS = {"train.steps": "epochs", "train.epochs": "steps"}


def load(
    file: Path | None = None,
    sets: Iterable[str] = (),
    values: Mapping[str, Any] | None = None,
    complete: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Config:
    """The file's settings, under the `section.key=value` texts, under the values that are not None.

    `complete` may add to the sections before they are checked.
    """
    tree = nested(read_toml(file)) if file else {}
    overrides = dict(map(_parse_set, sets))
    overrides.update({key: value for key, value in (values or {}).items() if value is not None})
    for key, rival in _RIVALS.items():
        if key in overrides and isinstance(tree.get("train"), dict):
            tree["train"].pop(rival, None)
    for key, value in overrides.items():
        _assign(tree, key, value)
    return validate(complete(tree), str(file or ""), overrides)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keys such as "train.steps" moved into their sections."""
    tree: dict[str, Any] = {}
    for key in sorted(values, key=lambda key: str(key).count(".")):
        _assign(tree, str(key), values[key])
    return tree


def validate(tree: Mapping[str, Any], file: str = "", overridden: Iterable[str] = ()) -> Config:
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        faults: dict[str, list[Any]] = {}
        for fault in error.errors():
            faults.setdefault(".".join(map(str, fault["loc"][:2])), []).append(fault)
        from_file = {
            key for key in faults if not any(f"{name}.".startswith(f"{key}.") for name in overridden)
        }
        lines = [
            (f"{file}: " if file and key in from_file else "") + _explain(key, found)
            for key, found in faults.items()
        ]
        raise InputError("\n".join(lines)) from None


def read_toml(file: Path) -> dict[str, Any]:
    try:
        raw = file.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(raw.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file}: the settings cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{file}: this is not valid TOML: {error}. Write key = value under a [section], with text in "quotes".'
        ) from None


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))


def _parse_set(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if key.endswith(" "):  # Spaced as in a file: key = value.
        value = value.lstrip(" ")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"--set {text}: write it as section.key=value, as in --set train.steps=100.")
    if key in _text_keys() and not value.startswith(('"', "'")):
        return key, None if value == "null" else value
    if value in ("True", "False"):
        return key, value == "True"
    try:
        (parsed,) = tomllib.loads(f"value = {value}").values()
    except ValueError:
        try:
            return key, json.loads(value)
        except ValueError:
            return key, value
    return key, parsed


def _text_keys() -> set[str]:
    """Keys that only take text, whose value stays as typed unless it is null: a revision of 1234567 is not a number."""
    return {
        f"{name}.{key}"
        for name, section in Config()
        for key, field in type(section).model_fields.items()
        if field.annotation in (str, str | None)
    }


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *path, last = key.split(".")
    for name in path:
        tree = tree.setdefault(name, {})
        if not isinstance(tree, dict):
            raise InputError(f"{key}: {name} already has a value, so it cannot hold {last}. Give only one.")
    tree[last] = value


def _explain(key: str, faults: list[Any]) -> str:
    first = faults[0]
    if first["type"] == "extra_forbidden" and len(first["loc"]) <= 2:
        if len(first["loc"]) == 1 and isinstance(first["input"], dict) and first["input"]:
            key += f".{next(iter(first['input']))}"
        return f"the setting {key} is unknown. The nearest known one is {nearest(key)}."
    if first["type"] == "model_type" and len(first["loc"]) == 1:
        example = next(known for known in Config().flat() if known.startswith(f"{key}."))
        return f"{key} is a section, not a setting. Name one of its keys, such as {example}."
    reasons = "; or ".join(dict.fromkeys(map(_reason, faults)))
    if len(first["loc"]) < 2:
        return f"{key}: {reasons}." if key else f"{reasons}."
    return f"{key} = {json.dumps(first['input'], default=str, ensure_ascii=False)} cannot be used: {reasons}."


def _reason(fault: Any) -> str:
    if fault["type"] == "extra_forbidden":
        return f'it has no key "{fault["loc"][-1]}"'
    if fault["type"] == "missing":
        return f'it needs the key "{fault["loc"][-1]}"'
    return str(fault["msg"]).removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
