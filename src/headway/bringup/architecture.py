"""A model's description put into words. It reads the layers' own fields, so a new layer needs nothing here."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from headway.layers import Layer, Residual
from headway.models import Model

# Fields that are not shown: how a checkpoint names and lays out a layer, and the width that all layers share.
UNSAID = ("name", "width", "fused", "transposed", "apart", "published_apart", "axes", "axis")


def outline(model: Model) -> list[dict[str, Any]]:
    """Each kind of block: the layers of the model that are of that kind, and what it runs in order."""
    return [
        {
            "layers": [index for index, each in enumerate(model.blocks) if each == block],
            "modules": {name: _words(layer) for name, layer in _named(block)},
        }
        for block in dict.fromkeys(model.blocks)
    ]


def features(model: Model) -> set[tuple[str, str]]:
    """(kind, option) for each option that departs from its default, and (kind, "") for each kind of part."""
    found: set[tuple[str, str]] = set()

    def visit(part: Any) -> None:
        found.add((type(part).__name__, ""))
        for field, value in _options(part):
            if field.default is not dataclasses.MISSING:
                found.add((type(part).__name__, field.name))
            for each in dict.fromkeys(value) if isinstance(value, tuple) else [value]:
                if dataclasses.is_dataclass(each):
                    visit(each)

    visit(
        dataclasses.replace(
            model, renames=(), module_renames=(), untrained=(), family="", init_deviation=0.02
        )
    )
    return found


def spans(numbers: Sequence[int]) -> str:
    """Rising numbers in short, as in "0-4, 6-10" or "1, 3, ... 25"."""
    if len(numbers) > 3 and numbers[1] - numbers[0] > 1:
        steady = range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0])
        if list(steady) == list(numbers):
            return f"{numbers[0]}, {numbers[1]}, ... {numbers[-1]}"
    starts = [each for each in numbers if each - 1 not in numbers]
    ends = [each for each in numbers if each + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def _named(layer: Layer) -> Iterator[tuple[str, Layer]]:
    if name := getattr(layer, "name", None):
        yield name, layer
        return
    parts = [layer.before, layer.body, layer.after] if isinstance(layer, Residual) else layer.parts()
    for part in filter(None, parts):
        yield from _named(part)


def _options(part: Any) -> Iterator[tuple[dataclasses.Field, Any]]:
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        unsaid = field.name in UNSAID or field.name.endswith("_name")
        if not unsaid and value is not None and value != field.default:
            yield field, value


def _words(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        options = (it.name if each is True else f"{it.name}={_words(each)}" for it, each in _options(value))
        return f"{type(value).__name__}({', '.join(options)})"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_words, value))}]" if len(value) <= 4 else f"[{len(value)} values]"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.4g}"
    return str(value)
