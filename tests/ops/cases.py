"""Inputs for every op, of sizes that fill no vector, tile or block evenly, and the means to compare results."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from headway import ops

random = np.random.default_rng(0)


@dataclass
class Case:
    op: str
    activations: dict[str, np.ndarray]  # Of the compute type, with gradients.
    weights: dict[str, np.ndarray] = field(default_factory=dict)  # float32, with gradients.
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    options: dict[str, object] = field(default_factory=dict)

    def inputs(self, dtype):
        return {
            name: array.astype(jnp.dtype(dtype)) for name, array in self.activations.items()
        } | self.weights

    def results(self, inputs, constants):
        """The op's outputs, and the gradients of their sum under `probe`."""
        outputs, backward = jax.vjp(
            lambda inputs: getattr(ops, self.op)(**inputs, **constants, **self.options), inputs
        )
        return outputs, backward(jax.tree.map(probe, outputs))[0]


def probe(output):
    """Arbitrary gradients for an output, which bfloat16 holds exactly."""
    return (
        (np.random.default_rng(1).integers(32, 128, output.shape) / 64 - 1.1)
        .astype(jnp.bfloat16)
        .astype(output.dtype)
    )


def normal(*shape, deviation=1.0):
    return (deviation * random.standard_normal(shape)).astype(np.float32)


def packed(*rows):
    """Segments from the lengths of each row's examples. A negative length is padding."""
    numbered = [[np.full(abs(n), (i + 1) * (n > 0)) for i, n in enumerate(row)] for row in rows]
    return np.array([np.concatenate(row) for row in numbered], np.int32)


def qkv(batch, queries, keys, heads, kv_heads, size, value):
    return {
        "query": normal(batch, queries, heads, size),
        "key": normal(batch, keys, kv_heads, size),
        "value": normal(batch, keys, kv_heads, value),
    }


def head(batch, length, embed, vocab, **options):
    weights = (random.random((batch, length)) < 0.7) * random.random((batch, length), np.float32)
    targets = random.integers(vocab, size=(batch, length), dtype=np.int32)
    targets[0, :2], weights[0, :2] = (0, vocab - 1), 1
    constants = {"targets": np.where(weights > 0, targets, -100), "weights": weights}
    table = normal(vocab, embed, deviation=2 * embed**-0.5)
    return Case("head_loss", {"hidden": normal(batch, length, embed)}, {"head": table}, constants, options)


def linear(*shape, outputs):
    return Case("linear", {"x": normal(*shape)}, {"weight": normal(outputs, shape[-1])})


def grouped(rows, inputs, outputs, sizes):
    weights, constants = (
        {"weight": normal(len(sizes), outputs, inputs)},
        {"group_sizes": np.array(sizes, np.int32)},
    )
    return Case("grouped_linear", {"x": normal(rows, inputs)}, weights, constants)


def gated(activation, *shape):
    return Case(
        "gated",
        {"gate": normal(*shape, deviation=4), "up": normal(*shape)},
        options={"activation": activation},
    )


def rope(size, half):
    angles = normal(4, 131, half, deviation=3)
    return Case(
        "rope", {"x": normal(4, 131, 3, size)}, constants={"cos": np.cos(angles), "sin": np.sin(angles)}
    )


NATIVE = {
    "attention-packed": Case(
        "attention",
        qkv(4, 359, 359, 6, 2, 32, 32),
        constants={"segments": packed([359], [1, 200, 97, -61], [-359], [-5, 130, 224])},
    ),
    "attention-window-cap-sinks-narrow-values": Case(
        "attention",
        qkv(2, 150, 150, 2, 2, 21, 13),
        {"sinks": normal(2)},
        {"segments": packed([150], [40, 103, -7])},
        {"window": 17, "soft_cap": 1.5, "scale": 0.4},
    ),
    "attention-offsets-and-interleaved-segments": Case(
        "attention_part",
        qkv(4, 37, 211, 3, 1, 24, 70),
        constants={
            "query_segments": random.integers(4, size=(4, 37), dtype=np.int32),
            "key_segments": random.integers(3, size=(4, 211), dtype=np.int32),
            "query_offset": np.array([0, 40, 150, 900], np.int32),
        },
        options={"key_offset": 20},
    ),
    "attention-one-query": Case(
        "attention_part",
        qkv(1, 1, 101, 4, 2, 16, 16),
        constants={"query_segments": packed([1]), "key_segments": packed([101])},
        options={"query_offset": 70, "window": 50},
    ),
    "head-two-chunks": head(4, 211, 33, 301),
    # The cap keeps real logits small, so a vector's spare lanes would take a large share.
    "head-soft-cap-and-padded-vocabulary": head(2, 9, 64, 17, soft_cap=0.5, scale=0.7),
    "head-deep-vocabulary": head(1, 19, 70, 3301),
    "linear-odd": linear(4, 71, 131, outputs=203),
    "linear-one-row": linear(1, 1, 96, outputs=77),
    "linear-few-rows-in-several-tasks": linear(1, 13, 531, outputs=403),
    "grouped-few-rows": grouped(16, 67, 131, [0, 7, 1, 0, 6]),
    "linear-one-column": linear(5, 1, outputs=1),
    "linear-deep": linear(2, 290, 1602, outputs=272),
    "grouped-with-empty-groups-and-spare-rows": grouped(333, 67, 131, [0, 150, 1, 0, 171, 0]),
    "rms-norm": Case("rms_norm", {"x": normal(4, 131, 83)}, {"scale": normal(83)}, options={"epsilon": 0.1}),
    "rms-norm-zero-centred": Case(
        "rms_norm",
        {"x": normal(2, 5, 3, 7)},
        {"scale": normal(7)},
        options={"epsilon": 1e-6, "zero_centered": True},
    ),
    "gated-silu": gated("silu", 4, 131, 83),
    "gated-gelu-tanh": gated("gelu_tanh", 3, 37),
    "gated-gelu": gated("gelu", 3, 37),
    "layer-norm": Case(
        "layer_norm",
        {"x": normal(4, 131, 37) + 20},
        {"scale": normal(37), "bias": normal(37)},
        options={"epsilon": 0.1},
    ),
    "add-layer-norm": Case(
        "add_layer_norm",
        {"x": normal(4, 131, 83), "residual": normal(4, 131, 83)},
        {"scale": normal(83), "bias": normal(83)},
        options={"epsilon": 0.1, "zero_centered": True},
    ),
    "softmax": Case(
        "softmax",
        {"x": normal(4, 3, 59, 71, deviation=3)},
        constants={"mask": normal(4, 1, 59, 71) < 1},
        options={"scale": 0.7, "causal": True},
    ),
    "rope": rope(64, 32),
    "rope-partial": rope(31, 9),
}

CASES = NATIVE | {"gated-relu": gated("relu", 3, 37)}

# Of the largest expected magnitude. Two results in bfloat16 may each be rounded twice.
TOLERANCE = {"float32": 1e-5, "bfloat16": 2**-6}


def assert_close(found, expected, tolerance):
    def check(path, found, expected):
        found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
        largest = np.abs(expected[np.isfinite(expected)]).max()
        assert found.shape == expected.shape
        np.testing.assert_allclose(
            found, expected, 0, tolerance * largest, equal_nan=False, err_msg=str(path)
        )

    jax.tree.map_with_path(check, found, expected)


def compiled(function, *arguments, native):
    """`function` on one back end, after a check that it is the one in the program."""
    with nullcontext() if native else ops.reference_only():
        program = jax.jit(function).lower(*arguments).compile()
    assert ('custom_call_target="headway_' in program.as_text()) == native
    return program
