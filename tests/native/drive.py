"""Call every kernel through the C interface, on random shapes and on arguments that are wrong.

    python tests/native/drive.py LIBRARY CALLS

Each tensor is an allocation of its own exact size, so a sanitizer sees any step outside it. This is a
program, not a test, so that a crash fails the test that started it.
"""

import ctypes
import itertools
import math
import sys

import numpy as np

CODES = {"f32": 0, "bf16": 1, "i32": 2, "i8": 3, "bool": 4, "e4m3": 5, "e5m2": 6, "other": 7}
SIZES = [0, 1, 1, 2, 3, 5, 8, 15, 16, 17, 33, 64, 65, 97, 130, 263]
FEW = [1, 1, 2, 3]
ATTENTION = "x:bqhd x:bkgd x:bkgv i32:bq i32:bk i32:b x:bqhv f32:bqh"
DELTA_RULE = "x:bqc f32:bqh f32:bqh f32:bhdv"

# Each tensor's type and dimensions, then the numbers. Type x is the compute type, and w that of a weight.
# A capital dimension is either its small letter or 0, and a digit is itself.
KERNELS = {
    "linear": ("x:ri w:goi i32:g x:ro", ()),
    "linear_input_gradient": ("x:ri w:gio i32:g x:ro", ()),
    "linear_weight_gradient": ("x:io x:ir i32:g w:gor", ()),
    "int8_product": ("i8:ri i8:oi f32:r f32:O x:ro", (0,)),
    "int8_product transposed": ("i8:ri i8:io f32:r f32:O x:ro", (1,)),
    "attention": (ATTENTION, (0.3, int, float)),
    "attention_gradient": (f"{ATTENTION} x:bqhv f32:bqh x:bqhd x:bkgd x:bkgv f32:bgpkw", (0.3, int, float)),
    "head_loss": ("x:re w:ie i32:r f32:r f32:r f32:Re f32:Ie f32:oi", (0.3, float)),
    "norm": ("x:re x:Re f32:e f32:E x:re x:Re f32:0", (0.1, int)),
    "norm quantized": ("x:re x:Re f32:e f32:E i8:re x:Re f32:r", (0.1, int)),
    "norm_gradient": ("x:re f32:e x:re x:Re x:re f32:pe f32:Pe", (0.1, int)),
    "gated": ("x:re x:re x:re", (1.0, 0.1)),
    "gated_gradient": ("x:re x:re x:re x:re x:re", (1.0, 0.1)),
    "gated_gelu": ("x:re x:re x:re", ()),
    "gated_gelu_gradient": ("x:re x:re x:re x:re x:re", ()),
    "gated_rows": ("x:re x:re f32:r x:re", (1.0, 0.1)),
    "gated_rows_gradient": ("x:re x:re f32:r x:re x:re x:re f32:r", (1.0, 0.1)),
    "sum_rows": ("x:re i32:qk x:qe", ()),
    "rope": ("x:rhd f32:ra f32:ra x:rhd", (1.0,)),
    "convolve": ("x:bqe f32:pe i32:bq x:bqe", ()),
    "convolve_gradient": ("x:bqe f32:pe i32:bq x:bqe x:bqe f32:bpe", ()),
    "delta_rule": (f"{DELTA_RULE} x:bqhv f32:bhdv", ()),
    "delta_rule_gradient": (f"{DELTA_RULE} x:bqhv f32:bhdv {DELTA_RULE}", ()),
    "softmax": ("x:bhqk bool:B1qk x:bhqk", (0.3, int)),
    "softmax by head": ("x:bhqk bool:1h1k x:bhqk", (0.3, int)),
    "softmax_gradient": ("x:re x:re x:re", (0.3,)),
    "quantize": ("x:ri f32:I i8:ri f32:r", ()),
    "largest_in_columns": ("x:ri f32:R f32:pi", ()),
    "quantize_transposed": ("x:ri f32:R f32:i i8:ir", ()),
    "to_float8": ("x:re f32:1 e4m3:re", ()),
    "to_float8 e5m2": ("x:re f32:1 e5m2:re", ()),
    "sum_of_squares": ("x:i f32:1", ()),
    "adamw scaled": ("x:i w:i f32:i f32:i f32:4 x:i f32:i f32:i", (0.9, 0.99, 1e-8, 0.1)),
    "adamw": ("x:i w:i f32:i f32:i f32:3 x:i f32:i f32:i", (0.9, 0.99, 1e-8, 0.1)),
}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


