"""The names under which a compiled step is kept: one from the program itself, and one that needs no tracing."""

import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import optax
import psutil
from jax.sharding import Mesh

import headway
from headway import native, ops
from headway.config.section import Section
from headway.models.registry import known_families
from headway.step.unstacking import is_key
from headway.training.blueprint import Blueprint
from headway.training.flags import Options, users_flags

# Raise this with any change to what an entry holds.
VERSION = 1
# These place a process or name a folder, and differ between starts of the same program.
UNRELATED_VARIABLES = re.compile("JAX_(COORDINATOR.*|LOCAL_DEVICE_IDS|LOG_COMPILES|.*CACHE.*)")
# Taken on import: a supervised worker runs the code that its parent loaded, perhaps days before.
_STARTED = psutil.Process().create_time()


def key_of_program(
    traced: jax.stages.Traced, lowered: jax.stages.Lowered, mesh: Mesh, options: Options
) -> str | None:
    """From all that the compiler is given. None for a program that calls back into this process."""
    text = lowered.as_text()
    if re.search(r"custom_call @(\w*callback|CustomSPMDPartitioning)", text):
        return None
    # JAX may pass large constants beside the program, whose text then lacks their values.
    constants = digest_of_constants(traced.jaxpr) if "jax.const" in text else None
    trees = str(lowered.in_tree), str(lowered.out_tree)
    return _key(_digest(text.encode()), constants, trees, _compiler(mesh, options))


def key_of_blueprint(blueprint: Blueprint, options: Options) -> str | None:
    """From all that tracing depends on. None where that cannot be known, as in a program of the user's."""
    if not (_runs_only_headway() and (code := _installed_code())):
        return None
    kernels = native.instruction_set(), ops.backends(blueprint.precision.dtype)
    # Tracing imports more of JAX, whose flags are not in its config before that.
    variables = [it for it in os.environ.items() if it[0].startswith("JAX_")]
    variables = sorted(it for it in variables if not UNRELATED_VARIABLES.fullmatch(it[0]))
    with suppress(TypeError):
        return _key(blueprint, code, kernels, variables, _compiler(blueprint.mesh, options))
    return None


def digest_of_constants(program: Any, text: str = "") -> str:
    """Of a jaxpr's arrays, after `text`."""
    digest = hashlib.sha256(text.encode())
    for constant in _constants(program):
        digest.update(np.asarray(jax.random.key_data(constant) if is_key(constant) else constant).tobytes())
    return digest.hexdigest()


def _constants(program: Any) -> Iterator[Any]:
    """A jaxpr's text shows no array's values, and a jitted function within it keeps its own."""
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        yield from (it.val for it in equation.invars if hasattr(it, "val"))
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _constants(inner)


def _runs_only_headway() -> bool:
    """Any other code, be it a script or a family's file, may have changed what Headway's does."""
    main = sys.modules["__main__"]
    name = (
        spec.name if (spec := getattr(main, "__spec__", None)) else Path(getattr(main, "__file__", "")).name
    )
    return all(it.partition(".")[0] == "headway" for it in (name, *known_families().values()))


def _installed_code() -> list[Any] | None:
    """None if a file has changed since this process began, which may then run either version of it.

    Headway's own are known by content. For the libraries, a size and a date suffice to show an edit by hand.
    """
    files = []
    for package in (headway, jax, optax):
        for path in _code_files(package):
            try:
                status = path.stat()
                mark = _digest(path.read_bytes()) if package is headway else (status.st_size, status.st_mtime)
            except OSError:
                return None
            if status.st_ctime >= _STARTED:
                return None
            files.append((str(path), mark))
    return [sorted(files), _distributions("")]


def _code_files(package: ModuleType) -> Iterator[Path]:
    for top in package.__path__:
        for folder, inner, names in os.walk(top):
            inner[:] = set(inner) - {"__pycache__"}
            yield from (Path(folder, name) for name in names if name.endswith((".py", ".so")))


def _compiler(mesh: Mesh, options: Options) -> list[Any]:
    """What decides how a program is compiled, and where the result may run."""
    own = jax.local_devices()[0]
    versions = VERSION, sys.version, jax.__version__, _distributions("jax|libtpu|nvidia")
    flags = sorted((name, repr(value)) for name, value in jax.config.values.items() if "_cache" not in name)
    place = jax.distributed.is_initialized(), jax.process_index()
    device = own.client.platform_version, (own.memory_stats() or {}).get("bytes_limit")
    machine = _processor() if own.platform == "cpu" else str(getattr(own, "compute_capability", ""))
    return [versions, options, users_flags(), flags, mesh, place, device, machine]


def _distributions(pattern: str) -> list[str]:
    """With their versions. Reading the folders' names takes a hundredth of what `importlib.metadata` does."""
    names = {path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")}
    return sorted(name for name in names if re.match(pattern, name))


def _processor() -> list[Any]:
    """XLA uses every instruction that this one has, and divides the work among the cores that it may use."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return [platform.node(), platform.machine(), os.cpu_count()]
    kind = re.findall(r"^(?:model|flags|Features|CPU part)\b.*", first, re.MULTILINE)
    return [kind or platform.node(), platform.machine(), len(os.sched_getaffinity(0))]


def _key(*facts: Any) -> str:
    return _digest(json.dumps(facts, default=_spelled).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _spelled(value: Any) -> Any:
    """Anything but a plain description, such as a function, cannot be told from another by looking."""
    kind = type(value)
    if is_dataclass(kind):
        return [kind.__module__, kind.__qualname__, *(getattr(value, it.name) for it in fields(kind))]
    match value:
        case Section():
            return dict(value)
        case frozenset():
            return sorted(value)
        case range() | jax.ShapeDtypeStruct():
            return repr(value)
        case Mesh():
            devices = value.devices.flat
            places = [
                (it.id, it.process_index, it.device_kind, getattr(it, "coords", None)) for it in devices
            ]
            return [repr(value.abstract_mesh), places]
    raise TypeError(f"{value!r} has no spelling")
