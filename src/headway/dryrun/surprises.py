"""Large arrays that a compiled step copies or gathers, where its layout would lead one to expect them split."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from headway import sharding
from headway.dryrun.program import Collective
from headway.models import Model
from headway.params import Param
from headway.sharding.placement import is_vector
from headway.sharding.table import describe
from headway.step.state import TEACHER, State

# Of the state that a device holds.
LARGE_SHARE = 0.01


@dataclass(frozen=True)
class Surprise:
    kind: str
    name: str
    bytes: int
    """On each device."""
    cause: str


def weights_by_scope(model: Model, teacher: Model | None) -> dict[str, Param]:
    """A step's weights, by the name of the scope in which each is gathered or scattered."""
    return model.params | {TEACHER + name: it for name, it in (teacher.params if teacher else {}).items()}


def weight_of(collective: Collective, names: Mapping[str, Any]) -> str | None:
    """The weight whose scope the collective lies in. A derivative wraps a scope's name in brackets."""
    scopes = collective.source.replace("(", "/").replace(")", "/").split("/")
    return next((scope for scope in scopes if scope in names), None)


def surprises(
    model: Model,
    mesh: Mapping[str, int],
    state: State,
    collectives: list[Collective],
    teacher: Model | None = None,
) -> list[Surprise]:
    """Largest first. `state` has the shardings that the compiled step takes."""
    large = LARGE_SHARE * sum(map(_held, jax.tree.leaves(state)))
    found = dict.fromkeys([*_copied(model, mesh, state), *_gathered(model, teacher, mesh, collectives)])
    return sorted((each for each in found if each.bytes >= large), key=lambda each: -each.bytes)


def _held(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def _copied(model: Model, mesh: Mapping[str, int], state: State) -> Iterator[Surprise]:
    """Copies are what `data` and `sequence` are for, and `expert` too outside the experts."""
    params = model.params
    weights: Mapping[str, Any] = state.weights
    held = dict.fromkeys(params, 0)
    for path, array in jax.tree.leaves_with_path(state._replace(statistics={})):
        for name in held.keys() & {getattr(entry, "key", None) for entry in path}:
            held[name] += _held(array)
    for name, param in ((name, params[name]) for name in weights):
        splitting = ("stage", "fsdp", "tensor", *(["expert"] if "expert" in param.axes else []))
        used = jax.tree.leaves(tuple(weights[name].sharding.spec))
        copies = {axis: mesh[axis] for axis in splitting if mesh[axis] > 1 and axis not in used}
        if copies and not is_vector(param):
            cause = f"each device of {describe(copies)} holds the same {list(param.shape)} weight"
            fix = "Split it with sharding.rules or sharding.shard_unmatched, or choose sizes that divide it"
            yield Surprise("replicated", name, held[name], f"{cause}, and its optimiser state. {fix}.")


def _gathered(
    model: Model, teacher: Model | None, mesh: Mapping[str, int], collectives: list[Collective]
) -> Iterator[Surprise]:
    """A layer is expected to gather its own part of a weight, and the tokens of its own rows."""
    params = weights_by_scope(model, teacher)
    usual = sharding.placements(params, mesh)
    whole = {name: param.shape[param.layers is not None :] for name, param in params.items()}
    needed = {name: usual[name].seen_shape[-len(shape) :] for name, shape in whole.items()}
    unaware = f" {', '.join(model.unaware)} did not set knows_axes." if model.unaware else ""
    for each in (each for each in collectives if each.kind == "all-gather"):
        over, name = describe({axis: mesh[axis] for axis in each.axes}), weight_of(each, params)
        result = max(each.results, key=lambda array: array.size)
        if not name and each.axes == ("tensor",) and len(result.shape) == 2:
            # Tokens have three dimensions, so a layer has put a weight together.
            name = next(
                (name for name, shape in whole.items() if shape == result.shape != needed[name]), None
            )
        if name and result.size > math.prod(needed[name]):
            cause = f"{result} is gathered over {over}, where a layer needs {list(needed[name])} at a time."
            yield Surprise("gathered", name, result.bytes, cause + unaware)
        elif "all_gather" not in each.source:
            cause = f"the compiler gathers it over {over} for {each.source or 'the step'}, unasked."
            yield Surprise("gathered", str(result), result.bytes, cause)
        elif not name and {"data", "fsdp"} & set(each.axes):
            cause = f"a layer gathers it over {over}, whose devices each have rows of their own."
            yield Surprise("gathered", str(result), result.bytes, cause)
