"""From a run's weights, in memory or in a checkpoint, to a Hugging Face folder."""

from pathlib import Path

import jax
from jax.sharding import Mesh

from headway import checkpoint, hf, hub, sharding
from headway.checkpoint.best import best_kept
from headway.config.sharding import ShardingSettings
from headway.errors import InputError, Tell, tell_nobody
from headway.hf.adapter import Adapter
from headway.hf.export_files import tokenizer_files
from headway.models import Model
from headway.plan.hardware import require_devices
from headway.plan.tuning import tuned
from headway.rundir import RunFolder
from headway.sharding.placement import DEFAULTS
from headway.step.state import Arrays, split_weights, weight_layout
from headway.training.job import open_model


def export_weights(
    weights: Arrays,
    model: Model,
    source: hub.Source,
    tokenizer: hub.Source,
    run: RunFolder,
    to: Path,
    dtype: str | None,
) -> None:
    check_frozen_source(run, model, source)
    record = run.read_record()
    hf.export(
        weights,
        model,
        source,
        to,
        tokenizer=tokenizer,
        dtype=dtype,
        chat_template=record.chat_template,
        stop_tokens=record.stop_tokens,
        pretrained=run.read_config().model.init == "pretrained",
    )


def export_checkpoint(
    path: Path, to: Path, step: int | str | None, dtype: str | None, tell: Tell, adapter: bool = False
) -> int:
    """Returns the step that it exported."""
    run = RunFolder(path)
    run.read_record()
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} already exists and is not an empty folder. Choose a new one for --to.")
    require_devices()
    config = run.read_config()
    if adapter and not config.lora.is_on:
        raise InputError(f"{path} was trained without LoRA, so it has no adapter. Leave out --adapter.")
    if adapter and dtype not in (None, "float32"):
        raise InputError("--adapter writes float32, as PEFT does. Leave out export.dtype.")
    check_first_adapter(run)
    source, tokenizer, model = open_model(config, tell)
    model = tuned(model, source, config)
    step = choose_step(run, step, tell)
    weights = restore_weights(run, step, model, sharding.make_mesh({"fsdp": jax.device_count()}))
    if adapter:
        record = run.read_record()
        files = tokenizer_files(tokenizer, record.chat_template, record.stop_tokens)
        hf.export_adapter(weights, model, source, to, files)
    else:
        export_weights(weights, model, source, tokenizer, run, to, dtype or config.export.dtype)
    return step


def check_frozen_source(run: RunFolder, model: Model, source: hub.Source) -> None:
    """No checkpoint holds frozen weights, so it means something only with the source as it was."""
    if model.tuning.frozen:
        _require_unchanged(run, "model.source", hub.fingerprint(source), "frozen weights")


def check_first_adapter(run: RunFolder) -> None:
    """The adapter that a run started from says what its saved adapters apply to, and at which scale."""
    if adapter := run.read_config().lora.adapter:
        _require_unchanged(run, "lora.adapter", Adapter.named(adapter).fingerprint(), "alpha and targets")


def _require_unchanged(run: RunFolder, key: str, fingerprint: str, needed: str) -> None:
    if fingerprint != run.read_record().fingerprints.get(key):
        raise InputError(
            f"{key}: {run.read_config().flat()[key]} has changed since {run.path} started from it, and the "
            f"run's checkpoints need its {needed}. Put back what it held."
        )


def choose_step(run: RunFolder, step: int | str | None, tell: Tell = tell_nobody) -> int:
    """By its number, as "best", or else the newest."""
    steps = run.saved_steps()
    if not steps:
        raise InputError(f"{run.path} has no checkpoint yet. Let it train on, or lower checkpoint.every.")
    if step == "best":
        best, warning = best_kept(run)
        if warning:
            tell(warning)
        tell(f"The best checkpoint of {run.path} is {best.describe()}.")
        return best.step
    if step is not None and int(step) not in steps:
        raise InputError(f"{run.path} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
    return int(step or steps[-1])


def restore_weights(
    run: RunFolder, step: int, model: Model, mesh: Mesh, settings: ShardingSettings = DEFAULTS
) -> Arrays:
    """The saved weights alone: the optimiser's state is not read, nor are fixed weights."""
    trainable, frozen = split_weights(model, weight_layout(model, mesh, settings))
    restored = checkpoint.restore(run, step, {"trainable": trainable, "frozen": frozen})
    return restored["trainable"] | restored["frozen"]
