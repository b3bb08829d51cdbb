"""The event log: what each process of a run was doing, and when. `docs/goodput.md` gives the format."""

import atexit
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from headway.errors import Interrupted, tell

VERSION = 1
HEARTBEAT_SECONDS = 5.0
_WRITE_EVERY_SECONDS = 0.02
_WATCH_EVERY_SECONDS = 0.1
_SHORTEST_PAUSE_SECONDS = 1.0
_MOST_WAITING_LINES = 200_000

Batch = TypeVar("Batch")


class Recorder:
    """Records what one process does, in a file of its own. Threads do the writing, so no call waits or fails.

    A supervisor's `HEADWAY_EVENTS` takes the place of a worker's `folder`. The rank defaults to the launcher's.
    """

    def __init__(
        self, folder: str | Path | None = None, rank: int | None = None, *, role: str = "worker"
    ) -> None:
        folder = (role == "worker" and os.environ.get("HEADWAY_EVENTS")) or folder or "events"
        if rank is None:
            rank = _from_environment("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK") or 0
        self._pid = os.getpid()
        self._identity: dict[str, Any] = {
            "host": os.environ.get("HEADWAY_HOST") or socket.gethostname(),
            "pid": self._pid,
            **({"rank": rank} if role == "worker" else {"role": role}),
        }
        if role == "worker" and (attempt := _from_environment("HEADWAY_ATTEMPT")) is not None:
            self._identity["attempt"] = attempt
        self._created = self._last_event = time.time()
        self._has_started = False
        # One host dates the run's death closely; thousands doing so would flood the controller.
        self._heartbeat_seconds = HEARTBEAT_SECONDS if rank or role != "worker" else HEARTBEAT_SECONDS / 10
        self._closed = threading.Event()
        name = f"{time.time_ns() // 1_000_000}-{rank if role == 'worker' else role}-{self._pid}.jsonl"
        self._file = _BackgroundFile(Path(folder).expanduser().absolute() / name)
        threading.Thread(target=self._watch, name="headway-heartbeat", daemon=True).start()
        atexit.register(self._close_at_exit)

    def step(self, step: int) -> AbstractContextManager[None]:
        """One update. Number the steps across restarts: a number that comes again marks lost progress."""
        return self.phase("step", step=step)

    def phase(self, name: str, *, since: float | None = None, **fields: Any) -> AbstractContextManager[None]:
        """Time spent on `name`, a standard kind or your own. Phases may nest, and the innermost counts."""
        return _Phase(self, _spell({"phase": name, **fields}), since)

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """The loader's batches, with each wait for one recorded as data loading."""
        with self.phase("data_loading"):
            batches = iter(loader)
        while True:
            with self.phase("data_loading"):
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            yield batch

    def record(self, event: str, *, timestamp: float | None = None, **fields: Any) -> None:
        self._append(timestamp, _spell({"event": event, **fields}))

    @contextmanager
    def job(self, since: float | None = None) -> Iterator[None]:
        """The life of this process in the run, from `since` or from now. Leaving it closes the log."""
        self._start(since)
        with self:
            yield

    def flush(self, timeout: float = 2.0) -> None:
        """Wait until what was recorded is in the file, as before `os._exit`."""
        if os.getpid() == self._pid and not self._closed.is_set():
            self._file.flush(timeout)

    def close(self, error: BaseException | None = None) -> None:
        """Record how the job ended, and write what is left."""
        if self._closed.is_set() or os.getpid() != self._pid:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.record("job_end", outcome="finished")
        elif isinstance(error, Interrupted | KeyboardInterrupt):
            self.record("job_end", outcome="interrupted")
        else:
            self.record("job_end", outcome="failed", error=str(error) or type(error).__name__)
        self._closed.set()
        self._file.close()
        atexit.unregister(self._close_at_exit)

    def __enter__(self) -> Self:
        self._start(self._created)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _close_at_exit(self) -> None:
        self.close(getattr(sys, "last_value", None))

    def _start(self, since: float | None) -> None:
        if not self._has_started:
            self._has_started = True
            self.record("job_start", timestamp=since, **self._identity)

    def _append(self, timestamp: float | None, fields: str) -> None:
        if not self._has_started:
            self._start(self._created)
        self._last_event = now = time.time()
        when = now if timestamp is None else timestamp
        self._file.append(f'{{"version": {VERSION}, "timestamp": {when:.6f}, {fields}}}\n')

    def _watch(self) -> None:
        """Date a death to within a heartbeat, and notice a process that was frozen: it slept long on no CPU."""
        clock, cpu = time.monotonic(), time.process_time()
        while not self._closed.wait(_WATCH_EVERY_SECONDS):
            slept, used = time.monotonic() - clock, time.process_time() - cpu
            clock, cpu = clock + slept, cpu + used
            if not self._has_started:
                continue
            if slept > _SHORTEST_PAUSE_SECONDS and used < slept / 4:
                self.record("pause", seconds=round(slept - _WATCH_EVERY_SECONDS, 3))
            elif time.time() - self._last_event > self._heartbeat_seconds:
                self.record("heartbeat")


