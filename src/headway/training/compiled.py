"""The compiled step, kept in the cache for later runs, and in a supervised run's folder for its other hosts.

JAX's own cache always traces, trusts whoever can write to it, keeps a damaged entry, and cannot leave out a program.
"""

import os
import pickle
import re
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from headway import assignment, ops
from headway.cache import cache_folder
from headway.errors import Tell
from headway.ops.cpu import calls
from headway.training import processes, starting
from headway.training.blueprint import Blueprint
from headway.training.flags import compiler_options, users_flags
from headway.training.job import Job, precision_of
from headway.training.program_keys import key_of_blueprint, key_of_program
from headway.training.program_store import ProgramStore

CACHE_BYTES = 2 * 2**30
SWITCH, FOLDER = "jax_enable_compilation_cache", "jax_compilation_cache_dir"

_switching_jax_cache = threading.Lock()


def start_compiling(job: Job, background: Executor, tell: Tell) -> Future[jax.stages.Compiled]:
    """Needs neither data nor weights, so it goes on while they load. Every process calls it."""
    finding = background.submit(_Step, job, _stores(job, tell))
    # All load or all compile, since a GPU compilation shares its tuning among the processes.
    all_have_it = jax.process_count() == 1 or bool(processes.from_all(bool(finding.result().entry)).all())
    return background.submit(lambda: finding.result().load_or_compile(all_have_it))


def _stores(job: Job, tell: Tell) -> list[ProgramStore]:
    """On CPUs, a loaded program with collectives has deadlocked where a compiled one has not.

    Restarts have never done so with `data` and `fsdp` alone. Other runs have too little to gain from the risk.
    """
    is_cpu = jax.default_backend() == "cpu"
    cpu_axes = {axis for axis, size in job.layout.mesh_sizes.items() if size > 1 and is_cpu}
    with _switching_jax_cache:
        is_wanted = jax.config.values[SWITCH] and "xla_dump" not in users_flags()
    stores = []
    if is_wanted and not cpu_axes:
        cache = ProgramStore(cache_folder(f"compiled-{os.geteuid()}"), most_bytes=CACHE_BYTES)
        if cache.is_open_to_others():
            tell(f"Warning: others can write to {cache.folder}, so it keeps no compiled step. Remove it.")
        else:
            stores.append(cache)
    if (own := assignment.current()) and cpu_axes <= {"data", "fsdp"}:
        stores.append(ProgramStore(Path(own.compiled), own.secret))
    return stores


class _Step:
    """A program is kept under its own key. Under its blueprint's is only that key, which saves the tracing."""

    def __init__(self, job: Job, stores: list[ProgramStore]) -> None:
        self._job, self._stores = job, stores
        self._options = compiler_options(job.mesh, job.config.train.deterministic)
        with jax.set_mesh(job.mesh):
            self._kernels = self._backends()
            self._shortcut = key_of_blueprint(Blueprint.of(job), self._options) if stores else None
            self._key = (self._read(self._shortcut) or b"").decode() or None
            self.entry = self._read(self._key)
            if stores and not self.entry:
                self._key = key_of_program(self._traced, self._lowered, job.mesh, self._options)
                self.entry = self._read(self._key)

    def load_or_compile(self, may_load: bool) -> jax.stages.Compiled:
        with jax.set_mesh(self._job.mesh):
            compiled = self._load(self.entry) if may_load and self.entry else None
            compiled = compiled or self._compile()
            # A kernel that has failed its trial must fail it, and be reported, at the next start too.
            has_passed_trials = self._backends() == self._kernels
        if self._key and self.entry:
            self._keep(self._key, self.entry)
            if self._shortcut and has_passed_trials:
                self._keep(self._shortcut, self._key.encode())
        return compiled

    @cached_property
    def _traced(self) -> jax.stages.Traced:
        return starting.trace_update(self._job)

    @cached_property
    def _lowered(self) -> jax.stages.Lowered:
        return self._traced.lower()

    def _backends(self) -> dict[str, str]:
        return ops.backends(precision_of(self._job.config).dtype)

    def _compile(self) -> jax.stages.Compiled:
        if not self._key:
            return self._lowered.compile(dict(self._options))
        with _past_jax_cache():
            compiled = self._lowered.compile(dict(self._options))
        kernels = set(re.findall(r"custom_call @headway_(\w+)", self._lowered.as_text()))
        self.entry = None
        # Such as a user's optimiser whose state cannot be pickled. The next start then compiles again.
        with suppress(Exception):
            self.entry = pickle.dumps((kernels, serialize(compiled)))
        return compiled

    def _load(self, entry: bytes) -> jax.stages.Compiled | None:
        try:
            kernels, (program, arguments, results) = pickle.loads(entry)
            for kernel in kernels:
                calls.registered(kernel)
            devices = list(self._job.mesh.devices.flat)
            return deserialize_and_load(program, arguments, results, execution_devices=devices)
        except Exception as error:
            warnings.warn(f"The kept step does not load ({error}), so it is compiled again.", stacklevel=1)
            return None

    def _read(self, key: str | None) -> bytes | None:
        return next(filter(None, (store.read(key) for store in self._stores)), None) if key else None

    def _keep(self, key: str, content: bytes) -> None:
        assignment.leave_if_stale()
        for store in self._stores:
            if store.read(key) != content:
                store.write(key, content)


@contextmanager
def _past_jax_cache() -> Iterator[None]:
    """A CPU program from JAX's own cache serialises without its code, and fails only when it is run again."""

    def use_cache(is_used: bool) -> None:
        jax.config.update(SWITCH, is_used)
        compilation_cache.reset_cache()

    with _switching_jax_cache:
        if is_in_the_way := jax.default_backend() == "cpu" and all(
            map(jax.config.values.get, (SWITCH, FOLDER))
        ):
            use_cache(False)
        try:
            yield
        finally:
            if is_in_the_way:
                use_cache(True)
