"""The agent of one host. It senses, reports to the controller, and starts and ends workers when it is told to."""

import argparse
import asyncio
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from headway import snapshots
from headway.errors import tell
from headway.supervisor import link
from headway.supervisor.clock import Clock
from headway.supervisor.crew import Crew
from headway.supervisor.files import Files
from headway.supervisor.health import Health
from headway.supervisor.link import Link, Message
from headway.supervisor.program import Program

# How long an agent keeps its snapshots, waiting for a controller.
ORPHAN_SECONDS = 300.0
# Reading the workers' files takes CPU time from them. An exit is seen at once, as the standby process tells of it.
POLL_SECONDS, CLOSE_POLL_SECONDS = 0.5, 0.1
# The workers of a host that is cut off must be dead before the controller replaces them.
LEASE_SHARE = 0.75


class Agent:
    def __init__(self, run: Path, host: str, machine: str, scratch: Path) -> None:
        self._files, self._host, self._machine, self._scratch = Files(run), host, machine, scratch
        self._clock, self._urgent = Clock(), asyncio.Event()
        self._health = Health(run, host)
        self._cluster: Message = {}
        self._memory, self._secret, self._snapshots = ExitStack(), "", ""
        self._ports: list[socket.socket] = []
        self._heard = 0.0

    def note_signal(self) -> None:
        self._health.is_signalled = True
        self._urgent.set()

    async def serve(self) -> int:
        """Follow one controller after another. The snapshots stay, so that the next can use them."""
        reason, since = "it has not started", time.monotonic()
        while time.monotonic() - since < ORPHAN_SECONDS:
            if self._health.is_signalled:
                return 0
            if contact := self._files.read(self._files.contact):
                try:
                    controller = await link.connect(contact["address"], contact["port"], contact["secret"])
                except link.BROKEN as error:
                    reason = str(error) or type(error).__name__
                else:
                    with suppress(*link.BROKEN):
                        return await self._follow(controller, contact["secret"])
                    since = time.monotonic()
            await asyncio.sleep(0.25)
        tell(f"error: {self._host} found no controller through {self._files.contact}: {reason}.")
        return 1

    async def _follow(self, controller: Link, secret: str) -> int:
        tasks: list[asyncio.Task[None]] = []
        try:
            async with asyncio.timeout(link.GREETING_SECONDS):
                welcome = await controller.receive()
            address, program = controller.own_address, Program(**welcome["program"])
            self._prepare(welcome["cluster"], program, address, secret)
            crew = Crew(
                self._host, program, Path(tempfile.mkdtemp(dir=self._scratch)), self._clock, self._urgent.set
            )
            tasks.append(asyncio.create_task(crew.keep_standby()))
            while not self._health.is_known:
                await asyncio.sleep(0.02)
            own = {"name": self._host, "machine": self._machine, "pid": os.getpid(), "address": address}
            controller.send({"host": own | {"snapshots": self._snapshots}, "time": time.time()})
            self._heard = self._clock()
            tasks += map(asyncio.create_task, (self._obey(controller, crew), self._report(controller, crew)))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            return 0
        finally:
            controller.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _prepare(self, cluster: Message, program: Program, address: str, secret: str) -> None:
        self._cluster = cluster
        self._health.follow(cluster)
        if program.is_trainer and secret != self._secret:
            self._memory.close()
            self._snapshots = self._memory.enter_context(snapshots.serve(address, secret))
        self._secret = secret
        self._reserve_ports(address)

    def _reserve_ports(self, address: str) -> None:
        """Two for the next attempt to meet at, JAX's and PyTorch's.

        They stay bound while it runs. Its servers can still listen on them, but the system gives them to nobody else.
        """
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        fresh = [socket.socket(family) for _ in range(2)]
        for reserved in fresh:
            reserved.bind((address, 0))
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        for used in self._ports[2:]:
            used.close()
        self._ports = fresh + self._ports[:2]

    async def _obey(self, controller: Link, crew: Crew) -> None:
        while True:
            order = await controller.receive()
            self._heard = self._clock()
            match order.get("do"):
                case "start":
                    self._reserve_ports(controller.own_address)
                    crew.start(order, self._secret)
                case "notify":
                    crew.notify(order["signal"])
                case "kill":
                    if order["stacks"]:
                        await crew.take_stacks()
                    crew.kill()
                case "leave":
                    return
                case _:
                    continue
            self._urgent.set()

    async def _report(self, controller: Link, crew: Crew) -> None:
        sent, was_clear = -float("inf"), True
        while (now := self._clock()) - self._heard < LEASE_SHARE * self._cluster["heartbeat_timeout"]:
            statuses = [watch.status for watch in crew.watches]
            for watch in crew.watches:
                watch.read(now)
            has_exit = statuses != [watch.status for watch in crew.watches]
            may_be_clear = crew.is_ending and not was_clear
            if has_exit or may_be_clear or self._urgent.is_set() or now - sent >= self._cluster["heartbeat"]:
                self._urgent.clear()
                sent, was_clear = now, crew.is_clear()
                self._send_report(controller, crew, was_clear, now)
            # Steps in a program's output are dated when they are read, so that is read more often.
            poll = CLOSE_POLL_SECONDS if crew.program.pattern or crew.is_ending else POLL_SECONDS
            with suppress(TimeoutError):
                # Not `wait_for`, which in Python 3.11 swallows a cancellation if the event is set.
                async with asyncio.timeout(min(poll, self._cluster["heartbeat"])):
                    await self._urgent.wait()
        raise TimeoutError("the controller is silent")

    def _send_report(self, controller: Link, crew: Crew, is_clear: bool, now: float) -> None:
        for watch in crew.watches:
            watch.read(now, is_last=is_clear)
            for entry in watch.entries:
                controller.send({"append": entry})
            if watch.steps_shown:
                controller.send({"steps": watch.steps_shown})
            watch.entries, watch.steps_shown = [], []
        report = {
            "attempt": crew.attempt,
            "is_clear": is_clear,
            "is_warm": crew.is_warm,
            "ports": [reserved.getsockname()[1] for reserved in self._ports[:2]],
            **self._health.report(),
        }
        workers = [asdict(watch.sense(now)) for watch in crew.watches]
        controller.send({"report": report, "workers": workers, "warnings": self._health.warnings})


