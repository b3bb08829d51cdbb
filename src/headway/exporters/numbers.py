"""A line of `metrics.jsonl`, which a supervised program may have written in its own way."""

import json


def numbers_in(line: bytes) -> dict[str, float]:
    """A damaged line has none."""
    try:
        return {
            name: float(value) for name, value in json.loads(line).items() if isinstance(value, int | float)
        }
    except (ValueError, AttributeError, OverflowError, RecursionError):
        return {}
