"""A run's settings, as they may be shown to others."""

import json
import re
from pathlib import Path
from typing import Any

# Their shell lines and pod specs may hold tokens.
_ENGINES = ("ray.", "slurm.", "kubernetes.")
_SECRETS = (
    (r"://[^/\s:]*:[^/\s]*@", "://…@"),
    (r"(https?)://[^/\s?]*@", r"\1://…@"),
    (r"(https?://[^\s?]*)\?\S+", r"\1?…"),
)


def shown_settings(run: Path) -> dict[str, Any]:
    """By `section.key`. Not validated, which takes long and would refuse another version's."""
    try:
        sections = json.loads((run / "run.json").read_bytes())["settings"]
        flat = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
    return shareable(flat)


def shareable(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_credentials(value)
        for key, value in settings.items()
        if not key.startswith(_ENGINES) and value not in (None, {}, [])
    }


def without_credentials(value: Any) -> Any:
    """A URL may hold a password or a token before its host, or a signature in its query."""
    if isinstance(value, dict):
        return {key: without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    if isinstance(value, str):
        for pattern, shown in _SECRETS:
            value = re.sub(pattern, shown, value)
    return value
