"""What recording costs, and how long a million steps take to analyse: `python -m benchmarks.goodput`."""

import json
import random
import time
from pathlib import Path

from cyclopts import run

from benchmarks.output import scratch_folder
from benchmarks.watch import time_command
from headway import goodput

STARTS = 10


def time_recording(folder: Path, steps: int = 25_000) -> tuple[float, float]:
    """Microseconds of wall clock and of CPU for an event, with the writing, until the log is closed."""
    clock, cpu = time.perf_counter(), time.process_time()
    with goodput.Recorder(folder) as recorder:
        for step in recorder.batches(range(steps)):
            with recorder.step(step):
                pass
    seconds = time.perf_counter() - clock, time.process_time() - cpu
    events = len(next(folder.iterdir()).read_bytes().splitlines())
    assert events > 4 * steps, "events were dropped"
    return seconds[0] / events * 1e6, seconds[1] / events * 1e6


def append_steps(path: Path, now: float, steps: range, chance: random.Random) -> float:
    """As Headway's loop records them, four events each, with a save every 500. One in a hundred is slow."""
    line = '{"version": 1, "timestamp": %.6f, "event": "phase_%s", "phase": %s}\n'
    with path.open("a") as file:
        for step in steps:
            own, loaded = f'"step", "step": {step}', now + chance.uniform(0.001, 0.02)
            end = loaded + chance.gauss(1, 0.01) + (chance.random() < 0.01)
            file.write(line % (now, "start", own) + line % (now + 1e-5, "start", '"data_loading"'))
            file.write(line % (loaded, "end", '"data_loading"') + line % (end, "end", own))
            now = end + 1e-4
            if step % 500 == 0:
                save = f'"checkpoint_save", "step": {step}, "tier": "durable", "background": true'
                file.write(line % (now, "start", save) + line % (now + 2, "end", save))
                now += 2.001
    return now


def write_run(folder: Path, steps: int, starts: int = STARTS) -> tuple[Path, float]:
    """A run that is killed between its starts and redoes 100 steps. Returns its last file and time."""
    (folder / "events").mkdir(parents=True)
    now, chance = 1.7e9, random.Random(0)
    for start in range(starts):
        path, now = folder / "events" / f"{start}.jsonl", now + 60
        event = {"version": 1, "timestamp": now, "event": "job_start", "host": "a", "pid": start, "rank": 0}
        path.write_text(json.dumps(event) + "\n")
        taken = range(max(1, start * steps // starts - 99), (start + 1) * steps // starts + 1)
        now = append_steps(path, now + 20, taken, chance)
    return path, now


def time_goodput(folder: Path, steps: int, repeats: int = 1) -> float:
    seconds, printed = time_command("goodput", folder, "--json", repeats=repeats)
    assert json.loads(printed)["steps_kept"] == steps
    return seconds


def time_call(folder: Path) -> float:
    clock = time.perf_counter()
    goodput.advise(goodput.read(folder))
    return time.perf_counter() - clock


def main(steps: int = 1_000_000) -> None:
    """Time the recorder, then `headway goodput` as a whole command. Repeated queries give the median of five."""
    with scratch_folder() as folder:
        print(
            "An event: {:.1f} µs of wall clock, {:.1f} µs of CPU".format(*time_recording(folder / "recorded"))
        )
        write_run(folder / "short", 200, starts=1)
        print(f"200 steps: {time_goodput(folder / 'short', 200, repeats=5):.2f} s")
        path, now = write_run(run_folder := folder / "long", steps)
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        print(
            f"{steps:,} steps in {STARTS} starts, {size / 1e6:,.0f} MB: {time_goodput(run_folder, steps):.2f} s"
        )
        again = []
        for _ in range(5):
            now = append_steps(path, now, range(steps + 1, (steps := steps + 50) + 1), random.Random(steps))
            again.append(time_goodput(run_folder, steps))
        print(f"Again, after 50 more steps: {sorted(again)[2]:.2f} s")
        print(f"Again, from Python: {sorted(time_call(run_folder) for _ in range(5))[2]:.2f} s")


if __name__ == "__main__":
    run(main)
