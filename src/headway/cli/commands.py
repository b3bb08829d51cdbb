"""The top-level commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import re
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from headway.cli.options import (
    ConfigFile,
    DataFiles,
    DryRun,
    Json,
    Sets,
    Switch,
    libraries_off_standard_output,
    one_file,
    one_or_all,
    print_json,
    settings,
)
from headway.errors import InputError, Interrupted, tell


def train(
    file: Path | None = None,
    /,
    *,
    model: str | None = None,
    data: DataFiles = None,
    out: str | None = None,
    from_: Annotated[str | None, Parameter(name="--from")] = None,
    hosts: int | None = None,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> int:
    """Train a model. The same command again resumes.

    Parameters
    ----------
    file
        A TOML file of settings, such as a run's own config.toml.
    model
        A Hub id, a Hugging Face folder or a run folder.
    data
        A file, folder, glob or URL of training data. May be repeated.
    out
        The run folder.
    from_
        RUN, RUN:STEP or RUN:best. Start from that run's whole state, with its settings unless others are given.
    hosts
        The number of hosts to train on, under a supervisor that restarts them after a fault.
    """
    # The process's own date is up to a second early, or that of a shell that it replaced.
    started = time.time()
    from headway import api

    if file and data and file.suffix.lower() == Path(data[-1]).suffix.lower() != ".toml":
        raise InputError(f"{file} follows no option. Repeat --data for each file, or put a glob in quotes.")
    flags = {"model.source": model, "data.train": one_or_all(data), "train.out": out, "cluster.hosts": hosts}
    chosen = api.training_config(one_file(file, config), sets or (), flags | {"train.from_run": from_})
    if dry_run:
        print(api.describe_submission(chosen))
        return 0
    is_asked = hosts is not None or any(text.startswith("cluster.") for text in sets or ())
    try:
        with libraries_off_standard_output():
            outcome = api.run_training(chosen, started, supervised=is_asked)
    except Interrupted as interruption:
        tell(str(interruption))
        return interruption.exit_status
    if json:
        print_json({**asdict(outcome), "model": str(outcome.model)})
    return 0


def export(
    run: Path,
    /,
    *,
    to: Path,
    step: str | None = None,
    adapter: Switch = False,
    config: ConfigFile = None,
    sets: Sets = None,
) -> None:
    """Write a checkpoint of a run as a Hugging Face folder.

    Parameters
    ----------
    run
        The run folder.
    to
        A new or empty folder.
    step
        The checkpoint's number, or `best`. Default: the newest.
    adapter
        Write a LoRA run's adapter alone, for PEFT, instead of the merged model.
    """
    if step is not None and not re.fullmatch("[0-9]+|best", str(step)):
        raise InputError(f"--step {step}: give a checkpoint's number, or best.")
    dtype = settings(config, sets, {}).export.dtype
    if others := [text for text in sets or () if not text.startswith("export")]:
        raise InputError(
            f"--set {others[0]}: an export is of the run as it was trained. Only export.* applies."
        )
    from headway.training.exporting import export_checkpoint

    tell(f"Exported step {export_checkpoint(run, to, step, dtype, tell, adapter)} to {to}.")


def doctor(*, json: Json = False) -> int:
    """Show the devices, versions and kernels in use, and any fault in the set-up."""
    from headway.doctor import examine, format_findings

    findings = examine()
    if json:
        print_json(findings)
    else:
        print(format_findings(findings))
    return 0 if findings["devices"] else 1
