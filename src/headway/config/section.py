"""What every section of the settings has in common."""

from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


def check_home(path: str | None) -> str | None:
    try:
        Path(path or "").expanduser()
    except RuntimeError:
        raise ValueError("it names the home of no known user; your own is ~/") from None
    return path


def check_storable(table: dict[str, Any]) -> dict[str, Any]:
    try:
        tomli_w.dumps(table)
    except TypeError:
        raise ValueError("a run's config.toml cannot hold null or an object; leave that key out") from None
    return table


class Section(BaseModel):
    """Frozen, and strict about names. A field's docstring is its entry in the settings reference."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _keep_true_from_meaning_one(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("this setting is not a switch, so give it a value")
        return value

    def changed(self) -> list[str]:
        """The keys that do not have their defaults. A run's config.toml spells out the others too."""
        fields = type(self).model_fields.items()
        return [
            key for key, field in fields if getattr(self, key) != field.get_default(call_default_factory=True)
        ]
