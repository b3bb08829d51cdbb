"""From weights to a Hugging Face folder that appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from headway import hub
from headway.errors import HeadwayError, InputError
from headway.hf.adapter import adapter_files
from headway.hf.export_files import DTYPE_FIELDS, as_json, small_files
from headway.hf.export_tensors import FLOATS, Output, outputs_of
from headway.hf.layout import check, match, open_tensors
from headway.hf.tensor_file import Entry, append, header_bytes, regions
from headway.hub.source import SMALL_FILES, WEIGHT_INDEX, WEIGHTS
from headway.models import Model

SHARD_BYTES = 5_000_000_000


def export(
    weights: Mapping[str, jax.Array],
    model: Model,
    source: hub.Source,
    to: Path,
    *,
    tokenizer: hub.Source | None = None,
    dtype: str | None = None,
    chat_template: str | None = None,
    stop_tokens: Sequence[int] = (),
    pretrained: bool = True,
) -> None:
    """Write the model with the source's tensor names, types and config. Every process calls this.

    An earlier export at `to` is replaced. Without `pretrained`, the source's weights are never fetched.
    Fixed weights come from the source, as it stores them, and their adapters are merged into them.
    """
    if dtype is not None and dtype not in FLOATS:
        raise InputError(f"A model cannot be exported as {dtype}. Use {', '.join(FLOATS)}.")
    tensors = open_tensors(source, model) if pretrained else {}
    if pretrained:
        check(model, match(model, tensors), tensors, source.name)
    config = hub.read_config(source)
    declared = next((config[field] for field in DTYPE_FIELDS if str(config.get(field)) in FLOATS), "float32")
    outputs = outputs_of(weights, model, tensors, FLOATS[dtype] if dtype else None, FLOATS[declared])
    shards, target = _shards(outputs), Path(to).resolve()
    draft = _beside(target, "partial")
    leads, failure = jax.process_index() == 0, None

    def begin() -> None:
        check_target(Path(to), source)
        files = small_files(model, source, tokenizer or source, dtype, chat_template, stop_tokens)
        _begin_folder(draft, files | _index(shards) | {name: header_bytes(it) for name, it in shards.items()})

    def write(action: Callable[..., None], *arguments: object) -> None:
        """Only process 0 writes. If it fails, it must still gather each tensor with the others."""
        nonlocal failure
        if leads and not failure:
            try:
                action(*arguments)
            except OSError as error:
                failure = _explained(error, Path(to), sum(output.bytes for output in outputs))
            except HeadwayError as error:
                failure = error
        if failure and jax.process_count() == 1:
            raise failure

    try:
        write(begin)
        for name, members in shards.items():
            for output in members:
                # All must trace the gather from one line: on JAX 0.12, programs whose source locations
                # differ wait for each other for ever.
                if output.trained or leads:
                    write(_append, draft / name, output, output.make())
        write(_publish, draft, target)
    finally:
        if leads:
            shutil.rmtree(draft, ignore_errors=True)
    if jax.process_count() > 1 and multihost_utils.broadcast_one_to_all(np.int32(failure is not None)):
        raise failure or HeadwayError(f"{to} could not be written: process 0 says why.")


def export_adapter(
    weights: Mapping[str, jax.Array], model: Model, base: hub.Source, to: Path, files: Mapping[str, bytes]
) -> None:
    """Write a run's adapter for PEFT, with these further `files`. `base` is the model that it belongs to."""
    files = {**files, **adapter_files(jax.device_get(dict(weights)), model, base)}
    target = to.resolve()
    draft = _beside(target, "partial")
    try:
        _begin_folder(draft, files)
        _publish(draft, target)
    except OSError as error:
        raise _explained(error, to, sum(map(len, files.values()))) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_target(to: Path, source: hub.Source) -> None:
    """Refuse a folder that holds anything but an earlier export."""
    if not to.exists():
        return
    if not to.is_dir():
        raise InputError(f"{to} is a file. Export to a folder.")
    if to.samefile(source.folder):
        raise InputError(f"{to} holds the model that training began from. Export to another folder.")
    ours = (*SMALL_FILES, "model*.safetensors", "additional_chat_templates")
    for path in sorted(to.rglob("*")):
        if not any(path.relative_to(to).match(pattern) for pattern in ours):
            raise InputError(
                f"{to} holds {path.name}, which an export would destroy. Move it, or export elsewhere."
            )


def _beside(folder: Path, state: str) -> Path:
    return folder.with_name(f".{folder.name}.{state}")


def _begin_folder(draft: Path, files: Mapping[str, bytes]) -> None:
    # What a killed export left behind.
    shutil.rmtree(draft, ignore_errors=True)
    for name, content in files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content)


def _append(path: Path, output: Output, array: np.ndarray) -> None:
    narrow = output.trained and output.dtype == np.float16
    if narrow and any(np.isinf(array[region]).any() for region in regions(array.shape)):
        raise HeadwayError(f'{output.name} has values too large for float16. Set export.dtype = "bfloat16".')
    append(path, output, array)


def _publish(draft: Path, to: Path) -> None:
    for path in filter(Path.is_file, draft.rglob("*")):
        with path.open("ab") as file:
            os.fsync(file.fileno())
    old = _beside(to, "old")
    if to.exists():
        shutil.rmtree(old, ignore_errors=True)
        to.rename(old)
    draft.rename(to)
    shutil.rmtree(old, ignore_errors=True)


def _shards(entries: Sequence[Output]) -> dict[str, list[Output]]:
    groups: list[list[Output]] = []
    room = 0
    for entry in entries:
        if not groups or entry.bytes > room:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(entry)
        room -= entry.bytes
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}


def _index(shards: Mapping[str, Sequence[Entry]]) -> dict[str, bytes]:
    if len(shards) == 1:
        return {}
    places = {entry.name: file for file, entries in shards.items() for entry in entries}
    total = sum(entry.bytes for entries in shards.values() for entry in entries)
    return {WEIGHT_INDEX: as_json({"metadata": {"total_size": total}, "weight_map": places})}


def _explained(error: OSError, to: Path, size: int) -> HeadwayError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = (
        f"It needs {size / 2**20:,.0f} MiB: make room, or export elsewhere." if full else "Export elsewhere."
    )
    return HeadwayError(f"The model cannot be written to {to}: {error.strerror or error}. {fix}")
