"""Lengths of time as people write them, in settings and in flags."""

import re

_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def seconds_of(text: str) -> float | None:
    """Of "90", "10m" or "1h 30 min". None for anything else."""
    spelled = re.sub(r"\s*([a-z]+)\s*", r"\1", text.strip().lower())
    parts = re.findall(r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)([a-z]*)", spelled)
    units = {unit for _, unit in parts}
    is_whole = parts and "".join(map("".join, parts)) == spelled
    if not is_whole or not units <= _UNITS.keys() or (len(parts) > 1 and "" in units):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in parts)
