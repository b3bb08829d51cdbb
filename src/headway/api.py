"""Headway from Python: `headway.train` and `headway.load`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headway import interpreter, lineage
from headway.claiming import folder_for_training
from headway.config import Config, loading
from headway.errors import InputError, tell
from headway.frameworks import require_jax
from headway.rundir import Outcome, RunFolder

if TYPE_CHECKING:
    from headway.inference import LoadedModel
    from headway.step.unstacking import OwnOptimizer
    from headway.training.callbacks import Callback
    from headway.training.own import Own

Settings = Config | Mapping[str, Any] | str | os.PathLike[str]


def train(
    config: Settings,
    *,
    loss: Callable[[Any, Any], Any] | None = None,
    optimizer: "OwnOptimizer | None" = None,
    data: Any = None,
    eval_data: Any = None,
    callbacks: "Sequence[Callback]" = (),
) -> Outcome:
    """Train, or resume, as `headway train` does. `config` is a TOML file, or its sections as dictionaries.

    `loss(logits, target)` is what one token costs. `optimizer` is an Optax transformation, or a function from
    Headway's learning rate to one. `data` and `eval_data` hold rows. Each of `callbacks` is given every step.
    """
    chosen = _as_training_config(config)
    if all(it is None for it in (loss, optimizer, data, eval_data)) and not callbacks:
        return run_training(chosen)
    if _differs(chosen, "cluster") and not _is_placed(chosen):
        raise InputError(
            "the cluster settings start workers that cannot be given Python objects. Unset them, and supervise "
            "the script instead: headway supervise --out FOLDER --hosts N -- python script.py"
        )
    require_jax("training")
    from headway.data.from_python import write_rows
    from headway.training.own import Own

    own = Own(loss, optimizer, data is not None, callbacks or ())
    for key, argument, rows in (("data.train", "data", data), ("data.eval", "eval_data", eval_data)):
        if rows is not None:
            chosen = chosen.replace({key: str(write_rows(rows, argument, tell))})
    return run_training(chosen, own=own)


def load(model: str | os.PathLike[str], config: Settings | None = None) -> "LoadedModel":
    """A Hub id, a Hugging Face folder or a run folder, ready to `generate` and `evaluate`."""
    require_jax("headway.load")
    from headway.inference import LoadedModel

    return LoadedModel(_as_config(config or {}).replace({"model.source": os.fspath(model)}), tell)


def run_training(
    config: Config, started: float | None = None, supervised: bool = False, own: "Own | None" = None
) -> Outcome:
    """A run's config.toml spells out `cluster.hosts = 1`, so only `supervised` asks for a supervisor of one host."""
    _require_description(config)
    for engine in ("ray", "slurm", "kubernetes"):
        if engine != config.cluster.engine and _differs(config, engine):
            tell(f'Warning: the [{engine}] settings do nothing without cluster.engine = "{engine}".')
    if (supervised or _differs(config, "cluster")) and not _is_placed(config):
        return _train_supervised(config, started)
    require_jax("training")
    with interpreter.starting_up():
        from headway.training.own import NOTHING
        from headway.training.run import train

    return train(config, tell, started, own or NOTHING)


def describe_submission(config: Config) -> str:
    from headway.supervisor import launch

    _require_description(config)
    return launch.describe(launch.training_request(config))


def _train_supervised(config: Config, started: float | None) -> Outcome:
    from headway.supervisor import launch
    from headway.supervisor.program import Program

    request = launch.training_request(config)
    if submitted := launch.submit(request):
        tell(submitted)
        return Outcome(0, None, None, RunFolder(request.folder).model)
    require_jax("training")
    folder = folder_for_training(config)
    launch.keep_alive(
        request, Program(settings=config.model_dump(mode="json", exclude_unset=True)), tell, started
    )
    step = folder.read_record().exported_step
    assert step is not None, "every process has finished"
    return folder.outcome(step)


def _is_placed(config: Config) -> bool:
    """With JAX's variables set, a launcher of the user's own has placed this process."""
    return "JAX_PROCESS_ID" in os.environ and config.cluster.hosts == 1 and config.cluster.engine == "local"


def _differs(config: Config, section: str) -> bool:
    return getattr(config, section).model_dump() != getattr(Config(), section).model_dump()


def _require_description(config: Config) -> None:
    flags = {"model.source": "--model MODEL", "data.train": "--data FILE", "train.out": "--out RUN"}
    if missing := [f"{flag} (or set {key})" for key, flag in flags.items() if not config.flat()[key]]:
        raise InputError(f"the run is not fully described. Give {' and '.join(missing)}.")


def training_config(
    file: Path | None, sets: Iterable[str] = (), values: Mapping[str, Any] | None = None
) -> Config:
    """A run's own config.toml means that run, unless another folder is given. A branch inherits what is not given."""

    def complete(sections: dict[str, Any]) -> dict[str, Any]:
        if file and RunFolder(file.parent).is_run() and isinstance(sections.setdefault("train", {}), dict):
            sections["train"].setdefault("out", str(file.parent))
        return lineage.with_inherited(sections)

    return loading.load(file, sets, values, complete)


def _as_config(config: Settings) -> Config:
    if isinstance(config, Config):
        return config
    if isinstance(config, Mapping):
        return loading.validate(loading.nested(_paths_as_text(config)))
    return loading.load(Path(config))


def _as_training_config(config: Settings) -> Config:
    if isinstance(config, Config):
        if not config.train.from_run:
            return config
        config = config.model_dump(mode="json", exclude_unset=True)
    if isinstance(config, Mapping):
        return loading.validate(lineage.with_inherited(loading.nested(_paths_as_text(config))))
    return training_config(Path(config))


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_paths_as_text(key): _paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_paths_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
