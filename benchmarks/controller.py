"""The controller on one core, with thousands of simulated agents: `python -m benchmarks.controller`.

The controller is the real one, in a process of its own. The agents speak the real protocol from this process, and
forward a training step's events each second, but start no workers.
"""

import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks.options import Parser
from headway.supervisor import link
from headway.supervisor.facts import Worker
from headway.supervisor.files import Files

# The local engine, less its agents.
CONTROLLER = """
from headway import cli
from headway.supervisor.engines import Engine, local
local.open_engine = lambda request: Engine()
cli.main()
"""
EVENTS = [
    ("phase_start", "data_loading"),
    ("phase_end", "data_loading"),
    ("phase_start", "step"),
    ("phase_end", "step"),
]


class Agent:
    def __init__(self, index: int) -> None:
        self.index, self.attempt, self.step, self.is_clear = index, 0, 0, True
        self.answered, self.longest_silence = time.monotonic(), 0.0

    async def live(self, contact: dict, delay: float) -> None:
        await asyncio.sleep(delay)
        self.link = await link.connect(contact["address"], contact["port"], contact["secret"])
        await self.link.receive()
        self.link.send({"host": {"name": f"host-{self.index}", "address": "127.0.0.1"}, "time": time.time()})
        self.answered = time.monotonic()
        beating = asyncio.create_task(self.beat())
        while (order := (await self.link.receive()).get("do")) != "leave":
            self.longest_silence = max(self.longest_silence, time.monotonic() - self.answered)
            self.answered = time.monotonic()
            if order:
                self.is_clear = order != "start"
                self.attempt += order == "start"
                self.report()
        beating.cancel()
        self.link.close()

    async def beat(self) -> None:
        while True:
            if not self.is_clear:
                self.step += 1
                common = {"version": 1, "timestamp": time.time(), "step": self.step}
                text = "".join(json.dumps(common | {"event": e, "phase": p}) + "\n" for e, p in EVENTS)
                self.link.send({"append": ["events", f"0-{self.index}-{self.attempt}.jsonl", text]})
            self.report()
            await asyncio.sleep(1)

    def report(self, status: int | None = None) -> None:
        worker = Worker(self.index, 1, status, step=self.step, phase="step", longest=1.0, pace=1.0)
        report = {"attempt": self.attempt, "is_clear": self.is_clear, "ports": [1, 2]}
        self.link.send(
            {"report": report, "workers": [] if self.is_clear else [asdict(worker)], "warnings": {}}
        )


async def measure(run: Path, controller: psutil.Process, count: int, seconds: float) -> None:
    files, agents = Files(run), [Agent(index) for index in range(count)]

    async def until_attempt(number: int) -> float:
        began = time.monotonic()
        while min(agent.attempt for agent in agents) < number:
            for task in filter(asyncio.Task.done, tasks):
                task.result()
            await asyncio.sleep(0.02)
        return time.monotonic() - began

    while not (contact := files.read(files.contact)):
        await asyncio.sleep(0.1)
    tasks = [asyncio.create_task(agent.live(contact, 3 * agent.index / count)) for agent in agents]
    print(f"{count:,} agents, arriving over 3 s, were all started after {await until_attempt(1):.1f} s")
    used, began = sum(controller.cpu_times()[:2]), time.monotonic()
    await asyncio.sleep(seconds)
    share = (sum(controller.cpu_times()[:2]) - used) / (time.monotonic() - began)
    print(f"Steady state: {share:.0%} of one core, {controller.memory_info().rss / 2**20:.0f} MiB")
    print(f"False alarms in {seconds:g} s: {max(agent.attempt for agent in agents) - 1}")
    agents[-1].report(status=-9)
    print(f"From one worker's death to every agent's new start: {await until_attempt(2):.1f} s")
    print(f"The longest wait for an answer: {max(agent.longest_silence for agent in agents):.1f} s")


def main() -> None:
    parser = Parser("controller", __doc__)
    parser.add_count("--agents", 2000, "simulated hosts")
    parser.add_argument("--seconds", type=float, default=30)
    given = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * given.agents + 256), hard))
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["supervise", "--out", folder, f"--hosts={given.agents}", "--progress=step", "--", "true"]
        with subprocess.Popen([sys.executable, "-c", CONTROLLER, *arguments]) as process:
            try:
                os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
                asyncio.run(measure(Path(folder), psutil.Process(process.pid), given.agents, given.seconds))
            finally:
                process.kill()


if __name__ == "__main__":
    main()
