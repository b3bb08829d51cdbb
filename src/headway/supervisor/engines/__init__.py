"""Engines put agents on hosts. Everything else about recovery is the same on all of them.

An engine's module has `describe(request) -> str`, for `--dry-run`, and `open_engine(request) -> Engine`. One whose
controller runs inside a scheduler's job also has `submit(request) -> str | None`: it submits the job and returns what
to tell the user, or returns None when this process already is that job.
"""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from headway.config import Config


@dataclass(frozen=True)
class Request:
    """What the user asked to be kept alive."""

    config: Config
    folder: Path
    """The run folder, as an absolute path. It may not exist yet."""
    arguments: list[str]
    """What follows `headway` in a command that asks for the same again, from the same working directory."""

    @property
    def host_names(self) -> list[str]:
        return [f"host-{index}" for index in range(self.config.cluster.hosts + self.config.cluster.spares)]

    def agent_command(self, host: str, python: str = sys.executable) -> list[str]:
        return [python, "-P", "-m", "headway.supervisor.agent", str(self.folder), "--host", host]


class Engine:
    """What the controller can have done to hosts. The methods are called one at a time, on a thread.

    They may raise `HeadwayError`.
    """

    address = "127.0.0.1"
    """Where the controller listens, and agents reach it."""
    ends_at: float | None = None
    """When the scheduler will end the job, in seconds since the epoch."""
    is_spent = False
    """Whether this job can never have enough hosts again. The run then ends its turn, as at a time limit."""

    def place(self, host: str) -> None:
        """See that an agent of this name runs or is on its way. Called again while it stays away."""

    def release(self, host: str) -> None:
        """End this agent, which is lost or no longer needed."""

    def quarantine(self, host: str, machine: str, reason: str) -> None:
        """Keep agents off this machine. The controller has already stopped using it."""

    def requeue(self, has_worked: bool) -> bool:
        """Ask for another turn, once the run is saved ahead of a time limit. Returns whether one will come."""
        return False

    def close(self) -> None:
        """The controller is leaving, and has told the agents to."""


def module_of(config: Config) -> ModuleType:
    return import_module(f"{__name__}.{config.cluster.engine}")
