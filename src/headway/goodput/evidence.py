"""What every reader hands to the ledger."""

from dataclasses import dataclass, field
from pathlib import Path

from headway.errors import InputError
from headway.goodput.tracks import Track


@dataclass(frozen=True)
class Evidence:
    """All that was read about a run."""

    tracks: list[Track]
    now: float | None = None
    """Given if the run is still going on."""
    is_inferred: bool = False
    """Only the times at which steps ended are known."""
    ideal_step_seconds: float | None = None
    """What a step would take at the devices' peak."""
    devices: int | None = None
    notes: list[str] = field(default_factory=list)


def refuse_job(job: str | None, path: Path) -> None:
    """For the readers of formats that hold one job."""
    if job is not None:
        raise InputError(f"{path} holds no ml-goodput-measurement entries to choose among. Leave out --job.")
