"""The trainers in the benchmarks, and how each is run on a workload."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers import OFFLINE, TUNED_ENVIRONMENT, peer_python
from benchmarks.peers.job import CLIP_NORM, LEARNING_RATE, Job, count_tokens, examples_of
from benchmarks.watch import HEADWAY_COMMAND, TrainerFailed, Watched, set_flags, watch
from benchmarks.workload import Workload

HEADWAY, TUNED, LOOP, COMPILED, MAXTEXT = "headway", "trl-tuned", "torch-loop", "trl-compiled", "maxtext"
# Shapes differ from batch to batch, and must not be compiled anew in a timed step.
COMPILE_ONCE = {"ACCELERATE_DYNAMO_USE_DYNAMIC": "true"}


class Peer(NamedTuple):
    arguments: Sequence[str]
    """Its module in `benchmarks.peers`, and that module's arguments."""
    environment: Mapping[str, str] = TUNED_ENVIRONMENT
    packages: tuple[str, int] = ("peers", 11)
    """The arguments of `peer_python`."""


PEERS = {
    TUNED: Peer(["trl_trainer", "tuned"]),
    "trl-defaults": Peer(["trl_trainer", "defaults"], {}),
    LOOP: Peer(["torch_loop"]),
    COMPILED: Peer(["trl_trainer", "compiled"], TUNED_ENVIRONMENT | COMPILE_ONCE),
    MAXTEXT: Peer(["maxtext_trainer"], packages=("maxtext", 12)),
}
NAMES = [HEADWAY, *PEERS]
DEFAULT_NAMES = [name for name in NAMES if name not in (COMPILED, MAXTEXT)]


def line_up(names: Sequence[str], precision: str, has_bfloat16: bool) -> list[tuple[str, str]]:
    """Each trainer with its precision. Where bfloat16 is emulated, the best of both sides also run without it."""
    entries = [(name, precision) for name in NAMES if name in names]
    if precision == "bfloat16" and not has_bfloat16:
        entries += [(name, "float32") for name in (HEADWAY, TUNED, COMPILED) if name in names]
    return entries


def run_peer(peer: Peer, work: Workload, precision: str, out: Path, **more: Any) -> Watched:
    steps = str(work.steps_file)
    job = Job(str(work.source.folder.resolve()), precision, steps, str(out), length=work.length, **more)
    module, *arguments = peer.arguments
    command = [peer_python(*peer.packages), "-m", f"benchmarks.peers.{module}", *arguments, job.to_json()]
    return _on_same_tokens(watch(command, out, {**OFFLINE, **peer.environment}, work.last_step), work)


def run_headway(
    work: Workload,
    precision: str,
    out: Path,
    more: Mapping[str, object] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Watched:
    """From an empty cache, unless the environment names one."""
    settings = {
        "train.steps": len(work.steps),
        "train.batch_size": work.rows,
        "data.seq_len": work.length,
        "precision.compute": precision,
        "optimizer.learning_rate": LEARNING_RATE,
        "optimizer.schedule": "constant",
        "optimizer.clip_norm": CLIP_NORM,
        "export.dtype": "float32",  # As the peers save theirs: bfloat16 would round a few small updates away.
        **(more or {}),
    }
    places = ["--model", work.model, "--data", work.file, "--out", out]
    cache = {"HEADWAY_CACHE": f"{out}-cache"}
    command = [*HEADWAY_COMMAND, "train", *places, *set_flags(settings)]
    return _on_same_tokens(watch(command, out, {**cache, **(environment or {})}, work.last_step), work)


def _on_same_tokens(run: Watched, work: Workload) -> Watched:
    trained, given = sum(step["tokens"] for step in run.steps), count_tokens(examples_of(work.steps))
    if (len(run.steps), trained) != (len(work.steps), given):
        raise TrainerFailed(
            f"It trained on {trained:,} tokens in {len(run.steps)} steps, not on {given:,} in {len(work.steps)}."
        )
    return run
