"""Devices that are not here: virtual CPUs to compile for, and a GPU and a TPU to lower for."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.extend.backend
from jax.sharding import AbstractDevice

from headway import sharding
from headway.training import processes
from headway.training.job import Job
from headway.training.starting import trace_update

DEVICES_OF_A_PROCESS = 2048
# The step chooses its kernels by the maker, so one device stands for each platform.
TARGETS = {
    "cuda": AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu"),
    "tpu": AbstractDevice("TPU v5", 2, "tpu"),
}


def virtual_devices(count: int) -> list[jax.Device]:
    """Where JAX has too few, it is started again, on the CPU alone. Arrays made before then are lost."""
    platforms, present = (getattr(jax.config, name) for name in ("jax_platforms", "jax_num_cpu_devices"))
    if present < count or "cpu" not in (platforms or "cpu"):
        jax.extend.backend.clear_backends()
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", count)
        # XLA takes any further devices for another process's, and compiles for those only if it could reach them.
        if count > DEVICES_OF_A_PROCESS and not jax.distributed.is_initialized():
            processes.join_alone()
    return jax.devices("cpu")[:count]


def lower_for(job: Job, platform: str) -> list[str]:
    """Lower the step with that platform's exchanges and kernels, and name the kernels. No compiler runs."""
    mesh = sharding.abstract_mesh(job.layout.mesh_sizes, job.config.sharding.mode, TARGETS[platform])
    with jax.sharding.use_abstract_mesh(mesh):
        traced = trace_update(replace(job, mesh=mesh))  # type: ignore[arg-type]
        traced.lower(lowering_platforms=(platform,))
    return sorted(set(_kernels(traced.jaxpr)))


def _kernels(jaxpr: Any) -> Iterator[str]:
    """One that has no name goes by that of its file."""
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name == "pallas_call":
            yield params["name"] or Path(params["jaxpr"].debug_info.func_filename).stem
        for value in params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _kernels(inner)