class _Phase:
    """A class, since a generator would take a third of an event's time."""

    def __init__(self, recorder: Recorder, fields: str, since: float | None) -> None:
        self._append, self._fields, self._since = recorder._append, fields, since

    def __enter__(self) -> None:
        self._append(self._since, f'"event": "phase_start", {self._fields}')

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._append(None, f'"event": "{"phase_end" if kind is None else "phase_abort"}", {self._fields}')


class _BackgroundFile:
    """Lines wait in a bounded queue for a thread, which outlasts a slow or full disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting: SimpleQueue[str | threading.Event] = SimpleQueue()
        self._unwritten = b""
        self._dropped = 0
        self._has_complained = self._is_closing = False
        self._descriptor: int | None = None
        threading.Thread(target=self._keep_writing, name="headway-events", daemon=True).start()

    def append(self, line: str) -> None:
        if self._waiting.qsize() < _MOST_WAITING_LINES:
            self._waiting.put(line)
        else:
            self._dropped += 1

    def flush(self, timeout: float) -> None:
        self._waiting.put(written := threading.Event())
        written.wait(timeout)

    def close(self) -> None:
        self._is_closing = True
        self.flush(2.0)

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            items = [self._waiting.get()]
            items += [self._waiting.get() for _ in range(self._waiting.qsize())]
            self._write([item for item in items if isinstance(item, str)])
            for item in items:
                if not isinstance(item, str):
                    is_last = self._is_closing and self._waiting.empty()
                    item.set()
            time.sleep(_WRITE_EVERY_SECONDS)
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)

    def _write(self, lines: list[str]) -> None:
        if len(self._unwritten) > 100 * _MOST_WAITING_LINES:
            self._dropped += len(lines)
            lines = []
        elif dropped := self._dropped:
            self._dropped -= dropped
            fields = {"version": VERSION, "timestamp": time.time(), "event": "dropped", "events": dropped}
            lines.append(json.dumps(fields) + "\n")
        self._unwritten += "".join(lines).encode()
        try:
            while self._unwritten:
                if self._descriptor is None:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]
        except OSError as error:
            if not self._has_complained:
                self._has_complained = True
                tell(f"{self._path} cannot be written ({error.strerror}), so goodput may miss some events.")


def _plain(value: Any) -> Any:
    """NumPy's, JAX's and PyTorch's scalars become numbers, and anything else text."""
    try:
        return value.item()
    except Exception:
        return str(value)


_encode = json.JSONEncoder(default=_plain, skipkeys=True).encode


def _spell(fields: dict[str, Any]) -> str:
    """The members of a JSON object, without its braces."""
    try:
        return _encode(fields)[1:-1]
    except Exception:
        plain = {key: value for key, value in fields.items() if isinstance(value, str | int | float)}
        return _encode(plain)[1:-1]


def _from_environment(*names: str) -> int | None:
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)
