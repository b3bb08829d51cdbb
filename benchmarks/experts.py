"""What routing costs: a step with 2 of 32 experts, beside a dense model of the same active size.

`python -m benchmarks.experts`. A step is the loss and every gradient, without the optimiser. The exit status
is 1 if the experts take more than `LIMIT` times as long.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.options import Parser
from benchmarks.output import describe_hardware
from headway import models, native, ops, params
from headway.layers import Precision
from headway.step.update import differentiate

LIMIT = 1.5
EXPERTS, ACTIVE, HIDDEN = 32, 2, 768
LENGTH = 1024
# The vocabulary is small so that the head, which is the same in both, does not hide the difference.
SIZES = {
    "vocab_size": 2048,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
CONFIGS = {
    "dense": SIZES | {"model_type": "qwen3", "intermediate_size": ACTIVE * HIDDEN},
    "experts": SIZES
    | {
        "model_type": "qwen3_moe",
        "num_experts": EXPERTS,
        "num_experts_per_tok": ACTIVE,
        "moe_intermediate_size": HIDDEN,
        "norm_topk_prob": True,
    },
}


def random_batch(rows: int) -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(0).integers(SIZES["vocab_size"], size=(rows, LENGTH + 1), dtype=np.int32)
    return {
        "tokens": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "positions": np.tile(np.arange(LENGTH, dtype=np.int32), (rows, 1)),
        "segments": np.ones((rows, LENGTH), np.int32),
        "weights": np.ones((rows, LENGTH), np.float32),
    }


def make_step(
    model: models.Model, batch: dict[str, np.ndarray], dtype: str, remat: models.Remat
) -> Callable[[], Any]:
    weights = jax.jit(partial(params.initialize, model.params))(jax.random.key(0))
    step = jax.jit(
        lambda weights, batch: differentiate(model, weights, {}, {}, batch, Precision(dtype), remat, 1)[:2]
    )
    return lambda: jax.block_until_ready(step(weights, batch))


def median_seconds(steps: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The models take turns, so that a busy moment slows both. The first turn compiles, and does not count."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats + 1):
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def main() -> int:
    parser = Parser("experts", __doc__)
    parser.add_count("--rows", 4, f"rows of {LENGTH} tokens in a step")
    parser.add_count("--repeats", 7, "timed steps")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--remat", choices=["none", "selective", "full"], default="none")
    options = parser.parse_args()

    native.keep_memory()
    described = {name: models.describe(config, name) for name, config in CONFIGS.items()}
    print(f"{describe_hardware()}; grouped_linear: {ops.backends()['grouped_linear']}")
    for name, model in described.items():
        total, active = params.count(model.params), params.count(model.params, active=True)
        print(f"{name}: {total:,} parameters, {active:,} active")
    batch, ratios = random_batch(options.rows), []
    for dtype in options.dtypes:
        steps = {name: make_step(model, batch, dtype, options.remat) for name, model in described.items()}
        seconds = median_seconds(steps, options.repeats)
        ratios.append(seconds["experts"] / seconds["dense"])
        print(
            f"{dtype}, {options.rows * LENGTH:,} tokens: dense {seconds['dense']:.3f} s, "
            f"experts {seconds['experts']:.3f} s, {ratios[-1]:.2f} times"
        )
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
