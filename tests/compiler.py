"""XLA's flags for the tests, whose programs run once, on tiny arrays: optimising them would take most of the time.

The flags change how a CPU's machine code is made, and not what JAX hands to XLA. `XLA_FLAGS= pytest` does without.
"""

import os
from importlib.metadata import version
from importlib.util import find_spec


def quick_flags():
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    # Later versions have only the slower emitters, and a flag that XLA does not know aborts the process.
    if version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return " ".join(flags)


def compile_quickly():
    """In this process and those that it starts, unless JAX has an accelerator's plugin. Call it before JAX runs."""
    if find_spec("jaxlib") and not (find_spec("jax_plugins") or find_spec("libtpu")):
        os.environ.setdefault("XLA_FLAGS", quick_flags())


def as_users_compile():
    """An environment for a process that optimises in full."""
    return os.environ | {"XLA_FLAGS": ""}
