"""The native library: finding and loading it, and what it does to the process."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

_FILE = "libheadway.so"
_XLA_FILE = "libheadway_xla.so"
# HW_INTERFACE_VERSION in csrc/include/headway.h. An editable install can hold a build of older sources.
_INTERFACE_VERSION = 3


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    # An editable install spreads the package over two folders.
    path = next((path for folder in __path__ if (path := Path(folder, _FILE)).exists()), None)
    if path is None:
        return "the kernels were not built; install a C++ compiler, then install Headway again"
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the kernels do not load ({error}); install Headway again"
    if loaded.hw_interface_version() != _INTERFACE_VERSION:
        return f"{path} was built from other sources; install Headway again"
    for name in ("hw_instruction_set", "hw_active_instruction_set", "hw_use_instruction_set"):
        getattr(loaded, name).restype = ctypes.c_char_p
    return loaded


def library() -> ctypes.CDLL:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded


def xla_library() -> ctypes.CDLL | None:
    """The layer through which JAX calls the kernels. A build for PyTorch alone has none."""
    return _load_xla(Path(library()._name).with_name(_XLA_FILE)) if is_available() else None


@functools.cache
def _load_xla(path: Path) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        return None


def is_available() -> bool:
    return not isinstance(_load(), str)


def status() -> str:
    """What is loaded, or why nothing is and what to do about it."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else f"loaded, using {instruction_set()}"


def instruction_set() -> str | None:
    """The build of the kernels that runs: the best that this processor has."""
    return library().hw_active_instruction_set().decode() if is_available() else None


def instruction_sets() -> list[str]:
    """Every build that this processor runs, best first."""
    if not is_available():
        return []
    names = map(library().hw_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def has_int8_product() -> bool:
    """Whether the build that runs multiplies int8 matrices, which takes VNNI."""
    return is_available() and bool(library().hw_has_int8_product())


@contextlib.contextmanager
def forced(*, instructions: str | None = None, threads: int = 0) -> Iterator[None]:
    """For tests and benchmarks: run this build of the kernels, or on this many threads in place of XLA's.

    It acts on the whole process, when a kernel runs. Wait for the results before leaving.
    """
    before = library().hw_active_instruction_set()
    if instructions and library().hw_use_instruction_set(instructions.encode()):
        raise ValueError(f"This processor runs {', '.join(instruction_sets())}, but not {instructions}.")
    library().hw_use_threads(threads)
    try:
        yield
    finally:
        library().hw_use_instruction_set(before)
        library().hw_use_threads(0)


def keep_memory() -> bool:
    """Have XLA reuse its large CPU buffers from step to step, on huge pages. Returns whether it took effect."""
    import jax  # Loads the library whose allocations are to be kept.

    layer = xla_library()
    return layer is not None and jax.default_backend() == "cpu" and bool(layer.hw_xla_keep_memory())
