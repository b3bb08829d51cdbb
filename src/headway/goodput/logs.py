"""Reads a file of events. What a long one came to is cached, so that the next query reads only its new lines."""

import json
import mmap
import os
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from headway.cache import cache_folder
from headway.drafts import replacing
from headway.goodput.parsing import EVENT, PROGRESS, Parser, join
from headway.goodput.tracks import Phases, Track, find_phases, in_order

_CACHE_VERSION = 2
_BLOCK_BYTES = 1 << 21
_FEWEST_BYTES_TO_CACHE = 1 << 16
"""Fewer new bytes than this are read faster than a cache is written."""


@dataclass(frozen=True)
class _Prefix:
    """What the first `size` bytes of a file came to."""

    size: int
    log: Parser
    phases: Phases
    settled_steps: int
    pending: np.ndarray
    """The events after the settled part."""

    @property
    def settled(self) -> Phases:
        return self.phases.until(self.settled_steps)

    def is_after(self, events: np.ndarray) -> bool:
        return bool(len(events) and len(self.settled.edges) and events["time"][0] < self.settled.edges[-1])


def read_tracks(path: Path) -> list[Track]:
    """One track, unless the logs of several processes were joined end to end."""
    with path.open("rb") as file:
        track = _read(file, path, _load(file, path)) or _read(file, path, None)
        assert track is not None
        if len(track.notes("job_start")) < 2:
            return [track] if track.log.last >= 0 else []
        file.seek(0)
        tracks = []
        for text in re.split(rb'(?m)^(?=.*"job_start")', file.read()):
            events = in_order((log := Parser(str(path))).parse(text + b"\n"))
            tracks.append(Track(find_phases(events), log, events[events["action"] == PROGRESS]))
        return [track for track in tracks if track.log.last >= 0]


def _read(file: BinaryIO, path: Path, cached: _Prefix | None) -> Track | None:
    """None if a new line dates from before the end of the cached part."""
    nothing = np.empty(0, EVENT)
    known = cached or _Prefix(0, Parser(str(path)), find_phases(nothing), 0, nothing)
    log, parts, rest = known.log, [known.pending], b""
    file.seek(known.size)
    while block := file.read(_BLOCK_BYTES) + file.readline():
        if not block.endswith(b"\n"):
            rest = block[block.rfind(b"\n") + 1 :]
        parts.append(log.parse(block))
        if rest:
            break
    size, events = file.tell() - len(rest), in_order(join(parts))
    if known.is_after(events):
        return None
    # A file that has not grown is used as it was cached, which spares a copy of it all.
    whole = known.phases if size == known.size else known.settled.followed_by(phases := find_phases(events))
    if size - known.size >= max(_FEWEST_BYTES_TO_CACHE, known.size // 1000):
        settled = phases.settled() if not (events["action"] == PROGRESS).any() else find_phases(nothing)
        steps = known.settled_steps + len(settled.first)
        _store(file, path, _Prefix(size, log, whole, steps, events[len(settled.edges) :]))
    # A last line with no end is torn, or still being written, unless its object is closed.
    if rest.rstrip().endswith(b"}"):
        events = in_order(join([events, log.parse(rest + b"\n")]))
        if known.is_after(events):
            return None
        whole = known.settled.followed_by(find_phases(events))
    return Track(whole, log, events[events["action"] == PROGRESS])


def _cache_file(path: Path) -> Path:
    return (
        cache_folder("goodput") / f"{zlib.crc32(os.fsencode(path.absolute())):08x}-{path.name[-100:]}.cache"
    )


def _fingerprint(file: BinaryIO, size: int) -> int:
    """Of the two ends of the first `size` bytes. A log only grows, so another file differs there."""
    ends = [os.pread(file.fileno(), min(size, 4096), at) for at in (0, max(0, size - 4096))]
    return zlib.crc32(b"".join(ends))


def _store(file: BinaryIO, path: Path, prefix: _Prefix) -> None:
    arrays = [*prefix.phases, prefix.pending.view(np.uint8)]
    header = {
        "version": _CACHE_VERSION,
        "size": prefix.size,
        "settled_steps": prefix.settled_steps,
        "fingerprint": _fingerprint(file, prefix.size),
        "log": asdict(prefix.log),
        "arrays": [(array.dtype.str, len(array)) for array in arrays],
    }
    target = _cache_file(path)
    # With no cache the answer is the same, only slower.
    with suppress(OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft, draft.open("wb") as cache:
            cache.write(json.dumps(header).encode() + b"\n")
            for array in arrays:
                cache.write(bytes(-cache.tell() % 8))
                cache.write(array.data)


def _load(file: BinaryIO, path: Path) -> _Prefix | None:
    with suppress(OSError, ValueError, KeyError, TypeError), _cache_file(path).open("rb") as cache:
        header = json.loads(cache.readline())
        if (header["version"], header["fingerprint"]) == (_CACHE_VERSION, _fingerprint(file, header["size"])):
            mapped, at, arrays = mmap.mmap(cache.fileno(), 0, access=mmap.ACCESS_READ), cache.tell(), []
            for dtype, length in header["arrays"]:
                at += -at % 8
                arrays.append(np.frombuffer(mapped, dtype, length, at))
                at += arrays[-1].nbytes
            log, phases = Parser(**header["log"]), Phases(*arrays[:-1])
            return _Prefix(header["size"], log, phases, header["settled_steps"], arrays[-1].view(EVENT))
    return None
