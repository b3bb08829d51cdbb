"""The memory and speed of the devices at hand."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from headway.errors import HeadwayError
from headway.ops.backend import has_fast_bfloat16
from headway.plan.sheets import GIB, Hardware, data_sheet

# The data sheet that stands for a device. The first of these names that is found in its kind counts.
SHEETS = {
    "H100": "h100",
    "H200": "h200",
    "B200": "b200",
    "A100": "a100",
    "TPU v5 lite": "v5e",
    "TPU v5": "v5p",
    "TPU v6 lite": "v6e",
}
# Dense bfloat16 TFLOP/s, from their makers, of devices that have no sheet or whose peak is not their sheet's.
OTHER_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "GB200": 2500, "TPU v4": 275}

# The rest is left to the system, and to the estimate's error.
HOST_MEMORY_SHARE = 0.85
GEMM_SECONDS = 0.2


def require_devices() -> None:
    """Start JAX, or say why it cannot."""
    # JAX would leave a quarter of a GPU's memory unused.
    if not os.environ.get("XLA_CLIENT_MEM_FRACTION"):
        os.environ.setdefault(
            "XLA_PYTHON_CLIENT_MEM_FRACTION", str(Hardware.model_fields["usable_share"].default)
        )
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:
        # JAX gives no reason where JAX_PLATFORMS names only platforms that are absent.
        reason = (
            str(error) or f"JAX_PLATFORMS is {os.environ.get('JAX_PLATFORMS')}, and there is no such device"
        )
        raise HeadwayError(
            f"JAX cannot start: {reason.rstrip('.')}. Install its support for that device, or set JAX_PLATFORMS=cpu."
        ) from None


def describe_devices() -> str:
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def local_hardware(memory: float, per_process: int, cpu_flops: float = 1e11) -> Hardware:
    """The devices at hand, each with `memory` usable bytes.

    All of a CPU's figures are in proportion to `cpu_flops`, so that no measurement changes which layout is best.
    """
    device = jax.local_devices()[0]
    own = {"name": device.device_kind, "memory_gib": memory / GIB, "usable_share": 1}
    if device.platform == "cpu":
        # The devices of a process share its cores and its memory bus, and meet in a queue of threads.
        bus = cpu_flops / 8e9 / per_process
        speeds = {"memory_bandwidth": bus, "link_bandwidth": bus, "network_bandwidth": bus / 16}
        rate = {"tflops": cpu_flops / 1e12 / per_process, "latency_us": 1e13 / cpu_flops}
        return Hardware.model_validate(
            own | speeds | rate | {"platform": "cpu", "linked_devices": per_process}
        )
    # An unknown TPU is taken for a v5p. Any other device gets an A100's speed and PCIe's links.
    name = _look_up(device.device_kind, SHEETS)
    figures = data_sheet(name or ("v5p" if device.platform == "tpu" else "a100")).model_dump() | own
    # A slice of GPUs is a node. The smallest counts, so that every process makes the same plan.
    slices = Counter(getattr(each, "slice_index", 0) for each in jax.devices())
    figures["linked_devices"] = min(slices.values())
    figures["tflops"] = _sheet_tflops(device.device_kind) or figures["tflops"]
    if device.platform != "tpu" and (name is None or "PCIE" in device.device_kind.upper()):
        figures["link_bandwidth"] = figures["host_bandwidth"]
    return Hardware.model_validate(figures)


def device_memory(processes_on_host: int = 1) -> int:
    """Bytes that a step may use on one device. Not what is free now: the plan must not vary between starts."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    return int(HOST_MEMORY_SHARE * host_memory() / jax.local_device_count() / processes_on_host)


def host_memory() -> int:
    """The machine's memory, or the tightest limit of the control groups that this process is in."""
    limits = [psutil.virtual_memory().total]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path("/sys/fs/cgroup", controllers, group, name).read_text()))
    return min(limits)


@cache
def peak_flops() -> float:
    """FLOP/s of all the devices together: from the data sheet, or else the best rate of a large GEMM."""
    device = jax.local_devices()[0]
    if tflops := _sheet_tflops(device.device_kind):
        return tflops * 1e12 * jax.device_count()
    dtype = "bfloat16" if has_fast_bfloat16() else "float32"
    if device.platform == "cpu":
        # The CPU devices of one process share its cores.
        return _gemm_rate(1536, dtype) * jax.process_count()
    return _gemm_rate(8192, dtype) * jax.device_count()


def _sheet_tflops(kind: str) -> float | None:
    name = _look_up(kind, SHEETS)
    return _look_up(kind, OTHER_PEAKS) or (data_sheet(name).tflops if name else None)


def _look_up(kind: str, table: Mapping[str, Any]) -> Any:
    return next((value for name, value in table.items() if name in kind), None)


def _gemm_rate(size: int, dtype: str) -> float:
    # Asked for a bfloat16 result, XLA's CPU compiler multiplies at the float32 rate.
    multiply = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, preferred_element_type=jnp.float32))
    seconds: list[float] = []
    with jax.set_mesh(None):
        matrix = jnp.ones((size, size), dtype)
        multiply(matrix).block_until_ready()
        while sum(seconds) < GEMM_SECONDS:
            start = time.perf_counter()
            multiply(matrix).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
