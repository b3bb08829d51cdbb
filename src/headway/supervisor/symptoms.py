"""What the workers' reports mean: a failure, a hang or a straggler. Pure functions."""

import signal
from statistics import median_low
from typing import NamedTuple

from headway.supervisor.facts import Fault, State, Worker

FROZEN_SECONDS = 4.0
TIMES_THE_LONGEST = 4
# The least idleness that is a hang, by phase.
STEP_SECONDS = 6.0
UNLABELLED_SECONDS = 20.0
FIRST_STEP_SECONDS = 30.0
PHASE_SECONDS = {"data_loading": 60.0, "init": 1800.0, "preparation": 1800.0}
OTHER_PHASE_SECONDS = 600.0
# A worker that stays busy may go on for this many allowances.
BUSY_ALLOWANCES = 30
SLOW = 1.5
UNNAMED = {None: "starting", "": "between steps"}


def failure(state: State, now: float, is_trainer: bool) -> Fault | None:
    """The likeliest root cause: when one rank goes, the collectives of the others fail too."""
    failed = [(host, worker) for host, worker in state.workers() if worker.status]
    if not failed:
        return None

    def is_bad_input(worker: Worker) -> bool:
        # A shell's statuses for wrong usage, and for a command that cannot be run.
        refused = (
            not is_trainer and worker.status in (2, 126, 127) and state.step is None and not state.faults
        )
        return refused or (worker.explained and worker.status == 2)

    host, worker = max(
        failed, key=lambda pair: (is_bad_input(pair[1]), pair[1].status == -signal.SIGKILL, pair[1].explained)
    )
    is_error = worker.status not in (-signal.SIGKILL, -signal.SIGTERM)
    # An error that Headway foresaw is the run's, and says nothing of the host.
    blamed = None if worker.explained else host
    message = worker.error if worker.explained else _ending(host, worker)
    return Fault("crash", blamed, message, now, is_error=is_error, is_bad_input=is_bad_input(worker))


def _ending(host: str, worker: Worker) -> str:
    assert worker.status
    names = {-number.value: number.name for number in signal.Signals}
    how = f"failed with status {worker.status}"
    if worker.status < 0:
        how = f"was killed by {names.get(worker.status, f'signal {-worker.status}')}"
    return f"process {worker.rank} {how} on {host}" + (f":\n{worker.error.rstrip()}" if worker.error else ".")


def hang(state: State, now: float, is_trainer: bool, hang_timeout: float | None) -> Fault | None:
    """One stopped worker, or all of them overdue: a rank may rightly wait for another that saves or loads."""
    running = [(host, worker) for host, worker in state.workers() if worker.status is None]
    for host, worker in running:
        if worker.frozen >= FROZEN_SECONDS:
            message = f"process {worker.rank} on {host} has been stopped for {worker.frozen:.0f} s."
            return Fault("hang", host, message, now, quiet=worker.frozen)
    seen = [worker for _, worker in running if worker.phase is not None]
    # A program that has shown steps before can be expected to show one again.
    if not seen and state.step is not None and all(one.step is None for _, one in state.workers()):
        seen = [worker for _, worker in running]
    # What looked like a hang at this step before may be a long pause that the program does not announce.
    patience = TIMES_THE_LONGEST ** sum(
        fault.cause == "hang" and fault.host is None and fault.step == state.step
        for fault in state.faults[-3:]
    )
    limits = [patience * allowance(worker, state.step_seconds, is_trainer, hang_timeout) for worker in seen]
    if not seen or any(worker.quiet <= limit for worker, limit in zip(seen, limits, strict=True)):
        return None
    quiet, limit = min(worker.quiet for worker in seen), max(limits)
    # With a timeout, the user has said how long a program may work without a word. Its ranks that never
    # show progress then have no say, as they cannot be told from ones that spin.
    is_bounded = is_trainer or hang_timeout is not None
    judged = seen if hang_timeout and not is_trainer else [worker for _, worker in running]
    if quiet <= BUSY_ALLOWANCES * limit and any(_is_working(one, limit, is_bounded) for one in judged):
        return None
    places = ", ".join(sorted({UNNAMED.get(worker.phase) or str(worker.phase) for worker in seen}))
    return Fault("hang", None, f"no worker has made progress for {quiet:.0f} s ({places}).", now, quiet=quiet)


def allowance(
    worker: Worker, step_seconds: float | None, is_trainer: bool, hang_timeout: float | None
) -> float:
    """How long a worker may show no progress where it now is."""
    learned, asked = TIMES_THE_LONGEST * (worker.longest or 0.0), hang_timeout or 0.0
    if worker.phase == "snapshot" and worker.longest is not None:
        return max(asked or STEP_SECONDS, learned)
    if worker.phase is None or (worker.step is None and worker.phase == ""):
        return max(PHASE_SECONDS["init"], asked)
    if worker.phase not in ("step", ""):
        return max(PHASE_SECONDS.get(worker.phase, OTHER_PHASE_SECONDS), asked, learned)
    if worker.longest is not None:
        return max(
            asked or (STEP_SECONDS if _is_in_step(worker, is_trainer) else UNLABELLED_SECONDS), learned
        )
    # This attempt has not timed a step yet.
    if step_seconds is not None:
        return max(FIRST_STEP_SECONDS, asked, 2 * TIMES_THE_LONGEST * step_seconds)
    return asked if asked and worker.step is not None else max(OTHER_PHASE_SECONDS, asked)


def _is_in_step(worker: Worker, is_bounded: bool) -> bool:
    """The trainer labels all its long work. Another program may evaluate or save without a word."""
    return worker.phase == "step" or (is_bounded and worker.phase == "")


def _is_working(worker: Worker, limit: float, is_bounded: bool) -> bool:
    """A starved worker is slow but has not used a step's CPU time. One that spins has used far more."""
    is_known = _is_in_step(worker, is_bounded) and worker.longest is not None
    return worker.active and not (
        is_known and worker.quiet_cpu > max(limit, TIMES_THE_LONGEST * worker.step_cpu)
    )


class Straggler(NamedTuple):
    host: str
    reason: str
    is_hosts_own: bool
    """Whether another host would do better."""


def straggler(state: State) -> Straggler | None:
    paced = [(host, worker.pace, worker.loading) for host, worker in state.workers() if worker.pace]
    if len({host for host, _, _ in paced}) < 2:
        return None
    usual = median_low(pace for _, pace, _ in paced)
    host, pace, _ = max(paced, key=lambda row: row[1])
    if pace > SLOW * usual and pace - usual > 0.1:
        return Straggler(
            host, f"its steps take {pace:.2f} s, and the others' {usual:.2f} s", is_hosts_own=True
        )
    # Collectives make every rank's step equally long, so a slow reader shows only in its own loading.
    host, _, loading = max(paced, key=lambda row: row[2])
    if loading - median_low(row[2] for row in paced) > max(0.1, usual / 4):
        reason = f"the others wait while it loads data, for {loading:.2f} s of each {usual:.2f} s"
        return Straggler(host, reason, is_hosts_own=False)
    return None
