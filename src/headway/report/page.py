"""The report: one HTML page that holds its own data, styles and scripts."""

import base64
import hashlib
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2

from headway.drafts import replacing
from headway.errors import InputError
from headway.exporters.settings import without_credentials
from headway.report import wording
from headway.report.contents import FURTHER, kind_colour, kind_label, read_run
from headway.report.status import differing_settings

ASSETS = Path(__file__).parent / "assets"
LISTED_INTERRUPTIONS = 500


def write_page(runs: Sequence[Path], to: Path) -> None:
    page = render(runs)
    try:
        with replacing(to) as draft:
            draft.write_bytes(page)
    except OSError as error:
        raise InputError(
            f"{to} cannot be written ({error.strerror}). Choose another file with --to."
        ) from None


def render(paths: Sequence[Path], is_live: bool = False) -> bytes:
    runs = [read_run(path, name) for path, name in zip(paths, wording.run_names(paths), strict=True)]
    licence, library, own = map(_asset, ("uplot/LICENSE", "uplot/uPlot.iife.min.js", "page.js"))
    script = f"/* uPlot\n{licence}*/\n{library}\n{own}"
    charts = dict.fromkeys(name for run in runs for name in run.drawn["curves"])
    page = _template().render(
        runs=runs,
        data={"live": is_live, "runs": [run.drawn for run in runs]},
        charts=charts,
        further={name: name.removeprefix(FURTHER) for name in charts if name.startswith(FURTHER)},
        evaluated=dict.fromkeys(key for run in runs for key in run.status.evaluation),
        differing=differing_settings([run.status.settings for run in runs]),
        listed=LISTED_INTERRUPTIONS,
        now=time.time(),
        style=_asset("uplot/uPlot.min.css") + _asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")


@cache
def _asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {
        "duration": wording.duration,
        "share": wording.share,
        "count": wording.count,
        "loss": wording.loss,
        "setting": wording.setting,
        "best": wording.best,
        "metric": lambda key: (words := wording.metric(key))[:1].upper() + words[1:],
        "kind": kind_label,
        "colour": kind_colour,
        "without_credentials": without_credentials,
        "date": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)),
    }
    return environment.from_string(_asset("page.html"))
