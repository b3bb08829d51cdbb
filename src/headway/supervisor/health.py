"""Keeps a host's sensors read, on threads: a driver, a disk, an endpoint or a check may be slow to answer."""

import threading
import time
from contextlib import suppress
from pathlib import Path

from headway.supervisor import sensors
from headway.supervisor.facts import SIGNALLED
from headway.supervisor.gpus import Gpus
from headway.supervisor.link import Message

LEAST_CHECK_SECONDS = 30


class Health:
    def __init__(self, run: Path, host: str) -> None:
        self.is_signalled = False
        self.warnings: dict[str, str] = {}
        self._run, self._host = run, host
        self._cluster: Message = {}
        # A sensor has its key here once it has answered.
        self._found: dict[str, str | None] = {}

    def follow(self, cluster: Message) -> None:
        """Sense by these settings from now on."""
        is_first, self._cluster = not self._cluster, cluster
        if is_first:
            for work in (self._keep_sensing, self._keep_checking):
                threading.Thread(target=work, daemon=True).start()

    @property
    def is_known(self) -> bool:
        return self._found.keys() == {"gpu_fault", "notice", "failed_check"}

    def report(self) -> Message:
        """The fields of `facts.Host` that it knows."""
        return self._found | ({"notice": SIGNALLED} if self.is_signalled else {})

    def _keep_sensing(self) -> None:
        gpus = Gpus()
        while True:
            cluster = self._cluster
            self._found["gpu_fault"] = gpus.fault()
            self._found["notice"] = sensors.notice(cluster["notice_file"], cluster["notice_url"], self._host)
            unseen = {"gpus": gpus.blind_spot} if gpus.blind_spot else {}
            self.warnings = sensors.scarcities(self._run) | unseen
            time.sleep(cluster["heartbeat"])

    def _keep_checking(self) -> None:
        failure = None
        while True:
            command, every = self._cluster["check"], self._cluster["check_every"]
            # A check that cannot be started, as when memory is short, leaves the last answer standing.
            with suppress(OSError):
                patience = max(every, LEAST_CHECK_SECONDS)
                failure = sensors.failed_check(command, self._host, patience) if command else None
            self._found["failed_check"] = failure
            time.sleep(every)
