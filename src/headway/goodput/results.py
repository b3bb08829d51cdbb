"""What the calculator answers. Times are seconds since the epoch, and None is a figure that is not known."""

from dataclasses import dataclass, field

KINDS = (
    "productive",
    "init",
    "preparation",
    "compilation",
    "data_loading",
    "checkpoint_save",
    "checkpoint_restore",
    "evaluation",
    "export",
    "shutdown",
    "lost_progress",
    "recovery",
    "queue_wait",
    "hang",
    "slow_steps",
    "reduced_capacity",
    "unattributed",
    "other",
)
"""The standard kinds of time. Any other is the name of a user's own phase."""


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    kind: str


@dataclass(frozen=True)
class Worker:
    rank: int
    host: str
    pid: int | None


@dataclass(frozen=True)
class Interruption:
    at: float
    """The last sign of progress or life before it."""
    cause: str
    host: str | None
    error: str | None
    seconds_to_notice: float | None
    seconds_to_recover: float | None
    """From when it was noticed until the next step began."""
    steps_lost: int
    """Finished steps that were taken again."""
    seconds_lost: float
    """Those steps, the one cut short, and the time without progress."""


@dataclass(frozen=True)
class SlowHost:
    host: str
    slowdown: float
    """How much longer than the usual host it takes for a step: 0.1 is 10%."""
    seconds: float
    """The same, in seconds a step."""


@dataclass(frozen=True)
class Account:
    """Where the time from `start` to `end` went."""

    start: float
    end: float
    kinds: dict[str, float]
    """Seconds of each kind, "productive" among them. They add up to `seconds`."""
    interruptions: list[Interruption] = field(default_factory=list)
    steps_kept: int = 0
    step_seconds: float | None = None
    """The median step."""
    step_deviation: float | None = None
    """The mean distance of a kept step from the usual one, in seconds."""
    reference_goodput: float | None = None
    """Steps kept, times the median step, over the wall clock."""
    slowest_host: SlowHost | None = None
    mfu: float | None = None
    devices: int | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def goodput(self) -> float:
        return self.kinds["productive"] / self.seconds if self.seconds else 0.0

    @property
    def badput(self) -> dict[str, float]:
        """The share of each other kind. With `goodput` they add up to 1."""
        if not self.seconds:
            return {kind: float(kind == "other") for kind in self.kinds if kind != "productive"}
        return {kind: seconds / self.seconds for kind, seconds in self.kinds.items() if kind != "productive"}

    @property
    def effective_mfu(self) -> float | None:
        return None if self.mfu is None else self.mfu * self.goodput


@dataclass(frozen=True)
class Advice:
    title: str
    detail: str
    seconds_saved: float


def duration(seconds: float) -> str:
    """About three digits, in a unit that suits."""
    for unit, size, most in (("ms", 1e-3, 1), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, float("inf"))):
        if seconds < most:
            if (value := seconds / size) < 0.01:
                return "0 s"
            return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return "for ever"
