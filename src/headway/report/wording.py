"""Figures as people read them. A dash is one that is not known."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headway.goodput import results

UNKNOWN = "\N{EN DASH}"


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else results.duration(seconds)


def share(value: float | None) -> str:
    return UNKNOWN if value is None else "<0.1%" if 0 < value < 0.0005 else f"{value:.1%}"


def count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def loss(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.4f}"


def metric(key: str) -> str:
    """A key of `metrics.jsonl`: `eval_loss/math` is "evaluation loss, math"."""
    term, _, part = key.partition("/")
    words = re.sub("^eval_", "evaluation_", term).replace("_", " ")
    words = re.sub(r"\b(kl|dpo)\b", lambda initials: initials[0].upper(), words)
    return f"{words}, {part}" if part else words


def best(checkpoint: dict[str, Any] | None) -> str:
    return f"step {checkpoint['step']:,} ({loss(checkpoint['value'])})" if checkpoint else UNKNOWN


def setting(value: Any) -> str:
    if value is None:
        return UNKNOWN
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def run_names(runs: Sequence[Path]) -> list[str]:
    """As much of each path as tells it from the others."""
    paths = [Path(os.path.abspath(run)) for run in runs]  # noqa: PTH100  A link keeps the name it was given.
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]
