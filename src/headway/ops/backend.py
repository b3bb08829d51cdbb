"""The one place where an op's back end is chosen."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.typing import DTypeLike

from headway import native
from headway.ops.accelerators import trials
from headway.ops.explicit import mesh_of
from headway.ops.varying import is_unchecked

OPS = (
    "attention",
    "head_loss",
    "linear",
    "int8_linear",
    "grouped_linear",
    "rms_norm",
    "layer_norm",
    "gated",
    "rope",
    "delta_rule",
)

# Each back end's name, and its module in ops/accelerators. Splash gives no log-sum-exp with a gradient, so a
# TPU has no `attention_part`.
ACCELERATED = {
    "gpu": {
        "attention_part": ("pallas-triton", "gpu_attention"),
        "head_loss": ("xla-on-targets", "head"),
        "grouped_linear": ("pallas-triton", "gpu_grouped"),
    },
    "tpu": {
        "attention": ("pallas-splash", "tpu_attention"),
        "head_loss": ("xla-on-targets", "head"),
        "grouped_linear": ("pallas-megablox", "tpu_grouped"),
    },
}
# Whoever asks for float32 there wants exactness, which the matrix units do not give.
ACCELERATED_TYPES = ("bfloat16",)
# Decoding's few queries would be padded to a whole block.
LEAST_QUERIES = 16
WIDEST_HEAD = 512

# The outcome of each trial, by platform and op, and then by variant.
_faults: dict[tuple[str, str], dict[Any, str | None]] = {}

# Part of the key of JAX's caches, so a function traced on one back end is traced again for the other.
_reference_only = jax.make_user_context(default_value=False)
_interpreted = jax.make_user_context(default_value=None)


def reference_only() -> AbstractContextManager[Any]:
    """Use the plain JAX references for whatever this thread traces inside."""
    return _reference_only(True)


def backends(dtype: DTypeLike = "bfloat16") -> dict[str, str]:
    """What runs each op on the target platform in this type, as in {"attention": "native-avx512"}."""
    family = (native.instruction_set() or "").removesuffix("-bf16")
    found = {op: f"native-{family}" if runs_natively(op) else "reference" for op in OPS}
    platform = _kernel_platform()
    for op in ACCELERATED.get(platform, ()):
        faults = _faults.get((platform, op), {}).values()
        name = _accelerator_name(op, dtype) or "reference"
        if name != "reference" and any(faults):
            name = "reference" if all(faults) else f"{name} and reference"
        found[op.removesuffix("_part")] = name
    return found


def has_fast_bfloat16() -> bool:
    """Whether the target platform multiplies bfloat16 faster than float32."""
    if target_platform() == "cpu":
        return native.instruction_set() == "avx512-bf16"
    # Of NVIDIA's GPUs, those before Ampere do not. AMD's name their capability otherwise.
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return not major.isdigit() or int(major) >= 8


def loops_are_slow(dtype: DTypeLike) -> bool:
    """Whether a scan pays dearly for each value of this type that it keeps for the backward pass.

    A CPU or GPU copies each to and from its stack, and XLA's CPU compiler holds a stack of bfloat16 values in
    float32. Several devices need the loop, to gather one layer's weights at a time.
    """
    platform = target_platform()
    if platform == "cpu" and jax.numpy.dtype(dtype) == "bfloat16":
        return True
    return platform in ("cpu", "gpu") and jax.sharding.get_abstract_mesh().size <= 1


def runs_natively(op: str, *arrays: jax.Array | jax.ShapeDtypeStruct, others: Any = ()) -> bool:
    """Whether the CPU kernel takes `op`, given the operands whose type and size matter, and the `others`."""
    if _reference_only.value or target_platform() != "cpu" or native.xla_library() is None:
        return False
    mesh = mesh_of(arrays, others)
    if any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes):
        return False
    if op == "linear" and native.instruction_set() == "portable":
        return False  # XLA has products tuned for the processors that get this build.
    if op == "int8_linear" and not native.has_int8_product():
        return False
    return all(array.dtype in ("float32", "bfloat16") and array.size > 0 for array in arrays)


def accelerated(op: str, array: jax.Array, **variant: Any) -> Callable[..., Any] | None:
    """The GPU's or TPU's kernel for `op`, given its first operand, or None where the reference must do.

    `variant` is what shapes the kernel, as its trial takes it. Each variant is tried once.
    """
    platform = _kernel_platform()
    if not _accelerator_name(op, array.dtype) or array.size == 0 or not _can_place(op, array):
        return None
    if op.startswith("attention") and (
        array.shape[1] < LEAST_QUERIES or max(variant["head"], variant["value"]) > WIDEST_HEAD
    ):
        return None
    return None if _fault(platform, op, variant) else _kernel(platform, op, bool(_interpreted.value))


def try_accelerator() -> list[str]:
    """Try each of the target's back ends now, and return the faults found."""
    platform = _kernel_platform()
    ops = [op for op in ACCELERATED.get(platform, ()) if _accelerator_name(op, "bfloat16")]
    return [fault for op in ops if (fault := _fault(platform, op, {}))]


