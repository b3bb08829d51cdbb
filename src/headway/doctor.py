"""What this machine offers a run, and what is wrong with its set-up."""

import os
import platform
import shutil
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from headway import native
from headway.cache import cache_folder
from headway.errors import HeadwayError
from headway.frameworks import DISTRIBUTIONS

LOW_DISK_GIB = 5


def examine() -> dict[str, Any]:
    versions = {name: _version(name) for name in (*DISTRIBUTIONS, "torch")}
    findings: dict[str, Any] = {
        "versions": {"python": platform.python_version(), **versions},
        "devices": [],
        "kernels": {},
        "native": native.status(),
        "faults": _cache_faults(cache_folder("")),
    }
    try:
        import jax

        from headway import ops
        from headway.ops.backend import has_fast_bfloat16, try_accelerator
        from headway.plan.hardware import device_memory, require_devices

        require_devices()
    except (ImportError, RuntimeError, HeadwayError) as error:
        findings["faults"].append(
            str(error) if isinstance(error, HeadwayError) else f"JAX cannot start: {error}"
        )
        return findings

    devices = jax.devices()
    memory = round(device_memory() / 2**30, 1)
    findings["devices"] = [
        {
            "id": device.id,
            "platform": device.platform,
            "kind": device.device_kind,
            "usable_memory_gib": memory,
        }
        for device in devices
    ]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        findings["faults"] += try_accelerator()
    findings["kernels"] = ops.backends()
    findings["precision"] = "bfloat16" if has_fast_bfloat16() else "float32"
    if devices[0].platform == "cpu":
        if not any(name.startswith("native") for name in findings["kernels"].values()):
            findings["faults"].append(f"Training runs on the slower reference ops: {native.status()}")
        if Path("/dev/nvidia0").exists():
            findings["faults"].append('There is an NVIDIA GPU that JAX does not use. Install ".[cuda]".')
    return findings


def format_findings(findings: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in findings["versions"].items() if number)
    lines = [f"Versions   {versions}", f"Native     {findings['native']}"]
    if devices := findings["devices"]:
        lines += [
            f"Devices    {len(devices)} x {devices[0]['kind']}, {devices[0]['usable_memory_gib']} GiB usable on each",
            f"Precision  {findings['precision']}, where precision.compute is auto",
            "Kernels",
            *(f"  {op:<16}{backend}" for op, backend in findings["kernels"].items()),
        ]
    return "\n".join([*lines, *([f"Fault: {fault}" for fault in findings["faults"]] or ["No fault found."])])


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _cache_faults(folder: Path) -> list[str]:
    fix = "set HEADWAY_CACHE to another folder"
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return [f"The cache, {folder}, cannot be written. Change its permissions, or {fix}."]
    if (free := shutil.disk_usage(existing).free / 2**30) < LOW_DISK_GIB:
        return [f"The disk of the cache, {folder}, has {free:.1f} GiB free. Make room, or {fix}."]
    return []
