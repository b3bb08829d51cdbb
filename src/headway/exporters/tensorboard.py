"""TensorBoard's event files. Scalars take so little of the format that no TensorBoard is needed."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headway import tfrecords
from headway.exporters.delivery import Sample
from headway.goodput.tfevents import SESSION_START, Event

LARGEST_STEP = 2**63 - 1


class TensorBoard:
    name = "TensorBoard"
    seconds_between_sends = 1.0

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self) -> None:
        self._folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names.
        self._path = self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._size = self._path.write_bytes(_record(time.time(), 0, file_version=b"brain.Event:2"))

    def send(self, samples: Sequence[Sample]) -> None:
        records = []
        for sample in samples:
            if sample.restarts:  # A reader then forgets the steps from this one on.
                records.append(_record(sample.time, sample.step, session_log={"status": SESSION_START}))
            scalars = [
                {"tag": name.encode(errors="replace"), "simple_value": value}
                for name, value in sample.values.items()
            ]
            records.append(_record(sample.time, sample.step, summary={"value": scalars}))
        with self._path.open("r+b") as file:
            file.seek(self._size)  # Over whatever a full disk left of the batch before.
            written = file.write(b"".join(records))
        self._size += written

    def close(self, failed: bool) -> None:
        pass


def _record(moment: float, step: int, **content: Any) -> bytes:
    event = Event(wall_time=moment, step=max(-LARGEST_STEP, min(step, LARGEST_STEP)), **content)
    return tfrecords.framed(event.SerializeToString())