random = np.random.default_rng(0)
NORMAL = random.standard_normal(4099, np.float32)


def pick(choices):
    return choices[random.integers(len(choices))]


def dimensions():
    sizes = {name: pick(SIZES) for name in "rioqkdve"} | {name: pick(FEW) for name in "bgp"}
    if random.random() < 0.1:
        sizes["i"] = 3301  # Deeper than any block.
    sizes["h"], sizes["a"] = sizes["g"] * pick(FEW), random.integers(sizes["d"] // 2 + 1)
    sizes["w"] = sum(sizes[name] + -sizes[name] % 16 for name in "dv")
    sizes["c"] = 2 * sizes["g"] * sizes["d"] + sizes["h"] * sizes["v"]
    optional = {name.upper(): size * pick([0, 1]) for name, size in sizes.items()}
    return sizes | optional | {digit: int(digit) for digit in "0134"}


def contents(kind, count):
    if kind == "i32":
        wild = random.choice([-(2**31), -1, 0, 1, 2, 40, 2**31 - 1], count)
        return pick([wild, np.ones(count), np.arange(count) // 70]).astype(np.int32)
    if kind not in ("f32", "bf16"):
        return random.integers(2 if kind == "bool" else 256, size=count, dtype=np.uint8)
    values = np.resize(NORMAL, count)
    values[: pick([0, 0, 0, 3])] = pick([np.nan, np.inf, -3e38, 0])
    return (values if kind == "f32" else values.view(np.uint16)[1::2]).copy()


def spoil(tensors):
    index = random.integers(len(tensors))
    kind, shape = tensors[index]
    longer, shorter = [*shape[:-1], shape[-1] + 1], [max(shape[0] - 1, 0), *shape[1:]]
    wrong_shapes = [(kind, each) for each in (longer, shorter, shape[1:], [*shape, 1], [])]
    tensors[index] = pick([(pick(list(CODES)), shape), pick(wrong_shapes)])


def call(library, name, is_wrong):
    """Returns the kernel's complaint, or None."""
    (pattern, numbers), sizes = KERNELS[name], dimensions()
    kinds = {"x": pick(["f32", "bf16"]), "w": pick(["f32", "bf16"])}
    parts = [each.split(":") for each in pattern.split()]
    tensors = [(kinds.get(kind, kind), [sizes[axis] for axis in axes]) for kind, axes in parts]
    if is_wrong:
        spoil(tensors)
    arrays = [contents(kind, math.prod(shape)) for kind, shape in tensors]
    arguments = [
        Tensor(array.ctypes.data, CODES[kind], len(shape), (ctypes.c_int64 * len(shape))(*shape))
        for array, (kind, shape) in zip(arrays, tensors, strict=True)
    ]
    for number in numbers:
        value = number(pick([0, 0, 9])) if isinstance(number, type) else number
        arguments.append(ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value))
    kernel = library[f"hw_{name.split()[0]}"]
    kernel.restype = ctypes.c_char_p
    library.hw_use_threads(pick([1, 1, 3]))
    return kernel(None, *arguments)


def main(path, calls):
    library = ctypes.CDLL(path)
    library.hw_instruction_set.restype = ctypes.c_char_p
    for instructions in itertools.takewhile(bool, map(library.hw_instruction_set, itertools.count())):
        library.hw_use_instruction_set(instructions)
        for name in KERNELS:
            if name.startswith("int8") and not library.hw_has_int8_product():
                assert call(library, name, False)
                continue
            assert not all([call(library, name, False) for _ in range(calls)]), f"{name} never ran"  # noqa: C419
            assert any([call(library, name, True) for _ in range(calls)]), f"{name} refused nothing"  # noqa: C419
        print(instructions.decode())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
