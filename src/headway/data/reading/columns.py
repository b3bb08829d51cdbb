"""The values of `data.columns`: a column, a path into one, or a format string over several."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from headway.data.conversation import BadRow
from headway.data.reading.parsing import unpack
from headway.data.reading.values import as_json, as_text, is_empty, plain_name, quote, quote_all

# Other braces, such as those of JSON in a prompt, stand for themselves.
FIELD = re.compile(r"\{\{|\}\}|\{(\w[^{}\"\n]*)\}")


@dataclass(frozen=True)
class Column:
    paths: tuple[str, ...]
    literals: tuple[str, ...] = ()
    """What stands before, between and after the paths of a format string. A bare path has none."""

    @cached_property
    def names(self) -> set[str]:
        """The plain names of the columns that it may read."""
        return {plain_name(name) for path in self.paths for name in (path, *_steps(path)[:1])}

    @cached_property
    def label(self) -> str:
        return quote_all(self.paths)

    def value(self, row: dict[str, Any], notes: Counter[str]) -> Any:
        if not self.literals:
            return _follow(row, self.paths[0], notes)
        values = [_follow(row, path, notes) for path in self.paths]
        if all(map(is_empty, values)):
            return None
        text = ""
        for before, path, value in zip(self.literals, self.paths, values, strict=False):
            # An empty field leaves no gap: Alpaca's "input" is empty in most rows.
            text += before if text else before.lstrip()
            if is_empty(value):
                text = text.rstrip() if before.isspace() else text
            else:
                text += (as_json if isinstance(value, list | dict) else as_text)(value, quote(path))
        return text + self.literals[-1]


@lru_cache(maxsize=256)
def parse_column(text: str) -> Column:
    paths: list[str] = []
    literals, position = [""], 0
    # A shell passes '\n' as two characters.
    template = text.replace("\\n", "\n")
    for match in FIELD.finditer(template):
        literals[-1] += template[position : match.start()] + ("" if match[1] else match[0][0])
        position = match.end()
        if match[1]:
            paths.append(match[1])
            literals.append("")
    literals[-1] += template[position:]
    return Column(tuple(paths), tuple(literals)) if paths else Column((text,))


@lru_cache(maxsize=256)
def _steps(path: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^.\[\]]+", path))


def _follow(row: dict[str, Any], path: str, notes: Counter[str]) -> Any:
    if path in row:
        return row[path]
    if (key := _find_key(row, path)) is not None:
        return row[key]
    if not _steps(path) or (key := _find_key(row, _steps(path)[0])) is None:
        raise BadRow(
            f"there is no column {quote(path)}; the columns are {quote_all(row)}. Correct data.columns."
        )
    value = row[key]
    for step in _steps(path)[1:]:
        value = None if is_empty(value) else unpack(value, f"the column {quote(key)}")
        if isinstance(value, dict) and (member := _find_key(value, step)) is not None:
            value = value[member]
        elif (
            isinstance(value, list)
            and re.fullmatch(r"-?\d{1,9}", step)
            and -len(value) <= int(step) < len(value)
        ):
            if len(value) > 1:
                notes[f"Rows where {quote(path)} picks one of several items"] += 1
            value = value[int(step)]
        else:
            has = f" (it has {quote_all(value)})" if isinstance(value, dict) else ""
            raise BadRow(f"{quote(path)} finds no {quote(step)}{has}. Correct the row or data.columns.")
    return value


def _find_key(members: dict[str, Any], name: str) -> str | None:
    if name in members:
        return name
    keys = [key for key in members if plain_name(key) == plain_name(name)]
    if len(keys) > 1:
        raise BadRow(f"{quote(name)} could be any of {quote_all(keys)}. Spell it exactly in data.columns.")
    return keys[0] if keys else None
