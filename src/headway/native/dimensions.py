"""Checking shapes against the names of their dimensions, for the JAX ops and the PyTorch functions alike."""

from collections.abc import Sequence
from typing import Any


def sizes_by_name(op: str, **arguments: tuple[Sequence[int], str]) -> dict[str, Any]:
    """Check each shape against its pattern, such as "batch length embed", and return the size of each name.

    A leading `...` stands for any number of dimensions, which are the same wherever it stands.
    """
    sizes: dict[str, Any] = {}
    for argument, (given, pattern) in arguments.items():
        names, shape = pattern.split(), tuple(given)
        leading = len(shape) - len(names) + 1
        found = (shape[:leading], *shape[leading:]) if names[0] == "..." and leading >= 0 else shape
        if len(found) != len(names):
            raise ValueError(f"{op}: {argument} must have the shape [{pattern}], not {shape}.")
        for name, size in zip(names, found, strict=True):
            if sizes.setdefault(name, size) != size:
                raise ValueError(
                    f"{op}: {argument} has the shape {shape} for [{pattern}], "
                    f"but {name} is {sizes[name]} in an earlier argument."
                )
    return sizes
