"""What the operating system says of a worker and its descendants: whether they run, wait to, or are stopped."""

from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

QUIET_SECONDS = 2.0
IDLE_SHARE = 0.05
STARVED_SHARE = 0.5


class Activity:
    def __init__(self, now: float) -> None:
        self.processes: list[psutil.Process] = []
        """The worker first."""
        self.listed = -float("inf")
        self.cpu = self.frozen_seconds = 0.0
        self._frozen_since: float | None = None
        # Times, each with the seconds until then of running, or of waiting for a CPU.
        self._ran: deque[tuple[float, float]] = deque()
        self._queued = (now, 0.0)

    def list_processes(self, pid: int, now: float) -> None:
        self.listed = now
        with suppress(psutil.Error):
            worker = self.processes[0] if self.processes else psutil.Process(pid)
            self.processes = [worker, *worker.children(recursive=True)]

    def measure(self, now: float) -> None:
        """Renew `cpu`, the seconds used so far, and `frozen_seconds`, for which a signal has held one stopped."""
        self.cpu, is_stopped = 0.0, False
        for process in self.processes:
            with suppress(psutil.Error), process.oneshot():
                self.cpu += sum(process.cpu_times()[:4])  # Its own, and its ended children's.
                is_stopped |= process.status() == psutil.STATUS_STOPPED
        if not is_stopped:
            self._frozen_since = None
        elif self._frozen_since is None:
            self._frozen_since = now
        self.frozen_seconds = 0.0 if self._frozen_since is None else now - self._frozen_since
        self._ran.append((now, self.cpu))
        while len(self._ran) > 2 and now - self._ran[1][0] >= QUIET_SECONDS:
            self._ran.popleft()

    def uses_cpu(self) -> bool:
        """Over the last `QUIET_SECONDS` that were measured."""
        (then, before), (now, after) = self._ran[0], self._ran[-1]
        return after - before > IDLE_SHARE * (now - then)

    def waits_to_run(self, now: float) -> bool:
        """Now, or for much of the time since the last look: starved ranks take turns to wait for each other."""
        is_waiting, queued = False, 0.0
        for process in self.processes:
            with suppress(OSError):
                for task in Path(f"/proc/{process.pid}/task").iterdir():
                    with suppress(OSError, IndexError):
                        state = (task / "stat").read_bytes().rpartition(b")")[2].split()[0]
                        is_waiting |= state in (b"R", b"D")  # Runnable, or waiting for a disk.
                        queued += int((task / "schedstat").read_bytes().split()[1]) / 1e9
        (then, before), self._queued = self._queued, (now, queued)
        return is_waiting or queued - before > STARVED_SHARE * (now - then)
