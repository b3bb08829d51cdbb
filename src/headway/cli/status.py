"""`headway status`."""

import sys
import time
from dataclasses import asdict
from pathlib import Path

from headway.cli.options import Json, Switch, print_json
from headway.errors import InputError

WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def show_status(*runs: Path, watch: Switch = False, json: Json = False) -> None:
    """Show where a run stands now. Several runs stand side by side, with the settings that differ.

    Parameters
    ----------
    runs
        Run folders.
    watch
        Go on showing it, until every run has ended.
    """
    from headway.cli.status_output import format_status
    from headway.report.status import ENDED, read_status

    if not runs:
        raise InputError("there is no run to show. Give its folder, as in `headway status runs/chats`.")
    shown = None
    while True:
        found = [read_status(run) for run in runs]
        redraws = watch and sys.stdout.isatty() and not json
        now = [(each.state, each.step, each.phase, each.workers) for each in found]
        if json and now != shown:
            print_json(asdict(found[0]) if len(runs) == 1 else [*map(asdict, found)])
        elif redraws or now != shown:
            print((_CLEAR_SCREEN if redraws else "\n" if shown else "") + format_status(found), flush=True)
        if not watch or all(each.state in ENDED for each in found):
            return
        shown = now
        time.sleep(WATCH_SECONDS)
