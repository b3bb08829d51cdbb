"""Peak memory of import and export, beyond the parameters: `python -m benchmarks.conversion`.

In each model one stacked weight is larger than the whole allowance, so a converter that holds a stack twice
fails. It needs 6 GiB of memory and 5 GiB of temporary disk. Exits with 1 if a bound is broken.
"""

import json
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.output import GIB, print_headings, print_row
from benchmarks.watch import high_water
from headway import hf, hub, models, params
from headway.hf.layout import match
from headway.hf.tensor_file import DTYPES, Entry, append, header_bytes

BLOCK = 128
COMMON = {"vocab_size": 32_000, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
EXPERTS = {
    "num_hidden_layers": 5,
    "num_local_experts": 32,
    "num_experts_per_tok": 2,
    "intermediate_size": 2048,
}
FP8 = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
CASES = {
    "Phi-3, fused, bfloat16": {"model_type": "phi3", "num_hidden_layers": 40, "intermediate_size": 8192},
    "Mixtral, a tensor per expert, FP8": {"model_type": "mixtral", **EXPERTS, "quantization_config": FP8},
    "gpt-oss, stacked experts, MXFP4": {
        "model_type": "gpt_oss",
        **EXPERTS,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def stored_entries(shapes: dict[str, tuple[int, ...]], method: str | None) -> Iterator[Entry]:
    for name, shape in shapes.items():
        if method == "fp8" and ".experts." in name:
            yield Entry(name, shape, DTYPES["F8_E4M3"])
            yield Entry(f"{name}_scale_inv", tuple(size // BLOCK for size in shape), DTYPES["F32"])
        elif method == "mxfp4" and len(shape) == 3:
            experts, inputs, outputs = shape
            yield Entry(f"{name}_blocks", (experts, outputs, inputs // 32, 16), DTYPES["U8"])
            yield Entry(f"{name}_scales", (experts, outputs, inputs // 32), DTYPES["U8"])
        else:
            yield Entry(name, shape, DTYPES["BF16"])


def write_source(folder: Path, config: dict) -> int:
    """Returns the bytes that its largest tensor takes in bfloat16."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {piece.name: piece.tensor_shape for piece in match(models.describe(config, "source"), []).pieces}
    entries = list(stored_entries(shapes, config.get("quantization_config", {}).get("quant_method")))
    # These bytes are finite and of ordinary size in every format.
    noise = np.random.default_rng(0).integers(48, 64, 2**20, np.uint8)
    path = folder / "model.safetensors"
    path.write_bytes(header_bytes(entries))
    for entry in entries:
        append(path, entry, np.resize(noise, entry.bytes).view(entry.dtype).reshape(entry.shape))
    return 2 * max(map(math.prod, shapes.values()))


def convert(folder: Path) -> tuple[int, list[tuple[float, int]]]:
    """The bytes of the parameters; and for import, then export, the seconds and the peak so far."""

    def measured(started: float) -> tuple[float, int]:
        return time.perf_counter() - started, high_water(resource.getrusage(resource.RUSAGE_SELF))

    source = hub.resolve(folder / "source")
    model = models.describe(hub.read_config(source), source.name)
    started = time.perf_counter()
    weights = hf.load_weights(source, model)
    loading = measured(started)
    started = time.perf_counter()
    hf.export(weights, model, source, folder / "export")
    return 4 * params.count(model.params), [loading, measured(started)]


def main() -> int:
    print_headings(
        "Checkpoint", "Parameters", "Allowed beyond", "After import", "After export", "Import", "Export"
    )
    broken = False
    for name, changes in CASES.items():
        # A peak never falls, so each part has a new process.
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        with tempfile.TemporaryDirectory() as scratch, fresh:
            largest = fresh.submit(write_source, Path(scratch, "source"), COMMON | changes).result()
            held, phases = fresh.submit(convert, Path(scratch)).result()
        allowed, beyond = 2 * largest + GIB, [peak - held for _, peak in phases]
        broken |= max(beyond) > allowed
        sizes = [f"{size / GIB:.2f} GiB" for size in (held, allowed, *beyond)]
        print_row(name, *sizes, *(f"{seconds:.1f} s" for seconds, _ in phases))
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
