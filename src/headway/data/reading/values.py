"""Single values: as text, under their plain names, and quoted in messages."""

import json
import re
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any

from headway.data.conversation import BadRow

TEXT = str | bytes


def is_empty(value: Any) -> bool:
    """Tables write an absent value as null, as NaN or as nothing."""
    if isinstance(value, TEXT):
        return not value or value.isspace()
    return value is None or value != value or value == []


def as_text(value: Any, label: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow(f"{label} holds bytes that are not UTF-8 text. Store it as text.") from None
    if is_empty(value):
        raise BadRow(f"{label} is empty. Fill it in, or remove the row.")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | date):
        return str(value)
    raise BadRow(
        f"{label} is {kind_of(value)}, not text. In data.columns, a path such as name.key or name[0] "
        "picks a part of it, and a format string such as '{name}' writes it as JSON."
    )


def as_json(value: Any, label: str) -> str:
    def written(item: Any) -> str:
        return as_text(item, label) if isinstance(item, bytes) else str(item)

    return json.dumps(value, ensure_ascii=False, default=written)


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", int: "a number", float: "a number"}
    return "null" if value is None else kinds.get(type(value), f"a {type(value).__name__}")


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """The spelling in which keys and roles are compared: `Tool Calls` and `toolCalls` are `tool_calls`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name.strip().strip("\ufeff"))
    return re.sub(r"[\s-]+", "_", words).casefold()


def plain_keys(members: dict[str, Any]) -> dict[str, Any]:
    """The members that are not null, under their plain names."""
    plain = {plain_name(key): value for key, value in members.items() if value is not None}
    if len(plain) < len(members) and len(plain) < sum(value is not None for value in members.values()):
        raise BadRow(f"two of the keys {quote_all(members)} differ only in case. Keep one of them.")
    return plain


def quote(value: Any) -> str:
    """Short, on one line, and with nothing that a terminal would act on."""
    text = str(value)
    shown = "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text[:60])
    return f'"{shown}{"..." if len(text) > 60 else ""}"'


def quote_all(values: Iterable[Any]) -> str:
    values = list(values)
    rest = f" and {len(values) - 20:,} more" if len(values) > 20 else ""
    return ", ".join(map(quote, values[:20])) + rest
