"""A plan, for a terminal."""

from collections.abc import Callable
from typing import Any

from headway.cli.terminal import table
from headway.sharding.table import describe

Summary = dict[str, Any]
LEFT_ALIGNED = ("Layout", "Remat", "Bound by")


def format_plan(plan: Summary) -> str:
    best = plan["layouts"][0]
    steps = f", for {plan['steps']:,} steps" if plan["steps"] else ""
    memory = ", ".join(f"{name} {size:,.1f}" for name, size in best["memory_parts_gib"].items())
    count, trained = plan["parameter_count"], plan["trained_parameter_count"]
    size = f"{_count(count)} parameters" + f", {_count(trained)} trained" * (trained != count)
    lines = [
        f"{plan['model']} ({size}) on {plan['devices']:,} x "
        f"{plan['hardware']['name']}, with {plan['usable_memory_gib']:.1f} GiB usable on each.",
        f"A step is {plan['batch_size']:,} x {plan['seq_len']:,} tokens in {plan['precision']}{steps}. "
        f"{_heading(plan)}:",
        "",
        *_table(plan["layouts"]),
        "",
        f"The first one's GiB a device: {memory}.",
    ]
    if not best["fits"]:
        return "\n".join(
            [*lines, "", "Nothing fits. What would:", *(f"  {way}" for way in plan["would_fit"])]
        )
    lines.append(f"Its step: {_shares(best, len(best['step_parts_seconds']))}.")
    fixed = plan["assumed"] | {
        f"sharding.{axis}": size for axis, size in best["sharding"].items() if size > 1
    }
    fixed |= {"train.remat": best["remat"], "train.microbatches": best["microbatches"]}
    lines.append(f"To pin it: {' '.join(f'--set {key}={value}' for key, value in fixed.items())}")
    if best["hours"] is None:
        lines.append("For the time and the cost to finish, give train.steps or --tokens, and --price.")
    return "\n".join([*lines, *plan["notes"]])


def _heading(plan: Summary) -> str:
    shown, ranked, fits = len(plan["layouts"]), plan["layouts_ranked"], plan["layouts"][0]["fits"]
    merit = "best" if fits else "smallest"
    if shown == ranked:
        return f"The layouts that the settings leave open, {merit} first"
    return f"The {f'{shown} ' * (shown > 1)}{merit} of {ranked:,} layouts"


def _table(layouts: list[Summary]) -> list[str]:
    columns: dict[str, Callable[[Summary], str]] = {
        "Layout": lambda it: describe(it["sharding"]),
        "Remat": lambda it: it["remat"],
        "Microbatches": lambda it: str(it["microbatches"]),
        "GiB": lambda it: f"{it['memory_gib']:,.1f}",
        "Step": lambda it: _duration(it["step_seconds"]),
        "Tokens/s": lambda it: f"{it['tokens_per_second']:,.0f}",
        "MFU": lambda it: f"{it['mfu']:.1%}",
    }
    if layouts[0]["hours"] is not None:
        columns["Finish"] = lambda it: _duration(3600 * it["hours"])
        name, key = ("Device-hours", "device_hours") if layouts[0]["cost"] is None else ("Cost", "cost")
        digits = 0 if layouts[0][key] >= 100 else 2
        columns[name] = lambda it: f"{it[key]:,.{digits}f}"
    columns["Bound by"] = _bound
    rows = [list(columns), *([show(layout) for show in columns.values()] for layout in layouts)]
    return table(rows, right=[at for at, name in enumerate(columns) if name not in LEFT_ALIGNED])


def _bound(layout: Summary) -> str:
    if not layout["fits"]:
        return f"does not fit: {next(iter(layout['memory_parts_gib']))}"
    return _shares(layout, 2)


def _shares(layout: Summary, most: int) -> str:
    """What bounds the step, and then its other large parts."""
    parts, total = layout["step_parts_seconds"], layout["step_seconds"]
    names = list(dict.fromkeys([layout["bound"], *parts]))[:most]
    return ", ".join(f"{name} {parts[name] / total:.0%}" for name in names if parts[name] >= total / 200)


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.{1 if seconds >= 100 else 2 if seconds >= 1 else 3}f} s"


def _count(number: int) -> str:
    return f"{number / 1e9:,.1f} billion" if number >= 1e9 else f"{number:,}"
