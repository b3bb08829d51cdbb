"""`headway model`: see what a model needs, start a family for it, and prove that family right."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter, validators

from headway.cli import model_output
from headway.cli.options import (
    ConfigFile,
    Json,
    Sets,
    Switch,
    print_json,
    settings,
)
from headway.errors import InputError, tell

if TYPE_CHECKING:
    from headway.config import Config

app = App(name="model", help="Inspect a model, verify it against transformers, or start a new family.")


@app.command
def inspect(
    model: str | None = None, *, config: ConfigFile = None, sets: Sets = None, json: Json = False
) -> None:
    """Show a model's architecture, its size, its cost to train, and what Headway lacks for it.

    Parameters
    ----------
    model
        A Hub id, a folder, a run or a config file. No weights are downloaded.
    """
    source, chosen = _choose(model, config, sets)
    from headway import bringup

    report = bringup.inspect(source, revision=chosen.model.revision, seq_len=chosen.data.seq_len)
    if json:
        print_json(report)
    else:
        model_output.print_inspection(source, report)


@app.command
def verify(
    model: str | None = None,
    *,
    shrink: Switch = False,
    golden: Path | None = None,
    save_golden: Path | None = None,
    length: Annotated[int | None, Parameter(validator=validators.Number(gte=2))] = None,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> int:
    """Compare a model with transformers, layer by layer, and name the first block that differs.

    Parameters
    ----------
    model
        A Hub id, a folder or a run; or a config file, which is shrunk and given random weights.
    shrink
        Check a shrunk copy with random weights, though the model has its own.
    golden
        Compare with the outputs saved in this file. That needs no PyTorch.
    save_golden
        Also save transformers' outputs to this file.
    length
        Tokens in the test sequence. By default, enough to pass the model's windows.
    """
    source, chosen = _choose(model, config, sets)
    from headway import bringup

    verdict = bringup.verify(
        source,
        revision=chosen.model.revision,
        shrink=shrink or chosen.model.init == "random",
        golden=golden,
        save_golden=save_golden,
        length=length,
        seed=chosen.train.seed,
        tell=tell,
    )
    if json:
        print_json(model_output.verdict_fields(verdict))
    else:
        model_output.print_verdict(source, verdict)
    return 0 if verdict.passed else 1


@app.command
def new(
    model: str | None = None,
    *,
    to: Path = Path(),
    like: str | None = None,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Start a family for a model: write its file, copied from the nearest family, and its test.

    Parameters
    ----------
    model
        A Hub id, a folder or a config file. No weights are downloaded.
    to
        The folder to write to.
    like
        The model type to start from, in place of the nearest.
    """
    source, chosen = _choose(model, config, sets)
    from headway import hub
    from headway.bringup.scaffolding import scaffold

    nearest, files = scaffold(hub.resolve(source, chosen.model.revision), to, like)
    if json:
        print_json({"family": nearest.family, "files": list(map(str, files)), "missing": nearest.missing})
        return
    model_output.show(f"Wrote {', '.join(map(str, files))}, starting from the {nearest.family} family.")
    if nearest.missing:
        model_output.show(
            f"Its TODO lines list the {len(nearest.missing)} fields and tensors to account for."
        )
    print("\nTo use it, and to check it:")
    model_output.show(f"  export HEADWAY_FAMILIES={shlex.quote(str(files[0].absolute()))}")
    model_output.show(f"  headway model verify {shlex.quote(source)} --shrink")


def _choose(model: str | None, config: Path | None, sets: list[str] | None) -> tuple[str, "Config"]:
    chosen = settings(config, sets, {"model.source": model})
    if not chosen.model.source:
        raise InputError("no model is named. Give one, or a --config that sets model.source.")
    return chosen.model.source, chosen
