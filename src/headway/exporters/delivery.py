"""Carry samples to one destination: in the background, in batches, with retries and a bounded queue."""

import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from headway.errors import Tell, first_line

QUEUE_LENGTH = 10_000
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1.0, 60.0
CLOSING_SECONDS = 30.0


@dataclass(frozen=True)
class Sample:
    time: float
    step: int
    values: dict[str, float]
    """By name. In `badput/hang`, what follows the slash is a kind; in `eval_loss/math`, a set."""
    restarts: bool = False
    """Whatever was sent earlier for this step or a later one has been undone."""


class Sink(Protocol):
    """Its methods run on one thread of their own, and may block or raise."""

    name: str
    seconds_between_sends: float

    def open(self) -> None: ...

    def send(self, samples: Sequence[Sample]) -> None: ...

    def close(self, failed: bool) -> None: ...


def latest(samples: Sequence[Sample]) -> dict[str, float]:
    """For destinations that keep a value by time, and none by step."""
    values = {name: value for sample in samples for name, value in sample.values.items()}
    return {**values, "step": samples[-1].step}


def name_and_labels(key: str) -> tuple[str, dict[str, str]]:
    """For destinations with labels. The sets' losses get a name of their own, apart from the loss over all."""
    name, _, part = key.partition("/")
    name = re.sub(r"[^a-zA-Z0-9_]", "_", name)
    if part and name.startswith("eval_"):
        return f"{name}_by_set", {"set": part}
    return name, {"kind": part} if part else {}


class Courier:
    def __init__(self, sink: Sink, tell: Tell) -> None:
        self._sink, self._tell = sink, tell
        self._queue: deque[Sample] = deque(maxlen=QUEUE_LENGTH)
        self._changed = threading.Condition()
        self._offered = self._sent = 0
        self._is_open = self._is_down = self._run_failed = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name=f"headway {sink.name}", daemon=True)
        self._thread.start()

    def offer(self, samples: Sequence[Sample]) -> None:
        """Never waits for the destination. A full queue drops its oldest samples."""
        with self._changed:
            self._queue.extend(samples)
            self._offered += len(samples)
            self._changed.notify()

    def start_closing(self, failed: bool) -> None:
        with self._changed:
            self._run_failed = failed
            self._closing.set()
            self._changed.notify()

    def finish_closing(self, deadline: float) -> None:
        # One that is known to be down gets a last try, but not the time to hang in it.
        while self._thread.is_alive() and time.monotonic() < deadline:
            if self._is_down:
                deadline = min(deadline, time.monotonic() + FIRST_RETRY_SECONDS)
            self._thread.join(0.1)
        if lost := self._offered - self._sent:
            self._tell(
                f"{self._sink.name} did not get {lost:,} of {self._offered:,} samples. "
                "The run's metrics.jsonl and events are whole."
            )

    def _work(self) -> None:
        retry = FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closing.is_set() or not self._is_open)
                is_last = self._closing.is_set()
            worked = self._try_sending()
            if is_last:
                break
            ready = time.monotonic() + self._sink.seconds_between_sends
            self._closing.wait(max(self._sink.seconds_between_sends, 0 if worked else retry))
            if self._queue:
                time.sleep(max(0, ready - time.monotonic()))
            retry = FIRST_RETRY_SECONDS if worked else min(2 * retry, LAST_RETRY_SECONDS)
        try:
            if self._is_open:
                self._sink.close(self._run_failed)
        except Exception as error:
            self._tell(f"{self._sink.name} did not close cleanly ({first_line(error)}).")

    def _try_sending(self) -> bool:
        batch: list[Sample] = []
        try:
            if not self._is_open:
                self._sink.open()
                self._is_open = True
            with self._changed:
                batch = list(self._queue)
                self._queue.clear()
            if batch:
                self._sink.send(batch)
        except Exception as error:
            with self._changed:
                self._queue = deque([*batch, *self._queue], maxlen=QUEUE_LENGTH)
            if not self._is_down:
                self._tell(
                    f"{self._sink.name} is down ({first_line(error)}). Training goes on, and it is retried."
                )
            self._is_down = True
            return False
        self._sent += len(batch)
        if self._is_down:
            self._tell(f"{self._sink.name} works again.")
        self._is_down = False
        return True


def close_all(couriers: Sequence[Courier], failed: bool) -> None:
    deadline = time.monotonic() + CLOSING_SECONDS
    for courier in couriers:
        courier.start_closing(failed)
    for courier in couriers:
        courier.finish_closing(deadline)
