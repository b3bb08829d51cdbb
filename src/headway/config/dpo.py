"""The `dpo` section, and what direct preference optimisation asks of the data's settings."""

from pydantic import PositiveFloat

from headway.config.data import DataSettings
from headway.config.section import Section


class DpoSettings(Section):
    beta: PositiveFloat = 0.1
    """DPO's reward is beta times the log-ratio to the starting model. A larger one keeps the model closer to that."""


def conflicts(is_on: bool, settings: DpoSettings, data: DataSettings) -> list[str]:
    """The settings that cannot go with DPO or, where it is off, that would do nothing without it."""
    sources = data, *data.sources("train"), *data.sources("eval")
    named = {part for source in sources for part, column in source.columns if column}
    if not is_on:
        idle = [f"dpo.{key}" for key in settings.changed()]
        return idle + [f"data.columns.{part}" for part in ("chosen", "rejected") if part in named]
    found = [
        f"data.columns.{part}"
        for part in ("completion", "reasoning", "text", "conversation")
        if part in named
    ]
    found += ['data.train_on = "all"'] if data.train_on == "all" else []
    return found + (["data.split_replies"] if data.split_replies else [])
