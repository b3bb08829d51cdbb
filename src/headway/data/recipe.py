"""What a source's tokens depend on, by which the cache and prepared data know them."""

import hashlib
import json
from typing import Any

from headway.config.data import DataSettings, DataSource
from headway.config.reading import ReadingSettings
from headway.data import formatting, reading
from headway.data.store import VERSION
from headway.hub import Source


def recipe(source: DataSource, settings: DataSettings, tokenizer: Source) -> dict[str, Any]:
    """All that the tokens depend on, apart from the files."""
    return {
        "versions": [VERSION, reading.READER_VERSION],
        "reading": reading_settings(source) | ({"pairs": True} if source.pairs else {}),
        "formatting": formatting.fingerprint(tokenizer, settings),
    }


def reading_settings(source: ReadingSettings) -> dict[str, Any]:
    values = {name: getattr(source, name) for name in ReadingSettings.model_fields}
    # Data that was prepared before these existed is still the same data.
    unset = {part for part in ("chosen", "rejected") if getattr(source.columns, part) is None}
    return ReadingSettings.model_construct(**values).model_dump(mode="json", exclude={"columns": unset})


def key_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
