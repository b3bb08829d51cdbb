"""The batch script of a run."""

import math
import re
import shlex
import sys
from pathlib import Path

from headway.errors import InputError
from headway.supervisor.engines import Request
from headway.supervisor.engines.submitting import job_name

SETUP = """\
trap 'echo "slurm.setup failed at: $BASH_COMMAND" >&2; exit 2' ERR
{lines}
trap - ERR
"""

CONTROLLER = """\
# The controller saves and requeues ahead of the time limit, or on USR1. If it is killed, it starts again.
trap 'signalled=1 ending=1; kill -TERM "$controller"' TERM
trap 'signalled=1; kill -USR1 "$controller"' USR1
ending=
for _ in {{1..10}}; do
    {command} &
    controller=$!
    until signalled=; wait "$controller"; status=$?; [[ -z $signalled ]]; do :; done
    if [[ $ending ]] || ((status <= 128 || status == 130 || status == 143)); then break; fi
done
exit "$status"
"""


def log_file(folder: Path) -> Path:
    return folder / "slurm" / "job.log"


def batch_script(request: Request, directory: Path) -> str:
    """`directory` is where the request's relative paths start."""
    setup = request.config.slurm.setup
    words = shlex.join([sys.executable, "-P", "-m", "headway"])
    for argument in request.arguments:
        words += (" \\\n        " if argument.startswith("--") else " ") + _shell_word(argument)
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {_directive(option)}" for option in sbatch_options(request)),
            "",
            *([SETUP.format(lines="\n".join(setup))] if setup else []),
            f"cd {_shell_word(str(directory))} || exit 2",
            CONTROLLER.format(command=words),
        ]
    )


def sbatch_options(request: Request) -> list[str]:
    cluster, slurm = request.config.cluster, request.config.slurm
    if odd := re.search(r"[\\\n\r]", str(request.folder)):
        raise InputError(
            f"{str(request.folder)!r}: Slurm cannot write a log under a path with {odd[0]!r} in it. "
            "Choose another --out."
        )
    own = {
        "job-name": job_name(request.folder),
        "nodes": len(request.host_names),
        "ntasks-per-node": 1,
        "partition": slurm.partition,
        "account": slurm.account,
        "gpus-per-node": slurm.gpus,
        "time": cluster.time_limit and _clock(math.ceil(cluster.time_limit / 60)),
        "output": str(log_file(request.folder)).replace("%", "%%"),
        "open-mode": "append",
    }
    given = [option[2:].partition("=")[0] for option in slurm.options]
    if taken := [name for name in given if own.get(name)]:
        raise InputError(f"slurm.options: Headway sets --{taken[0]}, from the other settings. Leave it out.")
    options = [f"--{name}={value}" for name, value in own.items() if value]
    if slurm.whole_nodes:
        options.append("--exclusive")
        if not any(name.split("-")[0] == "mem" for name in given):
            options.append("--mem=0")  # All of a node's memory.
    # Without --no-kill, Slurm would end the whole job when one of its nodes fails.
    return [*options, "--requeue", "--no-kill", *slurm.options]


def _clock(minutes: int) -> str:
    return f"{minutes // 60:02}:{minutes % 60:02}:00"


def _directive(option: str) -> str:
    """sbatch has quoting rules of its own: a backslash escapes, even between quotes."""
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value


def _shell_word(text: str) -> str:
    """sbatch refuses a script with a DOS line break in it, and some sites' filters read every line."""
    return shlex.quote(text).replace("\r", "'$'\\r''").replace("\n", "'$'\\n''")
