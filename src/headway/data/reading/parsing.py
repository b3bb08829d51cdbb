"""A row's JSON, and lists or objects that a cell holds as text, parsed within limits."""

import ast
import json
import re
import warnings
from collections import Counter
from typing import Any

from headway.data.conversation import BadRow
from headway.data.reading.values import TEXT, as_text, quote

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LONG = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters. Divide it, or remove it."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it, or remove it."
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# A string or a closing brace, with any gap before the next item; or what stands around an inner array.
NUMPY_PRINT = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s+(?=['"{]))?|array\(|,\s*dtype=object\)"""
)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key {quote(key)} appears twice in one object. Keep one of them.")
    return members


# Not strict: a raw tab or line break inside a string has only one meaning.
DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends. Bad syntax raises `json.JSONDecodeError`."""
    try:
        value, end = DECODER.raw_decode(text, start)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRow("a number has thousands of digits. Put it in quotes.") from None
    if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH:
        check_depth(value)
    if SURROGATE_ESCAPE.search(text, start, end):
        _check_surrogates(value)
    return value, end


def check_depth(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list)]
        if not level:
            return
    raise BadRow(TOO_DEEP)


def _check_surrogates(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = quote(error.object[error.start])
        raise BadRow(f"{half} is half of a character, often of an emoji that was cut. Remove it.") from None


def unpack(value: Any, label: str) -> Any:
    """A list or an object that may be stored as text: JSON, or the Python literal that pandas writes."""
    if not isinstance(value, TEXT):
        return value
    text = as_text(value, label).strip()
    if len(text) > MAX_CHARACTERS:
        raise BadRow(TOO_LONG)
    try:
        parsed, end = decode_json(text)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = ast.literal_eval(NUMPY_PRINT.sub(_as_python, text))
                return decode_json(json.dumps(literal))[0]
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRow(f"{label} should hold JSON, but {syntax_fault(error)}. Correct it.") from None
    return parsed


def _as_python(match: re.Match[str]) -> str:
    """NumPy prints no commas, and Python would join `['a' 'b']` into one string."""
    return (match[1] or "") + ("," if match[2] else "")


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    """A table gives an object the keys of all its rows, with null where this row had none."""
    if isinstance(value, list):
        return [without_nulls(item, kept) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in kept else without_nulls(item, kept)
        for key, item in value.items()
        if item is not None or key in kept
    }


def syntax_fault(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 30].rstrip("\r\n")
    cause = re.sub(r"( starting)? at$", "", error.msg[0].lower() + error.msg[1:])
    return f"the JSON breaks off at {quote(rest) if rest else 'its end'} ({cause})"
