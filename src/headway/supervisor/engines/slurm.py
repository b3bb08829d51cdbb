"""Slurm: the controller runs in the batch job, and each agent is a job step on a node of its own."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from headway.errors import HeadwayError, InputError, tell
from headway.supervisor.engines import Engine, Request
from headway.supervisor.engines.slurm_script import batch_script, log_file, sbatch_options
from headway.supervisor.engines.submitting import call, job_name
from headway.supervisor.files import Files

# A job too short to start in would spend the account's hours for ever.
MOST_IDLE_TURNS = 3
# srun would read these as wishes for each agent's step, which needs all that the job has on its node.
JOB_SHAPE = re.compile(r"S(LURM|RUN)_(GPUS|N?TASKS_PER_\w+|\w+_PER_(TASK|SOCKET|GPU)|(GPU|TRES)_BIND)")
# Going by these, JAX would use only the first GPU, and Lightning would train on each host alone.
WITHOUT_STEP_RANKS = (
    "unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_PROCID SLURM_LOCALID SLURM_NODEID "
    'SLURM_STEP_NODELIST; exec "$@"'
)


def describe(request: Request) -> str:
    return batch_script(request, Path.cwd()).rstrip()


def submit(request: Request) -> str | None:
    if "SLURM_JOB_ID" in os.environ:
        return None
    script, log = batch_script(request, Path.cwd()), log_file(request.folder)
    if job := _queue("%i", f"--name={job_name(request.folder)}").split():
        return (
            f"This run already is Slurm job {job[0]}, so nothing was submitted.\n{_advice(job[0], request)}"
        )
    file = log.with_name("job.sh")
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.fsencode(script))
    except OSError as error:
        raise InputError(f"{file} cannot be written ({error.strerror}). Choose another --out.") from None
    try:
        # Variables such as SBATCH_PARTITION override a script's options, but not a command line's.
        answer = call("sbatch", "--parsable", *sbatch_options(request), str(file))
        number = answer.split()[-1].partition(";")[0]
    except HeadwayError as error:
        raise InputError(f"{error}\nThe script is {file}. Check the slurm and cluster settings.") from None
    return f"Submitted Slurm job {number}.\n{_advice(number, request)}"


def _advice(job: str, request: Request) -> str:
    return (
        f"  follow it:      headway status {shlex.quote(str(request.folder))}\n"
        f"  its log:        {log_file(request.folder)}\n"
        f"  save and stop:  scancel --batch --signal=TERM {job}"
    )


def _queue(fields: str, *selection: str) -> str:
    return call("squeue", "--noheader", "--all", *selection, f"--format={fields}").strip()


def open_engine(request: Request) -> Engine:
    return SlurmEngine(request, os.environ["SLURM_JOB_ID"])


def seconds_of(clock: str) -> int | None:
    """Of squeue's [days-][hours:]minutes:seconds. None for its words, such as UNLIMITED."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", clock)):
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return 86400 * days + 3600 * hours + 60 * minutes + seconds


def gpu_options(details: str) -> list[str]:
    """A step inherits a job's `--gpus` or `--gpus-per-task`, which for one task are too many or too few."""
    counts = re.findall(r"\bGRES=\S*?\bgpu(?::[^:(]+)?:(\d+)\(", details)
    is_inherited = re.search(r"TresPer(Job|Task|Socket)=\S*gpu", details)
    return [f"--gpus-per-node={min(map(int, counts))}"] if counts and is_inherited else []