def interpreted(platform: str) -> AbstractContextManager[Any]:
    """Use that platform's back ends on the device at hand, through Pallas's interpreter."""
    return _interpreted(platform)


def target_platform() -> str:
    """The platform being compiled for, which the active mesh knows even where its devices are absent."""
    platform = _target().platform
    return "gpu" if platform in ("cuda", "rocm") else platform


def target_kind() -> str:
    """The device being compiled for, as in "NVIDIA H100 80GB HBM3"."""
    return _target().device_kind


def _kernel_platform() -> str:
    """The one whose back ends are used: the target's, unless another's are `interpreted`."""
    return _interpreted.value or target_platform()


def _target() -> Any:
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=device)[0] if device is None or isinstance(device, str) else device


def _accelerator_name(op: str, dtype: DTypeLike) -> str | None:
    platform = _kernel_platform()
    name, _ = ACCELERATED.get(platform, {}).get(op, (None, None))
    if _reference_only.value or jax.numpy.dtype(dtype) not in ACCELERATED_TYPES:
        return None
    if name == "pallas-triton" and not (_interpreted.value or target_kind().startswith("NVIDIA")):
        return None
    if name == "pallas-triton" and not has_triton():
        _warn_of_no_triton()
        return None
    return name


@functools.cache
def has_triton() -> bool:
    """JAX 0.12.2 dropped the compiler of the GPU's attention and grouped product."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


@functools.cache
def _warn_of_no_triton() -> None:
    warnings.warn(
        f"JAX {jax.__version__} has no Pallas Triton compiler, so on a GPU attention and experts take the slower "
        'reference. Install "jax[cuda13]<0.12.2", as the cuda extra does.',
        RuntimeWarning,
        stacklevel=1,
    )


def _can_place(op: str, array: jax.Array) -> bool:
    """XLA cannot split a kernel, so each device must be handed its own rows."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.typeof(array).sharding.mesh.size <= 1
    if mesh.manual_axes:
        # Pallas's kernels do not say over which axes their results vary, as `check_vma=True` demands.
        return mesh.are_all_axes_manual and is_unchecked()
    # Groups cross the devices' rows, so the experts' layer makes its own `shard_map`.
    return mesh.size == 1 or (mesh.are_all_axes_auto and op != "grouped_linear")


def _kernel(platform: str, op: str, interpret: bool) -> Callable[..., Any]:
    module = importlib.import_module(f"headway.ops.accelerators.{ACCELERATED[platform][op][1]}")
    return functools.partial(getattr(module, op), interpret=interpret)


def _fault(platform: str, op: str, variant: dict[str, Any]) -> str | None:
    """What went wrong in this variant's trial. One that is compiled for an absent device has none."""
    interpret = bool(_interpreted.value)
    device = jax.local_devices()[0]
    if not interpret and device.platform != platform:
        return None
    faults, key = _faults.setdefault((platform, op), {}), tuple(variant.items())
    if key not in faults:
        # A new thread is outside the caller's trace and mesh.
        with ThreadPoolExecutor(1) as thread:
            cause = thread.submit(_run_trial, platform, op, variant, interpret).result()
        name = ACCELERATED[platform][op][0]
        faults[key] = (
            cause and f"The {name} back end of {op} failed its check on {device.device_kind}: {cause}."
        )
        if cause:
            warnings.warn(
                f"{faults[key]} The slower reference is used instead.", RuntimeWarning, stacklevel=4
            )
    return faults[key]


def _run_trial(platform: str, op: str, variant: dict[str, Any], interpret: bool) -> str | None:
    try:
        return trials.disagreement(_kernel(platform, op, interpret), getattr(trials, op)(**variant))
    except Exception as error:  # Whatever an import, a compiler or a driver raises.
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:300]}"