async def _live(run: Path, host: str, machine: str, dies_with_stdin: bool) -> int:
    loop = asyncio.get_running_loop()
    with tempfile.TemporaryDirectory(prefix="headway-agent-", ignore_cleanup_errors=True) as scratch:
        agent = Agent(run, host, machine, Path(scratch))
        loop.add_signal_handler(signal.SIGTERM, agent.note_signal)
        loop.add_signal_handler(signal.SIGUSR1, lambda: None)
        serving = asyncio.create_task(agent.serve())

        def end_with_stdin() -> None:
            while os.read(0, 4096):
                pass
            loop.call_soon_threadsafe(serving.cancel)

        if dies_with_stdin:
            threading.Thread(target=end_with_stdin, daemon=True).start()
        await asyncio.wait([serving])
    return 1 if serving.cancelled() else serving.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="The run folder.")
    parser.add_argument(
        "--host", default=socket.gethostname(), help="A name that no other agent of the run has."
    )
    parser.add_argument("--machine", default=socket.gethostname(), help="What the engine calls this machine.")
    parser.add_argument("--die-with-stdin", action="store_true", help="End when standard input closes.")
    given = parser.parse_args()
    runner = asyncio.Runner()
    status = runner.run(_live(given.run.absolute(), given.host, given.machine, given.die_with_stdin))
    sys.stderr.flush()
    os._exit(status)  # A sensor's thread may be stuck in a driver.


if __name__ == "__main__":
    main()
