"""The steps of a run folder of version 1, in Orbax's OCDBT layout. They have no checksums."""

import logging
import sys
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from headway.checkpoint.chunks import Damaged, by_name
from headway.errors import InputError


def _silence_echoes() -> None:
    """Orbax raises a failure for us to explain, and also prints it: once for each array, with tracebacks."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(lambda record: "tensorstore" not in record.getMessage())
    report = sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        # TensorStore's remaining operations end after Orbax has closed the loop that awaited them.
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others


_silence_echoes()


def read(folder: str, like: Any) -> Any:
    if "://" in folder:
        raise InputError(
            f"{folder} is in an older layout, which is read only from a disk. Copy it back to one."
        )
    wanted = by_name(like)
    arguments = ocp.args.PyTreeRestore(
        wanted, restore_args=ocp.checkpoint_utils.construct_restore_args(wanted), partial_restore=True
    )
    try:
        # The handler, since a checkpointer ends with a barrier that a host which met damage would not reach.
        arrays = ocp.PyTreeCheckpointHandler().restore(epath.Path(folder).resolve(), args=arguments)
    except Exception as error:
        first: BaseException = error
        while first.__cause__:
            first = first.__cause__
        # TensorStore wraps the reason in pages of detail.
        reason = str(first).split(" [")[0].strip()[:300] or type(first).__name__
        for kind, sign in ((PermissionError, "Permission denied"), (MemoryError, "RESOURCE_EXHAUSTED")):
            if sign in str(first):
                raise kind(reason) from error
        raise Damaged(reason) from error
    if missing := [name for name in wanted if not isinstance(arrays.get(name), jax.Array)]:
        raise Damaged(f"it lacks {missing[0]}")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])
