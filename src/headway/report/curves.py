"""A run's metrics as curves of bounded size, which keep every spike."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json

from headway.exporters.numbers import numbers_in

COLUMNS = ("step", "loss", "eval_loss", "grad_norm", "learning_rate", "tokens", "seconds", "mfu")
BINS = 2000
NOT_DRAWN = ("target_tokens",)
_EVALUATED = re.compile(rb'("eval_(?:[^"\\\n]|\\.)*"):')

Curve = dict[str, list[float]]
"""Its `x`, `y` and perhaps `trend`."""


@dataclass(frozen=True)
class Metrics:
    columns: dict[str, np.ndarray]
    """A value for each step that was kept, or NaN."""
    damaged_lines: int = 0


def read_metrics(file: Path) -> Metrics:
    text = file.read_bytes() if file.is_file() else b""
    whole, damaged = pa.py_buffer(text)[: text.rfind(b"\n") + 1], 0  # The last line may be half written.
    schema = pa.schema([(name, pa.float64()) for name in (*COLUMNS, *_further_keys(text))])
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(whole), parse_options=options)
    except pa.ArrowInvalid:
        rows = [numbers_in(line) for line in text.split(b"\n")[:-1] if line.strip()]
        table, damaged = pa.Table.from_pylist(list(filter(None, rows)), schema), rows.count({})
    columns = {name: table[name].to_numpy() for name in schema.names}
    kept = kept_lines(columns["step"])
    return Metrics({name: values[kept] for name, values in columns.items()}, damaged)


def _further_keys(text: bytes) -> list[str]:
    """The objective's other terms, which every step has, and whatever any evaluation measured."""
    end = max(text.rfind(b"\n"), 0)
    keys = [*numbers_in(text[: text.find(b"\n")]), *numbers_in(text[text.rfind(b"\n", 0, end) + 1 : end])]
    for spelled in dict.fromkeys(_EVALUATED.findall(text)):
        with suppress(ValueError):
            keys.append(json.loads(spelled))
    return [key for key in dict.fromkeys(keys) if key not in COLUMNS + NOT_DRAWN and key.isprintable()]


def kept_lines(steps: np.ndarray) -> np.ndarray:
    """A line is undone by any later one for the same step or an earlier step."""
    lowest_after = np.fmin.accumulate(np.append(steps, np.inf)[::-1])[::-1][1:]
    return steps < lowest_after


def curve(steps: np.ndarray, values: np.ndarray, smooth: bool = True) -> Curve | None:
    """Real points only: all of them, or the lowest and highest of each bin. The trend is a mean over all."""
    known = np.isfinite(values)
    steps, values = steps[known], values[known]
    if not len(values):
        return None
    shown = _extremes(values)
    result = {"x": steps[shown].astype(np.int64).tolist(), "y": _rounded(values[shown])}
    if smooth and len(values) >= 40:
        reach = max(2, len(values) // 100)
        # The window narrows at the start, where a loss falls fastest, so that it stays centred.
        radius = np.minimum(shown, reach)
        low, high = shown - radius, np.minimum(shown + radius + 1, len(values))
        sums = np.append(0, np.cumsum(values))
        result["trend"] = _rounded((sums[high] - sums[low]) / (high - low))
    return result


def _extremes(values: np.ndarray) -> np.ndarray:
    if len(values) <= 2 * BINS:
        return np.arange(len(values))
    width = -(-len(values) // BINS)
    bins = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(bins)) * width
    return np.unique([0, *(starts + bins.argmin(1)), *(starts + bins.argmax(1)), len(values) - 1])


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
