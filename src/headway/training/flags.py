"""The compiler's options for a GPU or TPU, most of which overlap collectives with compute.

They go to the compilation of the step and not into the environment, where one unknown flag aborts the process.
"""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from headway import sharding

Options = dict[str, Any]

COMBINED_BYTES = 256 * 2**20
ALWAYS: dict[str, Options] = {
    "gpu": {
        # Every product goes to cuBLAS, which has the FP8 GEMMs, and none waits to be tuned.
        "xla_gpu_enable_triton_gemm": False,
        # With it, a scan over the layers is slower.
        "xla_gpu_enable_dynamic_slice_fusion": False,
    }
}
OVERLAP: dict[str, Options] = {
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # A layer's collectives move into the scan's neighbouring iteration.
        "xla_gpu_enable_pipelined_all_gather": True,
        "xla_gpu_enable_pipelined_reduce_scatter": True,
        "xla_gpu_enable_pipelined_all_reduce": True,
        "xla_gpu_enable_while_loop_double_buffering": True,
        "xla_gpu_all_gather_combine_threshold_bytes": COMBINED_BYTES,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": COMBINED_BYTES,
        "xla_gpu_all_reduce_combine_threshold_bytes": COMBINED_BYTES,
    },
    "tpu": {
        "xla_enable_async_all_gather": True,
        "xla_tpu_enable_async_collective_fusion": True,
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
        "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
        "xla_tpu_overlap_compute_collective_tc": True,
        "xla_tpu_enable_data_parallel_all_reduce_opt": True,
        "xla_tpu_data_parallel_opt_different_sized_ops": True,
    },
}
# What newer versions of XLA take in place of an option.
SUCCESSORS: dict[str, Options] = {
    f"xla_gpu_enable_pipelined_{collective}": {
        f"xla_gpu_pipeline_{collective}": "COLLECTIVE_PIPELINING_MODE_ON"
    }
    for collective in ("all_gather", "reduce_scatter", "all_reduce")
}


def compiler_options(mesh: Mesh, deterministic: bool) -> Options:
    """Ours, less those that the user has set and those that this compiler refuses."""
    platform = mesh.devices.flat[0].platform
    theirs = set(re.findall(r"(?<!\S)--?(?:no)?(xla_\w+)", users_flags()))
    ours = ALWAYS.get(platform, {}) | (OVERLAP.get(platform, {}) if mesh.size > 1 else {})
    wanted = {
        name: value for name, value in ours.items() if theirs.isdisjoint([name, *SUCCESSORS.get(name, ())])
    }
    options = _accepted(wanted, mesh) if wanted else {}
    return options | ({"xla_gpu_deterministic_ops": True} if deterministic else {})


def users_flags() -> str:
    given = os.environ.get("XLA_FLAGS", "")
    # XLA takes a value that starts with no flag as the name of a file of flags.
    if given and not given.lstrip().startswith("-"):
        with suppress(OSError):
            given = Path(given).read_text(errors="replace")
    return f"{given} {os.environ.get('LIBTPU_INIT_ARGS', '')}"


def _accepted(options: Options, mesh: Mesh) -> Options:
    def compiles(options: Options) -> bool:
        number = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.named(mesh, (), ()))
        try:
            jax.jit(jnp.negative).lower(number).compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if compiles(options):
        return options
    accepted: Options = {}
    for name, value in options.items():
        forms = {name: value}, SUCCESSORS.get(name)
        if form := next((form for form in forms if form and compiles(form)), None):
            accepted |= form
        else:
            warnings.warn(
                f"This XLA refuses {name}. The step compiles without it.", RuntimeWarning, stacklevel=2
            )
    return accepted
