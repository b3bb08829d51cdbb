"""The run folder: its record, its settings and its metrics."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from headway import assignment
from headway.errors import HeadwayError, InputError, refuse_later
from headway.shelf import Shelf, cause

if TYPE_CHECKING:  # Pydantic would take much of the time that `headway status` has.
    from headway.config import Config

FORMAT_VERSION = 2
LONGEST_LINE = 2**16

Result = TypeVar("Result")


@dataclass(frozen=True)
class Record:
    """`run.json`: what a resume checks, and what an export needs besides the weights."""

    settings: dict[str, Any]
    """Those of `config.toml`, which people edit, as they were at the last start."""
    versions: dict[str, str]
    devices: str
    fingerprints: dict[str, str]
    """Of what `model.source`, `data.train` and any `distill.teacher` hold, which their names alone do not fix."""
    planned: list[str]
    """The settings that were chosen for these devices, and not by the user."""
    steps: int
    chat_template: str | None
    stop_tokens: list[int]
    exported_step: int | None = None
    identity: str | None = None
    """Random. It marks the run's snapshots, and its `checkpoint.path`."""
    stopped_early: str | None = None
    """Why the run finished at `exported_step`, short of `steps`."""
    best: dict[str, Any] | None = None
    """The `step`, `metric` and `value` of the best whole checkpoint, for readers that do not ask its store."""
    branch: dict[str, Any] | None = None
    """The `run` and `step` that this one started from, and the `offset` of its steps from its batches."""

    @property
    def checkpoint_path(self) -> str | None:
        return self.settings.get("checkpoint", {}).get("path")


@dataclass(frozen=True)
class Outcome:
    """How a finished run ended."""

    step: int
    loss: float | None
    eval_loss: float | None
    model: Path


def saved_settings(config: "Config") -> dict[str, Any]:
    """Without `train.out`, so that a moved or copied run still means itself."""
    return config.replace({"train.out": None}).model_dump(mode="json", exclude_none=True)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.reference_file = path / "reference.npz"
        self.events = path / "events"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"

    def is_run(self) -> bool:
        return os.path.isfile(self.record_file)  # noqa: PTH113  Path.is_file raises on an overlong name.

    def shelf(self) -> Shelf:
        """Where the run's last start kept its checkpoints."""
        return Shelf((self.is_run() and self.read_record().checkpoint_path) or self.checkpoints)

    def saved_steps(self) -> list[int]:
        """Whole checkpoints, oldest first."""
        return self.reading_shelf(Shelf.steps)

    def reading_shelf(self, read: Callable[[Shelf], Result]) -> Result:
        shelf = self.shelf()
        try:
            return read(shelf)
        except OSError as error:
            raise HeadwayError(
                f"{shelf} cannot be read: {cause(error)}. Check that you can reach it, and may read it."
            ) from None

    def read_record(self) -> Record:
        if not self.is_run():
            raise InputError(
                f"{self.path} is not a run folder: it has no run.json. Give a run's --out folder."
            )
        try:
            fields = json.loads(self.record_file.read_bytes())
            refuse_later(self.record_file, fields.pop("format_version"), FORMAT_VERSION)
            return Record(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.record_file} is damaged, or not Headway's ({error}). Restore it, or choose another folder."
            ) from None

    def read_config(self) -> "Config":
        from headway.config.loading import validate

        return validate(self.read_record().settings, str(self.record_file))

    def started_as(self, record: Record) -> bool:
        """Whether the folder already describes exactly this run."""
        try:
            return self.read_record() == record
        except InputError:
            return False

    def write_record(self, record: Record) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(record)}
        self._replace(self.record_file, json.dumps(fields, indent=2) + "\n")

    def write_config(self) -> None:
        from headway.config.loading import to_toml

        self._replace(self.config_file, to_toml(self.read_config()))

    def write_reference(self, content: bytes) -> None:
        self._replace(self.reference_file, content)

    def append_metrics(self, *lines: dict[str, Any]) -> None:
        with self._writing(self.metrics_file), self.metrics_file.open("a") as file:
            file.writelines(json.dumps(metrics) + "\n" for metrics in lines)

    def drop_torn_metrics(self) -> None:
        """Remove a last line that a full disk or a crash cut short; its step is about to be redone."""
        if self.metrics_file.exists():
            with self._writing(self.metrics_file), self.metrics_file.open("r+b") as file:
                start = file.seek(max(file.seek(0, os.SEEK_END) - LONGEST_LINE, 0))
                file.truncate(start + file.read().rfind(b"\n") + 1)

    def set_metrics_aside(self) -> Path | None:
        """Keep an abandoned attempt's lines from being read as this run's."""
        if not self.metrics_file.exists():
            return None
        attempts = len(list(self.path.glob("metrics.abandoned-*.jsonl")))
        return self.metrics_file.rename(self.path / f"metrics.abandoned-{attempts + 1}.jsonl")

    def outcome(self, step: int) -> Outcome:
        metrics: dict[str, Any] = {}
        with suppress(FileNotFoundError), self.metrics_file.open() as lines:
            for line in lines:
                if line.startswith(f'{{"step": {step},') and line.endswith("\n"):
                    metrics = json.loads(line)
        return Outcome(step, metrics.get("loss"), metrics.get("eval_loss"), self.model)

    def _replace(self, path: Path, content: str | bytes) -> None:
        """A restart that changes nothing needs no room on the disk."""
        content = content.encode() if isinstance(content, str) else content
        with suppress(OSError):
            if path.read_bytes() == content:
                return
        partial = path.with_name(f".{path.name}.partial")
        with self._writing(path):
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        assignment.leave_if_stale()
        try:
            yield
        except OSError as error:
            raise HeadwayError(
                f"{path} cannot be written: {error.strerror}. Free some disk space and repeat the command. "
                f"{self.what_is_safe()}"
            ) from error

    def what_is_safe(self) -> str:
        try:
            steps = self.saved_steps()
        except HeadwayError:
            return "Earlier checkpoints are untouched."
        return (
            f"The checkpoint of step {steps[-1]} is whole." if steps else "No checkpoint had been saved yet."
        )
