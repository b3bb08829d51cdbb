"""The fine-tuning benchmark's figures, and their table."""

from dataclasses import dataclass

from benchmarks.output import table
from benchmarks.trainers import HEADWAY, TUNED

HEADINGS = ("Trainer", "Precision", "Tokens/s", "Share of GEMM", "Peak GiB", "First step", "Held-out loss")


@dataclass(frozen=True)
class Result:
    trainer: str
    precision: str
    tokens_per_second: float
    gemm_share: float
    peak_gib: float
    first_step_seconds: float
    loss: float | None
    steps: list[dict[str, float]]


@dataclass(frozen=True)
class Report:
    model: str
    data: str
    hardware: str
    gemm_gflops: dict[str, float]
    """By library and type."""
    timed_steps: int
    loss_before: float | None
    results: list[Result]
    failures: list[str]
    version: int = 1


def format_report(report: Report) -> str:
    rates = ", ".join(f"{name} {rate:,.0f}" for name, rate in report.gemm_gflops.items())
    lines = [
        f"{report.model} on {report.data}: {report.timed_steps} timed step(s) after a warm-up step",
        f"Hardware: {report.hardware}",
        f"GEMM rates in GFLOP/s, of which the best is 100%: {rates}",
        "",
        *table([HEADINGS, *map(_cells, report.results)]),
        "",
        *([f"Held-out loss before training: {report.loss_before:.4f}"] if report.loss_before else []),
        *compare(report.results),
    ]
    return "\n".join(lines)


def compare(results: list[Result]) -> list[str]:
    """Headway against tuned TRL in each precision, and against the fastest peer in any."""
    ours = [result for result in results if result.trainer == HEADWAY]
    peers = [result for result in results if result.trainer != HEADWAY]
    if not ours or not peers:
        return []
    pairs = [(own, peer) for own in ours for peer in peers if _is_tuned_twin(peer, own)]
    fastest = (max(ours, key=_speed), max(peers, key=_speed))
    return [
        f"{own.trainer} ({own.precision}) runs at {_speed(own) / _speed(peer):.2f} times the speed of "
        f"{peer.trainer} ({peer.precision}){', the fastest peer' if peer is fastest[1] else ''}."
        for own, peer in (pairs if fastest in pairs else [*pairs, fastest])
    ]


def _speed(result: Result) -> float:
    return result.tokens_per_second


def _is_tuned_twin(peer: Result, own: Result) -> bool:
    return peer.trainer == TUNED and peer.precision == own.precision


def _cells(result: Result) -> tuple[str, ...]:
    return (
        result.trainer,
        result.precision,
        f"{result.tokens_per_second:,.1f}",
        f"{result.gemm_share:.0%}",
        f"{result.peak_gib:.1f}",
        f"{result.first_step_seconds:.0f} s",
        "" if result.loss is None else f"{result.loss:.4f}",
    )
