"""What `plan --compile` found, for a terminal."""

from headway.cli.plan_output import Summary
from headway.cli.terminal import table
from headway.sharding.placement import in_bytes

PLATFORMS = {"cpu": "the CPU", "cuda": "CUDA", "tpu": "TPU"}


def format_compiled(found: Summary, plan: Summary) -> str:
    lines = []
    if memory := found["cpu_memory_gib"]:
        lines += [
            f"The first layout compiles for {plan['devices']:,} virtual CPU device(s).",
            f"The CPU compiler's memory for each: {memory['total']:,.1f} GiB (state and batch "
            f"{memory['state_and_batch']:,.1f}, temporaries {memory['temporaries']:,.1f}). "
            "An accelerator's temporaries differ: a CPU keeps bfloat16 in float32.",
            "",
            *_collectives(found["collectives"]),
            "",
        ]
        lines += [
            f"Surprise: {it['name']} is {it['kind']} ({in_bytes(it['bytes'])} a device): {it['cause']}"
            for it in found["surprises"]
        ] or ["No large array is gathered or replicated by surprise."]
    for platform, lowered in found["lowered"].items():
        kernels = ", ".join(lowered["kernels"]) or "none"
        lines.append(f"It lowers for {PLATFORMS[platform]}. Its Pallas kernels: {kernels}.")
    faults: dict[str, list[str]] = {}
    for fault in found["errors"]:
        faults.setdefault(_fault(fault), []).append(PLATFORMS[fault["platform"]])
    lines += [f"The step fails for {' and '.join(platforms)}{text}" for text, platforms in faults.items()]
    return "\n".join(lines)


def _collectives(rows: list[Summary]) -> list[str]:
    if not rows:
        return ["The step has no collectives."]
    cells = [("Collective", "Over", "A step", "Bytes", "The largest")]
    for row in rows:
        more, largest = "+" if row["varies"] else " ", row["largest"]
        example = f"{in_bytes(largest['bytes'])}, {largest['parameter'] or largest['array']}"
        counts = f"{row['count']:,}{more}", f"{in_bytes(row['bytes'])}{more}"
        cells.append((row["kind"], " x ".join(row["axes"]), *counts, example))
    lines = table(cells, right=(2, 3))
    if any(row["varies"] for row in rows):
        lines.append("+ Some are in a loop whose length depends on the data, and are counted for one round.")
    return lines


def _fault(fault: Summary) -> str:
    lines = [f", in {fault['layer']}:" if fault["layer"] else ":", fault["place"], fault["message"]]
    lines += [
        f"{name} is {list(it['shape'])}, and each device's layer gets {list(it['layer_shape'])}."
        for name, it in fault["parameters"].items()
    ]
    return "\n  ".join(lines)
