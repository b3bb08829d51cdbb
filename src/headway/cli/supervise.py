"""`headway supervise`."""

import re
import shutil
import signal
import time
from pathlib import Path

from headway.cli.options import ConfigFile, Count, DryRun, Sets, Text, settings
from headway.errors import InputError, Interrupted, tell

SECTIONS = ("cluster", "metrics", "ray", "slurm", "kubernetes")


def supervise(
    *command: str,
    out: str,
    hosts: int | None = None,
    processes_per_host: Count = 1,
    progress: Text | None = None,
    notice_signal: str = "SIGTERM",
    dry_run: DryRun = False,
    config: ConfigFile = None,
    sets: Sets = None,
) -> int:
    """Keep any training program alive, through crashes, hangs and lost hosts.

    Parameters
    ----------
    command
        The program and its arguments, after `--`.
    out
        The folder for events, logs and stacks.
    hosts
        The number of hosts to run it on.
    processes_per_host
        Copies of the program on each host.
    progress
        A regular expression for the lines of output that show a finished step. Its first group is the step.
    notice_signal
        The signal that tells the program to save and stop. It is killed cluster.grace later.
    """
    started = time.time()
    from headway.supervisor import launch
    from headway.supervisor.program import Program

    chosen = settings(config, sets, {"cluster.hosts": hosts})
    if others := [text for text in sets or () if not text.startswith(SECTIONS)]:
        raise InputError(
            f"--set {others[0]}: the program keeps its own settings. Only {', '.join(SECTIONS)} apply."
        )
    _check(command, out, progress, is_local=chosen.cluster.engine == "local")
    program = Program([*command], {}, processes_per_host, progress, _signal_number(notice_signal))
    flags = [f"--processes-per-host={processes_per_host}", f"--notice-signal={notice_signal}"]
    flags += [f"--progress={progress}"] if progress else []
    folder = Path(out).expanduser().absolute()
    arguments = ["supervise", f"--out={folder}", *flags, *launch.as_flags(chosen, SECTIONS), "--", *command]
    request = launch.Request(chosen, folder, arguments)
    if dry_run:
        print(launch.describe(request))
    elif submitted := launch.submit(request):
        tell(submitted)
    else:
        if (folder / "run.json").exists():
            raise InputError(f"{out} is a run of `headway train`. Choose another --out.")
        if not progress:
            tell(
                "No --progress pattern is given. Unless the program uses headway.goodput's recorder, it is "
                "restarted when it exits or is stopped, but its steps and a hang cannot be seen."
            )
        try:
            launch.keep_alive(request, program, tell, started)
        except Interrupted as interruption:
            tell(str(interruption))
            return interruption.exit_status
    return 0


def _check(command: tuple[str, ...], out: str, progress: str | None, is_local: bool) -> None:
    if not command:
        raise InputError("there is no program to supervise. Give it last: --out RUN -- python train.py")
    if is_local and not shutil.which(command[0]):
        raise InputError(
            f"{command[0]} is not a program that can be run here. Check its name, or give its path."
        )
    if "://" in out:
        raise InputError(f"{out}: a run folder cannot be a URL. Give --out a local or mounted folder.")
    try:
        re.compile(progress or "")
    except re.error as error:
        raise InputError(
            f"--progress {progress} is not a regular expression: {error}. Try 'step (\\d+)'."
        ) from None


def _signal_number(name: str) -> int:
    spelt = "SIG" + name.upper().removeprefix("SIG")
    for number in signal.Signals:
        if (spelt == number.name or name == str(number.value)) and number.name not in ("SIGKILL", "SIGSTOP"):
            return number.value
    raise InputError(f"--notice-signal {name} is no signal that a program can catch. Try SIGTERM or SIGUSR1.")
