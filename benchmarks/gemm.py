"""A library's best GEMM rate in each type, as JSON: `python -m benchmarks.gemm jax|torch TYPE...`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

# Rows, depth and columns: the MLP of a small model on one step's tokens, and a large square.
SHAPES = [(2048, 576, 1536), (2048, 1536, 576), (2048, 2048, 2048)]
# Without a kernel for a type, such as PyTorch's bfloat16 with AVX2 alone, those would take minutes.
TRIAL_SHAPE, LEAST_RATE = (256, 576, 576), 5e9
SECONDS_EACH = 0.3

Product = Callable[[], object]


def jax_products(rows: int, depth: int, columns: int, dtype: str) -> Iterator[Product]:
    import jax
    import numpy as np

    random = np.random.default_rng(0)
    left, right = (
        jax.device_put(random.standard_normal(shape, np.float32).astype(jax.numpy.dtype(dtype)))
        for shape in ((rows, depth), (depth, columns))
    )
    # XLA picks its kernel by the type of the result as well.
    for result in {dtype, "float32"}:
        multiply = jax.jit(partial(jax.numpy.matmul, preferred_element_type=result))
        yield lambda multiply=multiply: multiply(left, right).block_until_ready()


def torch_products(rows: int, depth: int, columns: int, dtype: str) -> Iterator[Product]:
    import torch

    left, right, result = (
        torch.randn(shape).to(getattr(torch, dtype))
        for shape in ((rows, depth), (depth, columns), (rows, columns))
    )
    yield partial(torch.mm, left, right, out=result)


def shortest_seconds(product: Product) -> float:
    product()
    times: list[float] = []
    while sum(times) < SECONDS_EACH:
        started = time.perf_counter()
        product()
        times.append(time.perf_counter() - started)
    return min(times)


def best_rate(library: str, dtype: str) -> float:
    """In FLOP/s."""
    products = {"jax": jax_products, "torch": torch_products}[library]

    def rates(rows: int, depth: int, columns: int) -> Iterator[float]:
        for product in products(rows, depth, columns, dtype):
            yield 2 * rows * depth * columns / shortest_seconds(product)

    trial = max(rates(*TRIAL_SHAPE))
    return trial if trial < LEAST_RATE else max(rate for shape in SHAPES for rate in rates(*shape))


if __name__ == "__main__":
    print(json.dumps({dtype: best_rate(sys.argv[1], dtype) for dtype in sys.argv[2:]}))
