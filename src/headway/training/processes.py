"""The processes of a run: joining them, and making them agree."""

import json
import os
import socket
import time
import zlib
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from headway import assignment
from headway.config import Config
from headway.errors import HeadwayError, InputError, Tell, tell_nobody
from headway.training import launchers

GATHERED_AT_ONCE = 16
EAGER_SECONDS = 30
# Each machine may have these at a path of its own.
PATHS = (
    *("model.source", "model.tokenizer", "data.train", "data.eval", "data.chat_template"),
    *("train.out", "train.from_run", "checkpoint.path", "lora.adapter", "distill.teacher"),
)
SHARED_SECTIONS = (
    *("model", "data", "train", "optimizer", "precision", "lora", "distill", "dpo"),
    *("sharding", "checkpoint", "evaluation"),
)


def connect(tell: Tell = tell_nobody) -> None:
    """Join the other processes, if the environment tells of any and the caller has not joined them."""
    if jax.distributed.is_initialized():
        return
    if place := launchers.by_hand(os.environ) if _is_placed() else launchers.by_slurm(os.environ):
        if place.rank == 0 and not assignment.current():
            tell(f"Waiting for {place.count} processes to meet at {place.address}.{_how_to_run_alone()}")
        _join(place)
    elif not _is_placed() and launchers.may_be_a_tpu_pod(os.environ):
        _join_the_pod()


def check_settings(config: Config) -> None:
    """Processes that differ would hang, or train something that none of them was told to."""
    if jax.process_count() == 1 or assignment.current():
        return
    settings = {
        key: value
        for key, value in config.flat().items()
        if key.partition(".")[0] in SHARED_SECTIONS and key not in PATHS
    }
    if not _is_placed():
        # The tasks of a Slurm step may have been meant as runs of their own.
        settings["train.out"] = str(Path(config.train.out or "").expanduser().absolute())
    sums = [zlib.crc32(json.dumps(it, sort_keys=True, default=str).encode()) for it in settings.values()]
    everyone = _gather(np.array(sums, np.uint32).view(np.int32))
    for key, column in zip(settings, everyone.T, strict=True):
        if others := np.flatnonzero(column != column[0]).tolist():
            raise InputError(
                f"{key} differs between process 0 and process {others[0]}; in process {jax.process_index()} it is "
                f"{settings[key]}. Give every process of a run the same settings.{_how_to_run_alone()}"
            )


def _is_placed() -> bool:
    """By the user or by an agent, whatever started that, so that there is nothing to detect."""
    return bool(assignment.current()) or any(map(os.environ.get, launchers.RANK_VARIABLES))


def _how_to_run_alone() -> str:
    return "" if _is_placed() else " To run each process on its own, set JAX_NUM_PROCESSES=1."


def join_alone() -> None:
    """As a run of one process on loopback, which gives the CPU its collectives between processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    _join(launchers.Place(f"127.0.0.1:{port}", 1, 0))


def _join(place: launchers.Place) -> None:
    _prepare_jax()
    on_loopback = place.address.startswith(("127.", "localhost:", "[::1]:"))
    if on_loopback:
        _keep_gloo_on_loopback()
    if place.rank:
        _wait_until_listening(place.address)
    jax.distributed.initialize(
        place.address,
        place.count,
        place.rank,
        place.gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=place.address if on_loopback else None,
    )


def _join_the_pod() -> None:
    """JAX asks GKE's variables, or Google Cloud's metadata server, for the hosts."""
    _prepare_jax()
    try:
        jax.distributed.initialize()
    except (ValueError, RuntimeError, OSError) as error:
        # One host needs no answer, and the TPU's own library knows whether there are more.
        if jax.process_count() > 1:
            raise HeadwayError(
                f"this TPU slice has {jax.process_count()} hosts, and they did not find each other ({error}). "
                f"Start the command on all of them at once, or set {', '.join(launchers.RANK_VARIABLES)} on each."
            ) from None


def _prepare_jax() -> None:
    # JAX would take SIGTERM for itself, and the loop needs it in order to save first.
    jax.config.update("jax_enable_preemption_service", False)
    # From JAX 0.12 a CPU collective hangs if the ranks first traced it from different lines of source.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def _wait_until_listening(address: str) -> None:
    """JAX's client backs off for a second or more if it comes before process 0, and reports if that never comes."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + EAGER_SECONDS
    while time.monotonic() < deadline:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(0.02)
        except (OSError, ValueError, OverflowError):
            break
    return None


def _keep_gloo_on_loopback() -> None:
    """A CPU's collectives listen on the address of the machine's name, and JAX has no setting for another."""
    with suppress(ImportError, AttributeError):
        runtime: Any = import_module("jaxlib._jax")
        runtime.make_gloo_tcp_collectives = partial(runtime.make_gloo_tcp_collectives, hostname="127.0.0.1")


def is_leader() -> bool:
    """One process prints, and writes the files that a run has only one of."""
    return jax.process_index() == 0


def from_all(*values: float) -> np.ndarray:
    """Every process's values, a row each, to float32's precision. Each process waits here for the others."""
    own = np.array(values, np.float32)
    return own[None] if jax.process_count() == 1 else _gather(own.view(np.int32)).view(np.float32)


def barrier() -> None:
    from_all(0)


def from_leader(*values: int) -> list[int]:
    return list(values) if jax.process_count() == 1 else _gather(np.array(values, np.int32))[0].tolist()


def _gather(own: np.ndarray) -> np.ndarray:
    """At one type and, mostly, one length, so that a start compiles it once."""
    padded = np.pad(own, (0, -len(own) % GATHERED_AT_ONCE))
    with jax.set_mesh(None):
        return np.array(multihost_utils.process_allgather(padded)[:, : len(own)])
