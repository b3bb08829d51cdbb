"""When and where a run saves its state."""

import math
import os
import re
from typing import Annotated

from pydantic import AfterValidator, PositiveInt

from headway.config.section import Section
from headway.durations import seconds_of


def duration_seconds(text: str) -> float:
    """A unit is needed, since a bare number may mean steps."""
    seconds = seconds_of(text) if text.strip()[-1:].isalpha() else None
    if not seconds or not math.isfinite(seconds):
        raise ValueError('give a number of steps, a duration such as "30s", "10m" or "2h", or "auto"')
    return seconds


def _check_interval(every: int | str) -> int | str:
    if every != "auto" and not (isinstance(every, int) and every > 0):
        duration_seconds(str(every))
    return every


def _check_snapshots(every: int | str) -> int | str:
    return every if every == "off" else _check_interval(every)


def _check_duration(text: str) -> str:
    try:
        duration_seconds(text)
    except ValueError:
        raise ValueError('give a duration such as "30s", "10m" or "2h"') from None
    return text


def _check_path(path: str) -> str:
    if "://" in path and not re.fullmatch(r"(s3|gs)://[^/].*", path):
        raise ValueError("give a folder, s3://BUCKET/NAME or gs://BUCKET/NAME")
    if "://" in path and (odd := re.search(r"[\[*?#]", path)):
        raise ValueError(f"a store's client gives {odd[0]} another meaning, so choose a name without it")
    if not path.strip() or "\0" in path or os.path.expanduser(path).startswith("~"):  # noqa: PTH111
        raise ValueError("it names no folder; your home is ~/")
    return path


class CheckpointSettings(Section):
    every: Annotated[int | str, AfterValidator(_check_interval)] = "auto"
    """Steps, or a duration such as "10m". `auto` follows the measured cost of a save and the rate of faults."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    keep_best: bool = True
    """Save each step that evaluates better than all before it, and keep the best beside the newest."""
    path: Annotated[str, AfterValidator(_check_path)] | None = None
    """A folder, `s3://` or `gs://` path for this run's checkpoints alone. Default: `checkpoints` in the run folder."""
    snapshots: Annotated[int | str, AfterValidator(_check_snapshots)] = "auto"
    """Steps or time between a supervised run's snapshots in memory, or `off`. `auto` lets them cost 1%."""
    patience: Annotated[str, AfterValidator(_check_duration)] = "5m"
    """How long a save or a resume waits for a store that is away."""
