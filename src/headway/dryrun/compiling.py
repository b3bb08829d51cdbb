"""Compile a plan's best layout as `train` would, and sum up what came out as plain data."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import jax

from headway import sharding
from headway.dryrun.devices import TARGETS, lower_for, virtual_devices
from headway.dryrun.faults import explain
from headway.dryrun.program import Collective, collectives, compile_with_types
from headway.dryrun.surprises import surprises, weight_of, weights_by_scope
from headway.errors import HeadwayError, Tell
from headway.plan.objectives import objective_of
from headway.plan.planning import Plan
from headway.plan.sheets import GIB
from headway.training.job import Job
from headway.training.starting import saved_layout, trace_update

Summary = dict[str, Any]


def job_of(plan: Plan, devices: list[jax.Device]) -> Job:
    """As far as the step depends on it: there are no files of weights and no tokenizer."""
    mesh = sharding.make_mesh(plan.best.mesh_sizes, devices, plan.config.sharding.mode)
    objective = objective_of(plan.config, plan.work.teacher)
    return Job(plan.config, None, None, plan.model, plan.best, mesh, plan.chosen, objective)  # type: ignore[arg-type]


def dry_run(plan: Plan, tell: Tell) -> Summary:
    """It has `passed` unless the step fails on the CPU or on the plan's own platform."""
    started, faults = time.monotonic(), []
    tell(f"Compiling {plan.best.describe()} for {plan.count:,} virtual CPU device(s).")
    job = job_of(plan, virtual_devices(plan.count))
    summary: Summary = {"cpu_memory_gib": None, "collectives": [], "surprises": [], "lowered": {}}

    @contextmanager
    def noting_faults(platform: str) -> Iterator[None]:
        try:
            yield
        except HeadwayError:
            raise
        except Exception as error:  # Whatever a layer, a kernel or the compiler raises.
            faults.append(explain(error, platform, job))

    with noting_faults("cpu"), jax.set_mesh(job.mesh):
        compiled = compile_with_types(trace_update(job).lower())
    if not faults:
        summary |= _of_program(job, compiled)
    for platform in TARGETS:
        with noting_faults(platform):
            summary["lowered"][platform] = {"kernels": lower_for(job, platform)}
    needed = {"cpu", plan.hardware.platform.replace("gpu", "cuda")}
    return {
        "passed": not any(fault.platform in needed for fault in faults),
        "errors": list(map(asdict, faults)),
        **summary,
        "seconds": time.monotonic() - started,
    }


def _of_program(job: Job, compiled: jax.stages.Compiled) -> Summary:
    mesh, memory, teacher = job.mesh.shape, compiled.memory_analysis(), job.objective.teacher
    assert memory is not None
    found = collectives(compiled.as_text() or "", mesh)
    # The new state takes the place of the old.
    arguments = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    parts = {"state_and_batch": arguments / GIB, "temporaries": memory.temp_size_in_bytes / GIB}
    return {
        "cpu_memory_gib": {"total": sum(parts.values()), **parts},
        "collectives": _grouped(found, weights_by_scope(job.model, teacher)),
        "surprises": list(map(asdict, surprises(job.model, mesh, saved_layout(job), found, teacher))),
    }


def _grouped(found: list[Collective], names: dict[str, Any]) -> list[Summary]:
    """By kind and mesh axes, most bytes first."""
    groups = defaultdict(list)
    for each in found:
        groups[each.kind, each.axes].append(each)
    rows = []
    for (kind, axes), group in groups.items():
        largest = max(group, key=lambda each: each.bytes)
        rows.append(
            {
                "kind": kind,
                "axes": axes,
                "count": sum(each.times for each in group),
                "bytes": sum(each.bytes * each.times for each in group),
                "varies": any(each.varies for each in group),
                "largest": {
                    "bytes": largest.bytes,
                    "array": str(max(largest.results, key=lambda array: array.bytes)),
                    "parameter": weight_of(largest, names) if len(largest.results) == 1 else None,
                },
            }
        )
    return sorted(rows, key=lambda row: -row["bytes"])
