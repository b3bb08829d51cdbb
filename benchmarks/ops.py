"""Time each native op beside XLA's own fusion and PyTorch, eager and compiled, at SmolLM2-135M's widths.

    python -m benchmarks.ops [--dtype float32] [--instructions avx2] [--only linear] [--without-torch]

An op that has a gradient runs forward and backward. The contenders take turns and each one's best time
counts, so other load on the machine disturbs the ratios little. All of them get a malloc that keeps its
memory. Work is counted once: no recomputation, no masked keys, and each array once in each pass.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import gemm
from benchmarks.options import PRECISIONS, Parser
from benchmarks.output import print_headings, print_row
from benchmarks.peers import TUNED_MALLOC
from headway import native, ops

ROWS, LENGTH = 2, 1024
EMBED, MLP, HEADS, KV_HEADS, HEAD, VOCAB, EXPERTS = 576, 1536, 9, 3, 64, 49152, 32
# Of an array for an op that memory bounds: well beyond the last cache.
STREAM_BYTES = 2**26
LONG_ROWS = (2048, 8192, 32768)

Runner = Callable[[], object]


@dataclass
class Case:
    op: str
    inputs: list[np.ndarray]
    options: dict[str, Any] = field(default_factory=dict)
    flops: float = 0
    traffic: float = 0  # Bytes to and from memory.
    backward: bool = True


def int8_linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return ops.linear(x, ops.Int8Weight(weight))


def grouped_linear(x: jax.Array, weight: jax.Array, group_sizes: list[int]) -> jax.Array:
    return ops.grouped_linear(x, weight, np.array(group_sizes))


def attention(query: jax.Array, key: jax.Array, value: jax.Array, example: int) -> jax.Array:
    return ops.attention(query, key, value, 1 + np.indices(query.shape[:2])[1] // example)


def head_loss(hidden: jax.Array, head: jax.Array, targets: jax.Array, every: int) -> jax.Array:
    return ops.head_loss(hidden, head, targets, np.indices(targets.shape)[1] % every == 0)


def normal(shape: tuple[int, ...], dtype: str = "float32", deviation: float = 1) -> np.ndarray:
    """A prime number of random values, repeated: drawing them all would take longer than the ops."""
    values = deviation * np.random.default_rng(shape).standard_normal(1_000_003, np.float32)
    return np.resize(values.astype(jnp.dtype(dtype)), shape)


def attention_case(dtype: str, rows: int, length: int, example: int) -> Case:
    inputs = [normal((rows, length, heads, HEAD), dtype) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return Case("attention", inputs, {"example": example}, 6 * HEADS * HEAD * rows * length * (example + 1))


def products(dtype: str) -> Iterator[tuple[str, Case]]:
    tokens, random = ROWS * LENGTH, np.random.default_rng(0)
    for inputs, outputs in ((EMBED, MLP), (MLP, EMBED), (EMBED, EMBED)):
        operands = [normal((tokens, inputs), dtype), normal((outputs, inputs), deviation=0.02)]
        for op in ("linear", "int8_linear"):
            yield f"{op}, {inputs} to {outputs}", Case(op, operands, flops=6 * tokens * inputs * outputs)
    operands = [normal((tokens, EMBED), dtype), normal((EXPERTS, EMBED, EMBED), deviation=0.02)]
    sizes = {"group_sizes": random.multinomial(tokens, np.full(EXPERTS, 1 / EXPERTS)).tolist()}
    yield f"grouped_linear, {EXPERTS} groups", Case("grouped_linear", operands, sizes, 6 * tokens * EMBED**2)
    for example in (256, LENGTH):
        yield f"attention, examples of {example}", attention_case(dtype, ROWS, LENGTH, example)
    operands = [normal((ROWS, LENGTH, EMBED), dtype), normal((VOCAB, EMBED), deviation=0.02)]
    targets = {"targets": random.integers(VOCAB, size=(ROWS, LENGTH), dtype=np.int32), "every": 2}
    yield "head_loss, half are targets", Case("head_loss", operands, targets, 3 * tokens * EMBED * VOCAB)


def streams(dtype: str) -> Iterator[tuple[str, Case]]:
    def stream(*shape: int) -> np.ndarray:
        return normal((round(STREAM_BYTES / jnp.dtype(dtype).itemsize / np.prod(shape)), *shape), dtype)

    x, scale, small = stream(LENGTH, EMBED), normal((EMBED,)), {"epsilon": 1e-5}
    yield "rms_norm", Case("rms_norm", [x, scale], small, traffic=5 * x.nbytes)
    yield "layer_norm", Case("layer_norm", [x, scale, scale], small, traffic=5 * x.nbytes)
    yield "add_rms_norm", Case("add_rms_norm", [x, x, scale], small, traffic=8 * x.nbytes)
    once, twice = x.nbytes + x.size, 2 * x.nbytes + x.size
    forward = partial(Case, backward=False)
    yield "rms_norm, to int8", forward("rms_norm", [x, scale], small | {"quantized": "int8"}, traffic=once)
    yield "quantize, int8", forward("quantize", [x], {"dtype": "int8"}, traffic=once)
    # A scale for the whole array or for a column is known only after a first pass.
    yield "quantize, E4M3", forward("quantize", [x], {"dtype": "float8_e4m3fn"}, traffic=twice)
    both = forward(
        "quantize_and_transpose", [x.reshape(-1, EMBED)], {"dtype": "int8"}, traffic=twice + x.size
    )
    yield "quantize_and_transpose, int8", both
    angles = normal((len(x), LENGTH, HEAD // 2))
    heads, turns = x.reshape(len(x), LENGTH, HEADS, HEAD), {"cos": np.cos(angles), "sin": np.sin(angles)}
    yield "rope", Case("rope", [heads], turns, traffic=4 * (x.nbytes + angles.nbytes))
    x = stream(LENGTH, MLP)
    for activation in ("silu", "gelu", "relu"):
        yield f"gated, {activation}", Case("gated", [x, x], {"activation": activation}, traffic=8 * x.nbytes)
    x = stream(HEADS, 512, 512)
    options = {"mask": normal((len(x), 1, 1, 512)) < 1, "scale": HEAD**-0.5}
    yield "softmax, masked", Case("softmax", [x], options, traffic=5 * x.nbytes)
    x = normal((STREAM_BYTES // 4,))
    options = {"step": 10, "learning_rate": 1e-4, "weight_decay": 0.1}
    yield "adamw", forward("adamw", [x, x, x, x * x], options, traffic=7 * x.nbytes)


def jax_runner(case: Case, *, is_native: bool) -> Runner:
    arrays = {name: jnp.array(each) for name, each in case.options.items() if isinstance(each, np.ndarray)}
    rest = {name: each for name, each in case.options.items() if name not in arrays}
    op, inputs = (
        partial(globals().get(case.op) or getattr(ops, case.op), **rest),
        [*map(jnp.array, case.inputs)],
    )

    def passes(arrays: dict[str, jax.Array], gradient: Any, *inputs: jax.Array) -> Any:
        if not case.backward:
            return op(*inputs, **arrays)
        output, backward = jax.vjp(partial(op, **arrays), *inputs)
        gradients = backward(gradient)
        # Both terms of a sum have one gradient, which XLA would copy in order to return it twice.
        return output, gradients[1:] if case.op.startswith("add_") else gradients

    types = jax.eval_shape(op, *inputs, **arrays) if case.backward else None
    gradient = jax.tree.map(lambda each: jnp.array(normal(each.shape, each.dtype)), types)
    in_place = (2, 4, 5) if case.op == "adamw" else ()
    with nullcontext() if is_native else ops.reference_only():
        program = jax.jit(passes, donate_argnums=in_place).lower(arrays, gradient, *inputs).compile()

    def run() -> None:
        outputs = jax.block_until_ready(program(arrays, gradient, *inputs))
        if in_place:
            inputs[0], inputs[2], inputs[3] = outputs

    return run


def seconds_of(runner: Runner) -> float:
    start = time.perf_counter()
    runner()
    return time.perf_counter() - start


def best_seconds(runners: list[Runner], seconds: float) -> list[float]:
    """Each has three turns, and runs for a third of `seconds` in each."""
    times: list[list[float]] = [[] for _ in runners]
    for _ in range(3):
        for runner, own in zip(runners, times, strict=True):
            time.sleep(0.03)  # The last one's threads stop spinning.
            end = time.perf_counter() + seconds / 3
            while time.perf_counter() < end:
                own.append(seconds_of(runner))
    return [min(own) for own in times]


def bandwidth() -> float:
    """Bytes read and written in a second, by the faster of memcpy on every core and a sum of two arrays in XLA."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    source, copy = np.ones((2, cores, STREAM_BYTES // cores), np.uint16)
    add, terms = jax.jit(jnp.add), [jnp.ones(STREAM_BYTES // 2) for _ in range(2)]
    with ThreadPoolExecutor(cores) as pool:
        runners = [lambda: list(pool.map(np.copyto, copy, source)), lambda: add(*terms).block_until_ready()]
        copying, adding = best_seconds(runners, 1.5)
    return max(2 * source.nbytes / copying, 3 * terms[0].nbytes / adding)


def long_row(length: int, dtype: str, instructions: str | None) -> tuple[float, float, int]:
    """In a process of its own: attention's seconds, FLOPs and the bytes by which it raises the peak memory."""

    def resident(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    case = attention_case(dtype, 1, length, length)
    with native.forced(instructions=instructions):
        runner = jax_runner(case, is_native=True)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, times = resident("VmRSS"), [seconds_of(runner)]
        added = resident("VmHWM") - before
        while sum(times) < 2:
            times.append(seconds_of(runner))
    return min(times), case.flops, added


def compare(options: argparse.Namespace, rate: float, bytes_a_second: float) -> None:
    peers = [] if options.without_torch else ["PyTorch", "Compiled"]
    print_headings("Op, ms", "Native", "XLA", *peers, "Lead", "Of the limit")
    own: dict[str, float] = {}
    for cases in (products, streams):
        for name, case in cases(options.dtype):
            if not re.search(options.only, name):
                continue
            runners = [jax_runner(case, is_native=True), jax_runner(case, is_native=False)]
            if peers:
                from benchmarks.peers import torch_ops

                runners += torch_ops.runners(case.op, case.inputs, case.options, case.backward)
            own[name], *others = times = best_seconds(runners, options.seconds)
            share = (case.flops / rate + case.traffic / bytes_a_second) / own[name]
            print_row(
                name,
                *(f"{1e3 * each:.1f}" for each in times),
                f"{min(others) / own[name]:.2f}",
                f"{share:.0%}",
            )
    for name, seconds in own.items():
        if name.startswith("int8_") and (wide := own.get(name.removeprefix("int8_"))):
            print(f"\n{name}: {wide / seconds:.2f} times as fast as {options.dtype}", end="")
    print("\n")


def time_long_rows(options: argparse.Namespace, rate: float) -> None:
    print_headings("Attention on one example of", "ms", "Of the limit", "Added memory, MiB", "KiB a token")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for length in LONG_ROWS:
            seconds, flops, added = pool.submit(
                long_row, length, options.dtype, options.instructions
            ).result()
            memory = f"{added / 2**20:.0f}", f"{added / 1024 / length:.1f}"
            print_row(f"{length:,}", f"{1e3 * seconds:,.0f}", f"{flops / seconds / rate:.0%}", *memory)


def main() -> None:
    parser = Parser("ops", __doc__)
    parser.add_argument("--dtype", choices=PRECISIONS, default="bfloat16")
    parser.add_argument("--instructions", choices=native.instruction_sets())
    parser.add_argument("--only", default="", help='a pattern for the names of ops, or "long" for long rows')
    parser.add_argument("--seconds", type=float, default=0.3, help="for each contender in each op")
    parser.add_argument("--without-torch", action="store_true")
    options = parser.parse_args()
    if not native.is_available():
        parser.error(native.status())
    if not TUNED_MALLOC.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, os.environ | TUNED_MALLOC)
    for name in TUNED_MALLOC:
        del os.environ[name]  # Memory that malloc had kept would hide what a long row adds.
    native.keep_memory()  # As in training. It serves XLA's fusions too.

    libraries = ["jax"] if options.without_torch else ["jax", "torch"]
    rate, bytes_a_second = max(gemm.best_rate(each, options.dtype) for each in libraries), bandwidth()
    with native.forced(instructions=options.instructions):
        print(f"{options.dtype}, {native.instruction_set()}, JAX {jax.__version__}")
        print(
            f"The limits: {rate / 1e9:.0f} GFLOP/s in a GEMM, and {bytes_a_second / 1e9:.0f} GB/s of memory.\n"
        )
        compare(options, rate, bytes_a_second)
    if re.search(options.only, "long") and sys.platform == "linux":
        time_long_rows(options, rate)


if __name__ == "__main__":
    main()
