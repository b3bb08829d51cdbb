"""Adapters and eight-bit frozen weights under each axis, against one device."""

import math
import re
from functools import cache, partial

import jax
import numpy as np
import pytest

from headway import ops, sharding
from headway.config import Config
from headway.config.sharding import ShardingSettings
from headway.layers import Precision
from headway.plan.tuning import tuned
from headway.step.state import shardings, weight_layout
from headway.step.update import differentiate
from tests.layers.float64 import assert_close
from tests.layouts.checking import QUICKLY, ROWS, batch_of, described, weights_of


@cache
def adapted(name, frozen):
    settings = {
        "lora.rank": 3,
        "lora.alpha": 1,
        "lora.targets": ["layers", "lm_head", *["mlp.gate"] * (name == "deepseek_v3")],
        "precision.frozen": frozen,
    }
    return tuned(described(name), None, Config().replace(settings))


def compute(model, sizes, mode="auto", remat="none", **options):
    mesh = sharding.make_mesh(sizes, jax.devices()[: math.prod(sizes.values())], mode)
    settings, microbatches = ShardingSettings(mode=mode, **sizes, **options), sizes.get("stage", 1)
    layout = weight_layout(model, mesh, settings)
    arrays = weights_of(model)
    for name, it in layout.items():
        scale = 200 if it.dtype == np.int8 else 1 / 200 if name.endswith(".scales") else 1
        arrays[name] = (arrays[name] * scale).clip(-127, 127).astype(it.dtype)
    step = partial(
        differentiate,
        model,
        precision=Precision("float32"),
        remat=remat,
        microbatches=microbatches,
        settings=settings,
    )
    with jax.set_mesh(mesh):
        frozen = jax.device_put(arrays, shardings(layout))
        trained = {name: frozen.pop(name) for name, param in model.params.items() if param.is_trained}
        arguments = trained, frozen, {}, batch_of(ROWS)
        return *jax.jit(step).lower(*arguments).compile(QUICKLY)(*arguments)[:2], frozen


@cache
def on_one_device(model):
    return jax.device_get(compute(model, {})[:2])


@pytest.mark.parametrize(
    ("name", "frozen", "sizes", "options"),
    [
        ("deepseek_v3", "int8", {"expert": 2, "tensor": 2}, {"mode": "explicit", "shard_unmatched": True}),
        ("llama", "bfloat16", {"stage": 2, "sequence": 2}, {"remat": "selective"}),
        pytest.param(
            "deepseek_v3", "int8", {"fsdp": 2, "stage": 2}, {"remat": "full"}, marks=pytest.mark.slow
        ),
        pytest.param("llama", "bfloat16", {"tensor": 4}, {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5", "int8", {"fsdp": 2, "tensor": 2}, {}, marks=pytest.mark.slow),
    ],
)
def test_the_adapters_gradients_are_those_of_one_device(name, frozen, sizes, options):
    model = adapted(name, frozen)
    *results, held = compute(model, sizes, **options)
    assert all(".lora_" in name for name in results[1])
    for found, expected in zip(results, on_one_device(model), strict=True):
        assert found.keys() == expected.keys()
        for key, tensor in expected.items():
            assert abs(tensor).max() > 0, key
            assert_close(found[key], tensor, 1e-5, key)
    matrix = next(it for name, it in held.items() if name.endswith("up_proj.weight"))
    assert matrix.dtype == frozen and matrix.addressable_shards[0].data.size < matrix.size


@pytest.mark.parametrize(
    ("name", "compute", "remat"),
    [
        ("llama", "float32", "none"),
        ("llama", "bfloat16", "none"),
        ("llama", "bfloat16", "full"),
        ("mixtral", "bfloat16", "none"),
        ("mixtral", "bfloat16", "full"),
    ],
)
def test_one_cpu_multiplies_by_frozen_weights_where_they_lie(name, compute, remat):
    if not ops.backends("float32")["linear"].startswith("native"):
        pytest.skip("the native product is not in use")
    model = adapted(name, "bfloat16")
    layout = {
        name: jax.ShapeDtypeStruct(it.shape, it.fixed_as or "float32") for name, it in model.params.items()
    }
    trained = {name: layout.pop(name) for name, it in model.params.items() if it.is_trained}
    step = jax.jit(partial(differentiate, model, precision=Precision(compute), remat=remat, microbatches=1))
    program = step.lower(trained, layout, {}, batch_of(ROWS)).compile(QUICKLY).as_text()
    # An MLP's matrix is 48 x 32: in each of three layers, or in four experts of each of two.
    stacks = {"llama": {"bf16[3,48,32]"}, "mixtral": {"bf16[2,4,48,32]", "bf16[8,48,32]"}}
    assert set(re.findall(r"\w+\[(?:\d,)*48,32\]", program)) == stacks[name]
