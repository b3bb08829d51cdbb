"""The workers on one host: starting them through the standby process, and ending them."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from headway import assignment
from headway.supervisor.clock import Clock
from headway.supervisor.link import Link, Message
from headway.supervisor.program import TRAINER, Program
from headway.supervisor.ranks import rank_variables
from headway.supervisor.standby import kill_descendants
from headway.supervisor.watch import Watch

STACK_SECONDS = 3.0


class Crew:
    def __init__(
        self, host: str, program: Program, scratch: Path, clock: Clock, wake: Callable[[], None]
    ) -> None:
        self.program, self.attempt, self.is_warm = program, 0, False
        self.watches: list[Watch] = []
        self._host, self._scratch, self._clock, self._wake = host, scratch, clock, wake
        # By a worker's name. An order waits until the standby process is warm.
        self._unsent: dict[str, Message] = {}
        self._alive: dict[str, Watch] = {}
        self._link: Link | None = None
        self._standby: psutil.Process | None = None
        self.is_ending = self._owes_stacks = False

    async def keep_standby(self) -> None:
        """Until cancelled, which ends the standby process and every worker."""
        while True:
            ours, theirs = socket.socketpair()
            command = [sys.executable, "-P", "-m", "headway.supervisor.standby"]
            command += [TRAINER] if self.program.is_trainer else []
            with theirs:
                process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            self._standby = psutil.Process(process.pid)
            self._link = link = Link(*await asyncio.open_unix_connection(sock=ours))
            try:
                with suppress(EOFError, OSError):
                    while True:
                        self._hear(await link.receive())
            finally:
                self.is_warm = False
                kill_descendants(self._standby)
                link.close()
                process.kill()
                status = process.wait()
                for watch in self._alive.values():
                    with suppress(OSError):
                        if watch.pid:
                            os.killpg(watch.pid, signal.SIGKILL)
                    watch.ended(status or 1, self._clock())
                self._alive.clear()
                self._unsent.clear()
                self._wake()
            await asyncio.sleep(0.5)

    def _hear(self, message: Message) -> None:
        if message.get("warm"):
            self.is_warm = True
            self._place_orders()
        elif "pid" in message:
            self._alive[message["name"]].pid = message["pid"]
            if self.is_ending:
                self.kill()
        else:
            self._alive.pop(message["name"]).ended(message["status"], self._clock())
        self._wake()

    def _place_orders(self) -> None:
        if self.is_warm and self._link:
            for order in self._unsent.values():
                self._link.send(order)
            self._unsent.clear()

    def start(self, order: Message, secret: str) -> None:
        for watch in self.watches:
            shutil.rmtree(watch.folder, ignore_errors=True)
        self.attempt, self.watches, self.is_ending = order["attempt"], [], False
        index, each = order["hosts"].index(self._host), self.program.processes
        for local in range(each):
            name = f"{self.attempt}-{local}"
            watch = Watch(index * each + local, self._scratch / name, self.program, self._clock())
            environment = rank_variables(order, index, local, self.program) | {
                "HEADWAY_EVENTS": str(watch.events),
                "HEADWAY_HOST": self._host,
                "HEADWAY_ATTEMPT": str(self.attempt),
            }
            if self.program.is_trainer:
                environment[assignment.VARIABLE] = self._write_assignment(order, watch, secret)
            self.watches.append(watch)
            self._alive[name] = watch
            self._unsent[name] = {
                "name": name,
                "command": self.program.command,
                "directory": order["directory"],
                "environment": environment,
                "output": [str(tail.path) for tail in watch.output.values()],
            }
        self._place_orders()

    def _write_assignment(self, order: Message, watch: Watch, secret: str) -> str:
        own = {"host": self._host, "attempt": self.attempt, "hosts": order["hosts"], "secret": secret}
        files = {"report": str(watch.report_file), "stack": str(watch.stack_file)}
        path = watch.folder / "assignment"
        path.write_text(json.dumps(own | files | order["assignment"] | {"settings": self.program.settings}))
        return str(path)

    def notify(self, number: int) -> None:
        for name, watch in list(self._alive.items()):
            if name in self._unsent:
                self._call_off(name, number)
            elif watch.pid is None:
                self.is_ending = True
            else:
                watch.notify(number)

    def _call_off(self, name: str, number: int) -> None:
        del self._unsent[name]
        self._alive.pop(name).ended(-number, self._clock())
        self._wake()

    def kill(self) -> None:
        self.is_ending = True
        for name in list(self._unsent):
            self._call_off(name, signal.SIGKILL)
        for watch in self._alive.values():
            with suppress(OSError):
                if watch.pid:
                    os.kill(watch.pid, signal.SIGKILL)
        if self._standby and self.is_warm:
            kill_descendants(self._standby)

    async def take_stacks(self) -> None:
        self._owes_stacks = True
        running = [watch for watch in self._alive.values() if watch.pid and watch.status is None]
        for watch in running:
            watch.freeze(self._clock())
        # Until every host has frozen its own, one worker's death would move the others on.
        await asyncio.sleep(0.2)
        for watch in running:
            watch.abort()
        deadline = self._clock() + STACK_SECONDS
        while self._clock() < deadline and self._has_processes():
            await asyncio.sleep(0.02)
        for watch in running:
            watch.read(self._clock(), is_last=True)
            text = watch.stack() or "It wrote no stack: it is not Python, or it is stuck in the kernel.\n"
            name = f"attempt-{self.attempt}-rank-{watch.rank}.txt"
            watch.entries.append(("stacks", name, f"Process {watch.pid} on {self._host}\n\n{text}"))
        self._owes_stacks = False

    def is_clear(self) -> bool:
        """Whether every process is gone and all is ready to send: the next start drops what has not been sent."""
        if self._alive or self._owes_stacks:
            return False
        if (remain := self._has_processes()) and self.is_ending:
            self.kill()
        return not remain

    def _has_processes(self) -> bool:
        with suppress(psutil.Error):
            return bool(self.is_warm and self._standby and self._standby.children())
        return False
