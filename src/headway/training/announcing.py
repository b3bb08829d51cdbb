"""What a run says as it starts and ends."""

import shlex
from importlib.metadata import version
from pathlib import Path

import jax

from headway import native, ops
from headway.checkpoint.best import Standing, not_kept
from headway.checkpoint.catalogue import Saved, Tier
from headway.config import Config
from headway.errors import Tell
from headway.models import Model
from headway.plan import hardware
from headway.plan.sheets import GIB
from headway.report.status import read_status
from headway.rundir import RunFolder
from headway.sharding.mesh import in_auto_mode
from headway.training.job import Job, precision_of
from headway.training.resuming import Earlier

FEW_STEPS = 10


def plan(job: Job, steps: int, tell: Tell) -> None:
    config, layout, peak = job.config, job.layout, job.config.optimizer.learning_rate
    rate = "the optimiser's own learning rate" if peak is None else f"a peak learning rate of {peak:g}"
    tell(
        f"Training {config.model.source} for {steps:,} steps of {config.train.batch_size} x {config.data.seq_len:,} "
        f"tokens, in {config.precision.compute}, at {rate}."
    )
    if steps < FEW_STEPS and config.train.steps is None:
        tell(
            "A model learns little in so few steps. For more, raise train.epochs, "
            "or start a new run with a lower train.batch_size or data.seq_len."
        )
    if tuning := describe_tuning(job.model):
        tell(tuning)
    if teacher := job.objective.teacher:
        distill, held = config.distill, "int8" if teacher.tuning.packed else teacher.tuning.held_as
        tell(
            f"The teacher is {distill.teacher}, frozen in {held}. The loss is {distill.weight:g} x "
            f"{distill.temperature:g}^2 x {distill.direction} KL + {1 - distill.weight:g} x cross-entropy."
        )
    tell(
        f"Devices: {hardware.describe_devices()}; {layout.describe()}; about {layout.memory / GIB:.1f} GiB each."
    )


def describe_tuning(model: Model) -> str:
    """Empty where every weight is trained."""
    tuning, params = model.tuning, model.params.values()
    if not tuning.frozen:
        return ""
    trained = sum(it.size for it in params if it.is_trained)
    share = trained / sum(it.size for it in params if not it.belongs_to)
    text = (
        f"{trained:,} parameters are trained ({share:.1%} of the model's). "
        f"Frozen matrices are held in {'int8' if tuning.packed else tuning.held_as}."
    )
    modules = ", ".join(sorted({name.split(".")[-2] for name in tuning.adapted}))
    return f"LoRA of rank {tuning.rank} and alpha {tuning.alpha:g} on {modules}. {text}" if modules else text


def resume(earlier: Earlier, saved: Saved | None, job: Job, steps: int, tell: Tell) -> None:
    if saved is None:
        tell("No saved step is whole, so the run starts again from its beginning.")
        return
    tell(f"Resuming from step {saved.step}.{' It was in memory.' if saved.tier == Tier.SNAPSHOT else ''}")
    if steps != earlier.record.steps:
        tell(earlier.describe_length(job.config, saved.step, steps))
    for name, before in earlier.record.versions.items():
        if name in ("headway", "jaxlib", "optax") and before != version(name):
            tell(f"{name} was {before} and is now {version(name)}, so rounding may differ from here on.")


def older_exports(config: Config, tell: Tell) -> None:
    """A run folder stands for its `model/`, which may be behind its steps."""
    for setting, name in (("--model", config.model.source), ("distill.teacher", config.distill.teacher)):
        if not name or not (run := RunFolder(Path(name))).is_run():
            continue
        exported, reached = run.read_record().exported_step, read_status(run.path).step
        if exported is not None and reached > exported:
            branch = f", or go on from it with --from {shlex.quote(name)}" if setting == "--model" else ""
            tell(
                f"Warning: {name} has gone on to step {reached}, but {setting} takes its finished model, of step "
                f"{exported}. Write out its newest checkpoint with "
                f"`headway export {shlex.quote(name)} --to DIR`{branch}."
            )


def ending(folder: RunFolder, standing: Standing | None, tell: Tell) -> None:
    """Why a finished run is short, and which of its steps was best."""
    record = folder.read_record()
    if record.stopped_early:
        is_patience = record.stopped_early.startswith(folder.read_config().evaluation.metric)
        remedy = "Raise evaluation.patience, or unset it," if is_patience else "Raise train.steps"
        tell(f"It stopped short of its {record.steps} steps: {record.stopped_early}. {remedy} to go on.")
    if standing and standing.step not in (record.exported_step, (record.best or {}).get("step")):
        tell(not_kept(folder, standing))
    if best := record.best:
        how = (
            "That is the finished model."
            if best["step"] == record.exported_step
            else f"To export it: headway export {shlex.quote(str(folder.path))} --step best --to DIR"
        )
        tell(f"The best checkpoint is step {best['step']}, with {best['metric']} {best['value']:.4f}. {how}")


def kernels(job: Job, tell: Tell) -> None:
    # The step calls them on each device's own part, where the mesh's mode makes no difference.
    with jax.set_mesh(in_auto_mode(job.mesh)):
        tell(f"Kernels: {describe_kernels(precision_of(job.config).dtype)}.")


def describe_kernels(dtype: jax.typing.DTypeLike) -> str:
    groups: dict[str, list[str]] = {}
    for op, backend in ops.backends(dtype).items():
        groups.setdefault(backend, []).append(op)
    text = "; ".join(f"{backend} for {', '.join(names)}" for backend, names in groups.items())
    is_untuned = jax.default_backend() == "cpu" and not any(name.startswith("native") for name in groups)
    return f"{text} ({native.status()})" if is_untuned else text
