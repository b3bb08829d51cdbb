"""The names under which a compiled step is kept: one from the program itself, and one that needs no tracing."""

import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import psutil
from jax.sharding import Mesh

import headway
from headway import native, ops
from headway.models.registry import known_families
from headway.step.unstacking import is_key
from headway.training.flags import Options, users_flags
from headway.training.job import Job, precision_of

# Raise this with any change to what an entry holds.
VERSION = 1
# The step reads none of these, or only what the model, the layout and the batch's shape say of them.
NOT_IN_THE_STEP = (
    *("model.", "data.", "checkpoint.", "evaluation.", "export.", "metrics."),
    *("cluster.", "ray.", "slurm.", "kubernetes."),
    *("train.out", "train.from_run", "train.steps", "train.epochs", "train.seed", "train.eval_every"),
    *("optimizer.learning_rate", "optimizer.schedule", "optimizer.warmup_steps", "optimizer.decay_steps"),
)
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
    return _key(hashlib.sha256(text.encode()).hexdigest(), constants, trees, _compiler(mesh, options))


def key_of_job(job: Job, options: Options) -> str | None:
    """From all that tracing depends on. None where that cannot be known, as in a program of the user's."""
    if not (_runs_only_headway() and (code := _installed_code())):
        return None
    settings = {key: it for key, it in job.config.flat().items() if not key.startswith(NOT_IN_THE_STEP)}
    batch = {name: (it.shape, it.dtype.name) for name, it in job.feeder().layout().items()}
    # The estimates vary with the machine's memory, and with what the planner was left to choose.
    layout = replace(job.layout, fits=True, memory_parts={}, time_parts={}, time_bound="")
    step = settings, job.model, job.objective, job.optimizer, layout, batch
    kernels = native.instruction_set(), ops.backends(precision_of(job.config).dtype)
    with suppress(TypeError):
        return _key(step, code, kernels, jax.distributed.is_initialized(), _compiler(job.mesh, options))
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
    """None if a file has changed since this process began, which may then run either version of it."""
    files = []
    for top in (folder for package in (headway, jax, optax) for folder in package.__path__):
        for folder, inner, names in os.walk(top):
            inner[:] = set(inner) - {"__pycache__"}
            for path in (f"{folder}/{name}" for name in names if name.endswith((".py", ".so"))):
                with suppress(FileNotFoundError):
                    files.append((path, (status := os.stat(path)).st_size, status.st_ctime))  # noqa: PTH116
    return [sorted(files), _distributions("")] if all(changed < _STARTED for *_, changed in files) else None


def _compiler(mesh: Mesh, options: Options) -> list[Any]:
    """What decides how a program is compiled, and where the result may run."""
    own = jax.local_devices()[0]
    flags = {name: repr(value) for name, value in jax.config.values.items() if "_cache" not in name}
    devices = [
        (it.id, it.process_index, it.device_kind, getattr(it, "coords", None)) for it in mesh.devices.flat
    ]
    return [
        [
            VERSION,
            sys.version,
            jax.__version__,
            _distributions("jax|libtpu|nvidia"),
            own.client.platform_version,
        ],
        [options, users_flags(), flags],
        [
            repr(mesh.abstract_mesh),
            devices,
            jax.process_index(),
            (own.memory_stats() or {}).get("bytes_limit"),
        ],
        _processor() if own.platform == "cpu" else str(getattr(own, "compute_capability", "")),
    ]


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
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_spelled).encode()).hexdigest()


def _spelled(value: Any) -> Any:
    """Anything but a plain description, such as a function, cannot be told from another by looking."""
    if is_dataclass(value):
        kind = type(value)
        return [kind.__module__, kind.__qualname__, *(getattr(value, it.name) for it in fields(value))]
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, range):
        return repr(value)
    raise TypeError(f"{value!r} has no spelling")
