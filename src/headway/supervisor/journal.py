"""What the controller says and writes. Threads do it, so that a slow disk or a full pipe delays no decision."""

import os
import socket
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from headway.errors import Tell
from headway.events import Recorder
from headway.supervisor import policy
from headway.supervisor.facts import Host, State
from headway.supervisor.files import Files

STATUS_SECONDS = 2.0
MOST_WARNINGS = 20


class Journal:
    def __init__(self, files: Files, events: Recorder, tell: Tell, engine: str) -> None:
        self.events, self.record = events, events.record
        self._files, self._tell, self._engine = files, tell, engine
        self._disk, self._terminal = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._told: set[str] = set()
        self._warned: set[tuple[str, str]] = set()
        self._shown: tuple[Any, ...] = ()
        self._shown_at = 0.0
        self._writing: Future[None] | None = None

    def tell(self, text: str) -> None:
        self._terminal.submit(self._tell, text)

    def tell_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self.tell(text)

    def warn(self, host: str, topic: str, text: str) -> None:
        if (host, topic) not in self._warned:
            self._warned.add((host, topic))
            self.record("warning", host=host, text=text)
            if len(self._warned) <= MOST_WARNINGS:
                self.tell(f"Warning: on {host}, {text}.")
            else:
                self.tell_once("warnings", f"Further warnings are only in {self._files.run / 'events'}.")

    def append(self, folder: str, name: str, text: str) -> None:
        if folder in ("stdout", "stderr"):
            self._terminal.submit(_echo, folder, text)
            folder = "logs"
        if folder in ("events", "logs", "stacks"):
            self._disk.submit(self._files.append, folder, name, text)

    def show(self, state: State, stage: str, attempt: int, now: float, error: str | None = None) -> None:
        """Write the file that `headway status` reads, if it is old or the workers have changed."""
        workers = [
            {"rank": one.rank, "host": host, "pid": one.pid} for host, one in state.workers() if one.pid
        ]
        shown = (stage, attempt, len(workers), len(state.hosts), len(state.bans))
        is_behind = self._writing is not None and not self._writing.done()
        if shown == self._shown and (is_behind or now - self._shown_at < STATUS_SECONDS):
            return
        self._shown, self._shown_at = shown, now
        members = set(state.attempt.hosts if state.attempt else ())
        hosts = [_describe(state, host, host.name in members, now) for host in state.hosts.values()]
        hosts += [{"name": name, "state": "lost"} for name in state.last_hosts if name not in state.hosts]
        fields = {
            "updated": time.time(),
            "state": stage,
            "controller": {"host": socket.gethostname(), "pid": os.getpid()},
            "engine": self._engine,
            "attempt": attempt,
            "restarts": len(state.faults),
            "step": state.step,
            "workers": workers,
            "hosts": hosts,
            "error": error,
        }
        self._writing = self._disk.submit(self._files.write, self._files.status, fields)

    def close(self) -> None:
        self._disk.shutdown()
        self._terminal.shutdown()


def _describe(state: State, host: Host, is_member: bool, now: float) -> dict[str, Any]:
    reason = policy.objection(state, host, now)
    role = "leaving" if host.notice else "quarantined" if reason else "working" if is_member else "spare"
    return {"name": host.name, "machine": host.machine, "pid": host.pid, "state": role, "reason": reason}


def _echo(name: str, text: str) -> None:
    with suppress(OSError, ValueError):
        print(text, end="", file=getattr(sys, name), flush=True)
