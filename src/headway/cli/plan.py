"""`headway plan`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from headway.cli.options import (
    ConfigFile,
    Count,
    Json,
    Sets,
    Switch,
    one_file,
    print_json,
    settings,
)
from headway.errors import InputError, tell

if TYPE_CHECKING:
    from headway.config import Config


def plan(
    file: Path | None = None,
    /,
    *,
    model: str | None = None,
    hardware: str = "local",
    devices: Annotated[int | None, Parameter(validator=validators.Number(gt=0, lte=2**20))] = None,
    tokens: Annotated[float | None, Parameter(validator=validators.Number(gt=0, lte=1e24))] = None,
    price: Annotated[float | None, Parameter(validator=validators.Number(gte=0, lte=1e9))] = None,
    top: Count = 10,
    compile: Switch = False,
    config: ConfigFile = None,
    sets: Sets = None,
    json: Json = False,
) -> int:
    """Rank the ways to lay a run on some hardware. It needs no accelerator and no weights.

    Parameters
    ----------
    file
        A TOML file of settings, as for train. The sizes that it gives stay fixed.
    model
        A Hub id, a Hugging Face folder, a run folder or a config.json.
    hardware
        a100, a100-40gb, h100, h200, b200, v5e, v5p, v6e, local for this machine, or a TOML file of figures.
    devices
        The number of devices. With --hardware local, the default is those that JAX sees.
    tokens
        The length of the run, such as 15e12, in place of train.steps.
    price
        The price of one device for an hour, to show the run's cost.
    top
        How many layouts to show.
    compile
        Also compile the best layout's step for that many virtual CPU devices, and lower it for CUDA and TPU.
    """
    if any(math.isnan(number or 0) for number in (tokens, price)):
        raise InputError("--tokens and --price each take a number.")
    chosen = settings(one_file(file, config), sets, {"model.source": model})
    from headway.plan.planning import plan_for
    from headway.plan.summary import summarize

    planned = plan_for(chosen, hardware, devices, tell)
    price = planned.hardware.price if price is None else price
    summary = summarize(planned, top, _steps(planned.config, tokens), price)
    if not json:
        from headway.cli.plan_output import format_plan

        print(format_plan(summary), flush=True)
    if compile:
        from headway.cli.compile_output import format_compiled
        from headway.dryrun.compiling import dry_run

        summary["compiled"] = dry_run(planned, tell)
        if not json:
            print(f"\n{format_compiled(summary['compiled'], summary)}")
    if json:
        print_json(summary)
    return int(compile and not summary["compiled"]["passed"])


def _steps(config: "Config", tokens: float | None) -> int | None:
    return math.ceil(tokens / config.train.batch_size / config.data.seq_len) if tokens else config.train.steps
