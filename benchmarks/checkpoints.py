"""What a save and a restore cost in each tier, beside Orbax's own writer: `python -m benchmarks.checkpoints`."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from cyclopts import run

from benchmarks.output import print_headings, print_row
from headway import snapshots
from headway.checkpoint import steps
from headway.checkpoint.memory import Memory
from headway.checkpoint.patience import Patience
from headway.checkpoint.writing import Save
from headway.config.checkpoint import CheckpointSettings
from headway.shelf import Shelf

ARRAYS = 32
State = dict[str, jax.Array]


def measure(
    name: str,
    state: State,
    begin: Callable[[int], Callable[[], Any]],
    read: Callable[[int], State],
    repeats: int,
) -> None:
    """`begin` returns when the loop could go on, with a function that waits until the save is whole."""
    rows = []
    for step in range(1, repeats + 1):
        started, processor = time.perf_counter(), time.process_time()
        wait = begin(step)
        blocked = time.perf_counter() - started
        wait()
        whole, processor = time.perf_counter() - started, time.process_time() - processor
        found = jax.block_until_ready(read(step))
        rows.append((blocked, whole, processor, time.perf_counter() - started - whole))
        assert all(np.array_equal(found[key], state[key]) for key in state), f"{name} gave other values back"
        del found
    print_row(name, *(f"{median(column):.2f} s" for column in zip(*rows, strict=True)))


def main(mib: int = 1024, repeats: int = 3, folder: Path | None = None) -> None:
    """Save `mib` of random float32 to `folder`, and to two stores of snapshots on loopback."""
    chance, shape = np.random.default_rng(0), (mib * 256 // ARRAYS, 1024)
    state = {f"w{index}": jax.device_put(chance.random(shape, np.float32)) for index in range(ARRAYS)}
    like = {name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for name, a in state.items()}
    print_headings("Tier", "The loop waits", "Whole after", "Processor time", "Restore")

    with snapshots.serve("127.0.0.1", "") as own, snapshots.serve("127.0.0.1", "") as peer:
        memory = Memory([own, peer], "", "run")
        memory.reserve(state)
        for step in (-1, 0):  # A run touches each slot for the first time only once.
            memory.take([step, 0], state, {}, lambda _: None).join()
        measure(
            "Snapshot, with its copy",
            state,
            lambda step: memory.take([step, 0], state, {}, lambda _: None).join,
            lambda step: memory.read([step, 0], like)[0],
            repeats,
        )
    memory = Memory([], "", "")  # Unmaps the slots.

    with tempfile.TemporaryDirectory(dir=folder) as path:
        shelf, settings = Shelf(path), CheckpointSettings(keep=1)

        def durable(step: int) -> Callable[[], None]:
            options: dict[str, Any] = {"patience": Patience(0, print), "on_end": lambda _: None}
            save = Save(shelf, step, state, {"run": "run"}, start=0, settings=settings, **options)
            save.start()
            return save.join

        measure("Durable step", state, durable, lambda step: steps.read(shelf, step, like)[0], repeats)

    one = ocp.CheckpointManagerOptions(max_to_keep=1)
    with tempfile.TemporaryDirectory(dir=folder) as path, ocp.CheckpointManager(path, options=one) as manager:

        def orbax(step: int) -> Callable[[], None]:
            manager.save(step, args=ocp.args.StandardSave(state))
            return manager.wait_until_finished

        def read(step: int) -> State:
            return manager.restore(step, args=ocp.args.StandardRestore(like))

        measure("Orbax's own writer, with its defaults", state, orbax, read, repeats)


if __name__ == "__main__":
    run(main)
