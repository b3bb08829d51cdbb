"""`headway report`."""

import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from headway.cli.options import Switch
from headway.errors import InputError, tell


def report(
    *runs: Path,
    to: Annotated[Path | None, Parameter(alias="--out")] = None,
    serve: Switch = False,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65_535))] = None,
) -> None:
    """Write a run's report: one HTML page that works offline. Several runs are compared.

    Parameters
    ----------
    runs
        Run folders, or files that `headway goodput` reads.
    to
        The HTML file to write. Default: report.html in the run folder, or comparison.html for several runs.
    serve
        Keep the page live on loopback, instead of writing it.
    port
        The port for --serve. Default: any that is free.
    """
    if not runs:
        raise InputError("there is no run to report on. Give its folder, as in `headway report runs/chats`.")
    if serve and to:
        raise InputError("--serve writes no file, so --to would do nothing. Give one of them.")
    if port is not None and not serve:
        raise InputError("--port is only for --serve. Add that, or leave it out.")
    if serve:
        from headway.report.serving import open_server

        with open_server(runs, port or 0) as server:
            print(f"http://127.0.0.1:{server.server_port}/", flush=True)
            tell("The report is live there until Ctrl-C.")
            server.serve_forever()
        return
    from headway.report.page import write_page

    page = to or _usual_page(runs)
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to {page}: a report is one HTML file. Give a name that ends in .html.")
    write_page(runs, page)
    print(page)


def _usual_page(runs: tuple[Path, ...]) -> Path:
    if len(runs) > 1:
        return Path("comparison.html")
    return runs[0] / "report.html" if os.path.isdir(runs[0]) else Path(f"{runs[0]}.html")  # noqa: PTH112
