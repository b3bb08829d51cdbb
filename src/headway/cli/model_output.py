"""How `headway model` prints what it found."""

import math
import shlex
import textwrap
from typing import TYPE_CHECKING, Any

from headway.cli.terminal import printable

if TYPE_CHECKING:
    from headway.bringup import Verdict

WIDTH = 110


def print_inspection(name: str, report: dict[str, Any]) -> None:
    if report["supported"]:
        show(f"{name}: supported, by the {report['family']} family")
    else:
        show(f"{name}: not supported. The nearest family is {report['family']}, which leaves these open:")
        for problem in report["missing"]:
            _row("", problem, 0)
        if report["tensors_from"] is None:
            print("  The tensors were not checked: there is no weight index.")
        print()
        show(f"`headway model new {shlex.quote(name)}` starts a family from it.")
    if report["parameters"] is not None:
        print("" if report["supported"] else f"\nAs the {report['family']} family reads the config:\n")
        _print_figures(report)


def _print_figures(report: dict[str, Any]) -> None:
    from headway.bringup.architecture import spans

    total, active, memory = report["parameters"], report["active_parameters"], report["memory_gib"]
    row = f"{report['seq_len']:,} tokens"
    _row("parameters", f"{total:,}" + (f", of which {active:,} act on a token" if active != total else ""))
    _row("blocks", f"{sum(len(kind['layers']) for kind in report['blocks'])}, of width {report['width']:,}")
    _row("vocabulary", f"{report['vocab_size']:,}" + (", with a tied head" if report["tied"] else ""))
    _row("context", f"{report['max_length']:,} tokens")
    _row("FLOPs", f"{report['flops_per_token']:.3g} a token, forward and backward, in examples of {row}")
    _row("memory", f"{_size(memory['state'])} for float32 weights, gradients and AdamW")
    _row(
        "",
        f"{_size(memory['row'])} for a row of {row}, or {_size(memory['row_with_full_remat'])} with full remat",
    )
    for kind in report["blocks"]:
        print(f"\nBlock{'s' * (len(kind['layers']) > 1)} {spans(kind['layers'])}")
        for module, words in kind["modules"].items():
            _row(module, words, max(map(len, kind["modules"])) + 2)


def print_verdict(name: str, verdict: "Verdict") -> None:
    weights = "shrunk, with random weights" if verdict.shrunk else "with its own weights"
    show(f"{name}: the {verdict.family} family, {weights}")
    against = f", against {verdict.reference}" if verdict.reference else ""
    size = f"{verdict.blocks} blocks, {verdict.parameters:,} parameters"
    show(f"{size}, {verdict.tokens:,} tokens in float32{against}\n")
    for check in verdict.checks:
        state = {True: "ok", False: "FAILED", None: "skipped"}[check.passed]
        for number, line in enumerate(check.detail.split("\n")):
            _row("" if number else f"{check.name:<12}{state}", line.strip(), 21)
    print()
    for note in verdict.notes:
        show(note)
    if verdict.failed:
        block = "" if verdict.first_block is None else f"block {verdict.first_block}, at "
        show(f"Failed. The first difference is in {block}{verdict.first_difference}.")
    elif verdict.passed:
        print("Passed.")
    else:
        print(
            "The model is not verified: it was compared only with itself. --golden FILE gives it a reference."
        )


def verdict_fields(verdict: "Verdict") -> dict[str, Any]:
    def finite(value: float | None) -> float | None:
        # JSON has no NaN.
        return value if value is not None and math.isfinite(value) else None

    checks = {
        check.name: {"passed": check.passed, "detail": check.detail, "place": check.place}
        | {key: finite(value) for key, value in check.figures.items()}
        for check in verdict.checks
    }
    result = "failed" if verdict.failed else "passed" if verdict.passed else "not verified"
    summary = {"passed": verdict.passed, "result": result, "max_kl": finite(verdict.max_kl)}
    return summary | vars(verdict) | {"checks": checks}


def show(text: str) -> None:
    """Names come from a model's files, and a terminal would obey some characters in them."""
    print(*map(printable, text.split("\n")), sep="\n")


def _row(label: str, text: str, column: int = 12) -> None:
    first, later = f"  {label:<{column}}", " " * (column + 4)
    options = {"break_long_words": False, "break_on_hyphens": False}
    show(textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=later, **options))  # type: ignore[arg-type]


def _size(gib: float) -> str:
    return f"{gib:,.1f} GiB" if gib >= 1 else f"{gib * 1024:,.0f} MiB"
