"""An export's tensors, each gathered from the devices or read from the source only when its turn comes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from headway.hf.layout import Piece, match
from headway.hf.quantized import Readable
from headway.hf.tensor_file import DTYPES, Entry, Tensor, regions
from headway.models import Model
from headway.models.tuning import DOWN, UP, beside

FLOATS = {"float32": DTYPES["F32"], "bfloat16": DTYPES["BF16"], "float16": DTYPES["F16"]}


@dataclass(frozen=True)
class Output(Entry):
    make: Callable[[], np.ndarray]
    trained: bool
    """Whether `make` may gather from the devices, so that every process must call it."""


def outputs_of(
    weights: Mapping[str, jax.Array],
    model: Model,
    tensors: Mapping[str, Readable],
    dtype: np.dtype | None,
    declared: np.dtype,
) -> list[Output]:
    """Each in `dtype`, or else in its type among the source's `tensors`, or else in the `declared` one."""
    params, layout = model.params, match(model, tensors)
    for name, param in params.items():
        if not param.fixed_as and (name not in weights or weights[name].shape != param.shape):
            raise ValueError(f"The weights must hold {name} with the shape {param.shape}.")
    grouped = defaultdict(list)
    for piece in layout.pieces + layout.copies:
        grouped[piece.name].append(piece)

    def values(piece: Piece, dtype: np.dtype) -> np.ndarray:
        if not params[piece.param].fixed_as:
            return _fetch(weights[piece.param], piece.index, dtype)
        stored = piece.turn(tensors[piece.name].read(piece.locate(slice(0, size) for size in piece.shape)))
        if beside(piece.param, DOWN) not in params:
            return stored.astype(dtype)
        down, up = (
            _fetch(weights[beside(piece.param, it)], piece.index, FLOATS["float32"]) for it in (DOWN, UP)
        )
        return (stored.astype(np.float32) + model.tuning.scale * up @ down).astype(dtype)

    outputs = []
    for name, pieces in grouped.items():
        known = tensors.get(name)
        own_type = known.dtype if known else declared
        if not params[pieces[0].param].trainable:
            own_type = known.dtype if known else FLOATS["float32"]
        elif dtype is not None:
            own_type = dtype
        entry = Entry(known.name if known else name, pieces[0].tensor_shape, own_type)
        make = partial(_assemble, values, entry, pieces)
        outputs.append(Output(entry.name, entry.shape, entry.dtype, make, trained=True))
    for tensor in (tensors[name] for name in layout.untrained):
        outputs.append(
            Output(tensor.name, tensor.shape, tensor.dtype, partial(_untrained, tensor), trained=False)
        )
    # Wider types first keeps every tensor aligned in its file.
    return sorted(outputs, key=lambda output: -output.dtype.itemsize)


def _assemble(
    values: Callable[[Piece, np.dtype], np.ndarray], entry: Entry, pieces: Sequence[Piece]
) -> np.ndarray:
    if len(pieces) == 1 and pieces[0].stored.part is None:
        return pieces[0].turn(values(pieces[0], entry.dtype))
    tensor = np.empty(entry.shape, entry.dtype)
    for piece in pieces:
        whole = piece.locate(slice(0, size) for size in piece.shape)
        tensor[whole] = piece.turn(values(piece, entry.dtype))
    return tensor


def _fetch(weight: jax.Array, index: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """One layer or expert of a weight, on this host."""
    if isinstance(weight, np.ndarray):
        return np.asarray(weight[index], dtype)
    layout = weight.sharding if isinstance(weight.sharding, NamedSharding) else None
    take = _taker(layout, dtype if dtype in FLOATS.values() else FLOATS["float32"])
    with jax.set_mesh(layout.mesh if layout and isinstance(layout.mesh, Mesh) else None):
        return np.asarray(take(weight, index).addressable_data(0)).astype(dtype, copy=False)


@cache
def _taker(layout: NamedSharding | None, dtype: np.dtype) -> Callable:
    """Left to XLA, an index along split layers or experts would gather all of them."""
    if layout is None:
        return jax.jit(lambda weight, index: weight[index].astype(dtype))

    def take(own: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
        part, depth = own[tuple(at % size for at, size in zip(index, own.shape, strict=False))], len(index)
        part = part.astype(dtype)
        for dim, axes in enumerate(layout.spec):
            if axes and dim < depth:
                # Added as bits, so that even the sign of a zero arrives.
                bits = part.view(f"uint{8 * dtype.itemsize}")
                is_holder = jax.lax.axis_index(axes) == index[dim] // own.shape[dim]
                part = jax.lax.psum(bits * is_holder, axes).view(dtype)
        for dim, axes in enumerate(layout.spec):
            if axes and dim >= depth:
                part = jax.lax.all_gather(part, axes, axis=dim - depth, tiled=True)
        return part

    whole = PartitionSpec()
    return jax.jit(jax.shard_map(take, in_specs=(layout.spec, whole), out_specs=whole, check_vma=False))


def _untrained(tensor: Readable) -> np.ndarray:
    if isinstance(tensor, Tensor):
        return tensor.read()
    # The export has no quantisation config, so even these are widened.
    wide = np.empty(tensor.shape, tensor.dtype)
    for region in regions(tensor.shape):
        wide[region] = tensor.read(region)
    return wide
