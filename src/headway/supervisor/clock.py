"""The clock by which others are judged to be late or silent."""

import time

LONGEST_TICK = 1.0


class Clock:
    """Stands nearly still while its own process is starved or suspended, since nothing could be heard then."""

    def __init__(self) -> None:
        self._now, self._read = 0.0, time.monotonic()

    def __call__(self) -> float:
        before, self._read = self._read, time.monotonic()
        self._now += min(self._read - before, LONGEST_TICK)
        return self._now