class SlurmEngine(Engine):
    """A host keeps its node, and its step has its name, so a controller that starts again finds both."""

    def __init__(self, request: Request, job: str) -> None:
        self._request, self._job = request, job
        self._prefix = f"{job_name(request.folder)}-"  # Several runs may share an allocation.
        nodes = os.environ["SLURM_JOB_NODELIST"]
        table = call("sinfo", "--all", "--noheader", "--Node", f"--nodes={nodes}", "--format=%N %o")
        addresses = dict(line.split() for line in table.splitlines())
        if len(addresses) < request.config.cluster.fewest_hosts:
            raise InputError(
                f"this command runs inside Slurm job {job}, which has {len(addresses)} node(s), and the run "
                f"needs {request.config.cluster.fewest_hosts}. Run it outside the job, to submit a new one."
            )
        self._size = len(addresses)
        self._nodes = dict(zip(request.host_names, sorted(addresses), strict=False))
        here = os.environ.get("SLURMD_NODENAME")
        if others := [addresses[node] for node in self._nodes.values() if node != here]:
            self.address = _address_towards(others[-1])
        left = seconds_of(self._about_the_job("%L"))
        self.ends_at = None if left is None else time.time() + left
        self._gpus = gpu_options(call("scontrol", "--details", "show", "job", job))
        self._launchers: dict[str, subprocess.Popen[bytes]] = {}
        self._barred: set[str] = set()
        # Placing asks slurmctld only about hosts that have had a step, so a large job does not flood it.
        self._started = {host for _, host in self._all_steps()}

    def place(self, host: str) -> None:
        node, launcher = self._nodes.get(host), self._launchers.get(host)
        if not node or (launcher and launcher.poll() is None):
            return
        if host in self._started:
            if self._steps(host):
                return
            if node not in (left := self._nodes_left()) or node in self._barred:
                self._note_a_dead_end(left)
                return
        self._started.add(host)
        step = [f"--job-name={self._prefix}{host}", f"--nodelist={node}", "--nodes=1", "--ntasks=1"]
        sharing = ["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet"]
        agent = ["/bin/sh", "-c", WITHOUT_STEP_RANKS, "agent", *self._request.agent_command(host)]
        self._launchers[host] = subprocess.Popen(
            ["srun", *step, *self._gpus, *sharing, *agent, "--machine", node],
            stdin=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not JOB_SHAPE.fullmatch(name)},
            start_new_session=True,
        )

    def _nodes_left(self) -> set[str]:
        """Slurm takes a failed node out of the job, and never adds one."""
        listed = call("scontrol", "show", "hostnames", self._about_the_job("%N"))
        return set(listed.split()) & set(self._nodes.values())

    def _note_a_dead_end(self, left: set[str]) -> None:
        usable, needed = len(left - self._barred), self._request.config.cluster.fewest_hosts
        if usable < needed:
            if self._barred:
                self._exclusion()  # If it raises, each turn would only meet the same broken node.
            tell(
                f"The job has {usable} usable node(s) left, and the run needs {needed}. Asking for a new turn."
            )
            self.is_spent = True

    def release(self, host: str) -> None:
        launcher = self._launchers.pop(host, None)
        if self._signal(host, "TERM"):
            time.sleep(2)  # An agent that still lives ends its workers, and removes its files.
            self._signal(host, "KILL")
        if launcher:
            launcher.kill()
            launcher.wait()

    def quarantine(self, host: str, machine: str, reason: str) -> None:
        """Only an administrator can drain a node. The job leaves it idle, and avoids it in later turns."""
        self._barred.add(machine)
        self._signal(host, "TERM")  # A notice: the agent stays until the run has saved.

    def requeue(self, has_worked: bool) -> bool:
        if self._count_idle_turns(has_worked) >= MOST_IDLE_TURNS:
            raise HeadwayError(
                f"{MOST_IDLE_TURNS} turns in a row ended before their first step, so the job is not requeued. "
                "Give it a longer time limit, and run the same command again."
            )
        # Slurm sends SIGTERM to all of the job as it requeues it, and scontrol inherits this mask.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            return self._requeue()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _count_idle_turns(self, has_worked: bool) -> int:
        files = Files(self._request.folder)
        file = files.folder / "turns.json"
        before = files.read(file) or {}
        idle = 0 if has_worked else 1 + (before["idle"] if before.get("job") == self._job else 0)
        with suppress(OSError):
            files.write(file, {"job": self._job, "idle": idle})
        return idle

    def _requeue(self) -> bool:
        try:
            call("scontrol", "requeue", self._job)
        except HeadwayError as error:
            tell(f"Slurm did not requeue the job, so run the same command again. {error}")
            return False
        try:
            if self._barred:
                call("scontrol", "update", f"JobId={self._job}", f"ExcNodeList={self._exclusion()}")
        except HeadwayError as error:
            tell(f"The next turn may get the quarantined nodes again. {error}")
        return True

    def _exclusion(self) -> str:
        """Slurm accepts an exclusion that leaves too few nodes, and the job then waits for ever. So try it first."""
        partition, *already = self._about_the_job("%P %x").split()
        excluded = ",".join([*already, *sorted(self._barred)])
        script = call("scontrol", "write", "batch_script", self._job, "-")
        options = (f"--nodes={self._size}", f"--partition={partition}", f"--exclude={excluded}")
        call("sbatch", "--test-only", *options, given=script)
        return excluded

    def close(self) -> None:
        """The end of the job would kill an agent that is still removing its files."""
        deadline = time.monotonic() + 10
        for host, launcher in list(self._launchers.items()):
            try:
                launcher.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                with suppress(HeadwayError):
                    self.release(host)

    def _about_the_job(self, field: str) -> str:
        return _queue(field, f"--jobs={self._job}")

    def _signal(self, host: str, name: str) -> bool:
        """Returns whether the host had a step. It may end before the signal comes."""
        if steps := self._steps(host):
            with suppress(HeadwayError):
                call("scancel", f"--signal={name}", *steps)
        return bool(steps)

    def _steps(self, host: str) -> list[str]:
        return [step for step, name in self._all_steps() if name == host]

    def _all_steps(self) -> list[tuple[str, str]]:
        """Each of this run's, with its host."""
        return re.findall(rf"(\S+) {self._prefix}(\S+)", _queue("%i %j", "--steps", f"--jobs={self._job}"))


def _address_towards(other: str) -> str:
    """This machine's address on the way to another. Its own name often resolves to loopback. Nothing is sent."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(other, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise HeadwayError(
            f"the job's node at {other} cannot be reached ({error}). Check its NodeAddr."
        ) from None
