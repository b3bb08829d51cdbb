"""The ladder of remedies: the next thing to do, as a pure function of what has been sensed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from headway.config.cluster import ClusterSettings
from headway.supervisor import symptoms
from headway.supervisor.facts import Attempt, Fault, Host, State
from headway.supervisor.program import Program

HOUR = 3600.0
QUARANTINE_SECONDS = 600.0
STRIKES_TO_SWAP, STRIKES_TO_SHRINK = 2, 3
# A program's own error at one step is soon believed. Kills from outside may fall together by chance.
SAME_ERRORS, SAME_FAULTS = 3, 6
SHORT_ATTEMPT = 60.0
LONGEST_BACK_OFF = 60.0
# How long the full number of hosts is waited for, when fewer would do.
FIRST_WAIT, LATER_WAIT = 30.0, 5.0
# How long a restart waits for the last attempt's processes to be gone.
CLEARING_SECONDS = 30.0


@dataclass(frozen=True)
class Start:
    hosts: list[str]


@dataclass(frozen=True)
class Drain:
    """Ask the workers to save and stop."""

    why: Fault


@dataclass(frozen=True)
class End:
    """Fence the attempt off, and kill what is left of it."""

    why: Fault
    is_planned: bool = False


@dataclass(frozen=True)
class Drop:
    """Take a silent host for lost."""

    host: str


@dataclass(frozen=True)
class Quarantine:
    host: str
    reason: str


@dataclass(frozen=True)
class Exit:
    status: int
    message: str = ""


Decision = Start | Drain | End | Drop | Quarantine | Exit


def decide(state: State, cluster: ClusterSettings, program: Program, now: float) -> Decision | None:
    for host in state.hosts.values():
        if now - host.heard > cluster.heartbeat_timeout:
            return Drop(host.name)
    if state.attempt is None:
        return _between_attempts(state, cluster, program, now)
    if state.attempt.draining:
        return _while_draining(state, state.attempt, cluster, program, now)
    return _while_running(state, state.attempt, cluster, program, now)


def objection(state: State, host: Host, now: float) -> str | None:
    """Why a host is not to be used."""
    ban = state.bans.get(host.name)
    is_banned = ban and ban.machine == host.machine and now - ban.at < QUARANTINE_SECONDS
    return host.notice or host.gpu_fault or host.failed_check or (ban.reason if ban and is_banned else None)


def _usable(state: State, now: float) -> list[Host]:
    return [host for host in state.hosts.values() if not objection(state, host, now)]


def _while_running(
    state: State, attempt: Attempt, cluster: ClusterSettings, program: Program, now: float
) -> Decision | None:
    workers = [worker for _, worker in state.workers()]
    if len(workers) == len(attempt.hosts) * program.processes and all(one.status == 0 for one in workers):
        return Exit(0)
    if state.stop:
        return Drain(Fault(state.stop.cause, None, state.stop.reason, now))
    for host in state.members():
        if host.notice:
            return Drain(Fault("preemption", host.name, f"{host.name} is leaving: {host.notice}.", now))
    if any(one.explained and (one.status or 0) > 128 for one in workers):
        return Drain(Fault("preemption", None, "a signal from outside stopped the workers.", now))
    if fault := _fault(state, attempt, cluster, program, now):
        return End(fault)
    for host in state.members():
        if reason := objection(state, host, now):
            cause = "check" if host.failed_check else "straggler"
            return Drain(Fault(cause, host.name, f"{host.name} is set aside: {reason}.", now))
    members = set(attempt.hosts)
    if not any(host.is_warm and host.name not in members for host in _usable(state, now)):
        return None
    # A restart before the first step would throw the start-up away, and might do so for ever.
    has_worked = any(one.step is not None for one in workers) or now - attempt.began > SHORT_ATTEMPT
    if len(members) < cluster.hosts and has_worked:
        return Drain(Fault("resize", None, "more hosts are ready.", now))
    if (slow := symptoms.straggler(state)) and slow.is_hosts_own:
        return Quarantine(slow.host, slow.reason)
    return None


def _fault(
    state: State, attempt: Attempt, cluster: ClusterSettings, program: Program, now: float
) -> Fault | None:
    fault = None
    if attempt.lost:
        name = min(attempt.lost)
        fault = Fault("host_lost", name, f"{name} was lost.", now)
    elif host := next((host for host in state.members() if host.gpu_fault), None):
        # Nothing is saved first: the state on that device cannot be trusted.
        fault = Fault("gpu_fault", host.name, f"{host.name}: {host.gpu_fault}.", now)
    elif not attempt.draining:
        fault = symptoms.failure(state, now, program.is_trainer)
    fault = fault or symptoms.hang(state, now, program.is_trainer, cluster.hang_timeout)
    return fault and replace(fault, step=state.step, lasted=now - attempt.began)


def _while_draining(
    state: State, attempt: Attempt, cluster: ClusterSettings, program: Program, now: float
) -> Decision | None:
    why, stop = attempt.draining, state.stop
    assert why
    workers = [worker for _, worker in state.workers()]
    if program.is_trainer:
        have_ended = len(workers) == len(attempt.hosts) and all(one.status is not None for one in workers)
        if have_ended and not any(one.status for one in workers):
            return Exit(0)
        # A run that could not save has failed. Requeued, it would lose each turn's work.
        for one in workers if stop else ():
            if one.explained and one.status in (1, 2):
                return Exit(one.status, one.error)
        # The trainer's ranks save together, so when one has failed the others wait in vain.
        is_over = have_ended or any(
            one.status and not (one.explained and one.status > 128) for one in workers
        )
    else:
        # Status 0 proves nothing now: many programs end so after a notice.
        is_over = all(host.attempt == attempt.number and host.is_clear for host in state.members())
    if is_over or (stop and stop.at_once):
        return End(why, is_planned=True)
    # The trainer's save is worth waiting for, unless its host is about to go.
    is_pressed = not program.is_trainer or (why.cause == "preemption" and not stop)
    if is_pressed and now - why.at > cluster.grace:
        late = f"{why.message} The workers had not ended within cluster.grace = {cluster.grace:g} s.".lstrip()
        return End(replace(why, message=late), is_planned=True)
    fault = _fault(state, attempt, cluster, program, now) if program.is_trainer else None
    return End(fault) if fault else None


def _between_attempts(
    state: State, cluster: ClusterSettings, program: Program, now: float
) -> Decision | None:
    waited = now - state.idle_since
    if waited < CLEARING_SECONDS and not all(host.is_clear for host in state.hosts.values()):
        return None
    if state.stop:
        words = "Stopped without saving." if state.stop.at_once else state.last_words
        return Exit(128 + state.stop.signal, words or "Stopped. The same command resumes.")
    usable = [host.name for host in _usable(state, now) if host.is_clear]
    for host in state.hosts.values():
        # A check that fails on every host is likelier wrong than they are, so only a replaceable one is given up.
        reason = host.gpu_fault or (host.failed_check if len(usable) >= cluster.hosts else None)
        if reason and not _was_banned(state, host):
            return Quarantine(host.name, reason)
    if state.faults and state.faults[-1].at == state.idle_since:
        if verdict := _after_fault(state, cluster, usable, now):
            return verdict
        if waited < back_off(len(repeats(state.faults))):
            return None
    patience = LATER_WAIT if state.last_hosts else FIRST_WAIT
    if len(usable) >= cluster.hosts or (len(usable) >= cluster.fewest_hosts and waited >= patience):
        return Start(_in_rank_order(state, usable, cluster.hosts))
    if waited > cluster.host_timeout:
        return Exit(1, f"{shortage(state, cluster, now)} None came within cluster.host_timeout.")
    return None


def _was_banned(state: State, host: Host) -> bool:
    return host.name in state.bans and state.bans[host.name].machine == host.machine


def _after_fault(state: State, cluster: ClusterSettings, usable: list[str], now: float) -> Decision | None:
    last, same = state.faults[-1], repeats(state.faults)
    if last.is_bad_input:
        return Exit(2, last.message)
    if is_over_budget(state, cluster, now):
        return Exit(
            1,
            f"{last.message}\nThe run has used its cluster.max_restarts = {cluster.max_restarts} restarts an hour, "
            "so it stopped. The same command resumes it.",
        )
    errors = sum(fault.is_error for fault in same) if last.step is not None or last.host is None else 0
    is_stuck = errors >= SAME_ERRORS or len(same) >= SAME_FAULTS
    # A fault that has followed the run to another host is the run's own.
    is_hosts_own = not is_stuck or all(fault.host == last.host for fault in same)
    if last.host in usable and last.cause != "host_lost" and is_hosts_own:
        since = max(now - QUARANTINE_SECONDS, state.bans[last.host].at if last.host in state.bans else -1.0)
        strikes = sum(fault.host == last.host and fault.at > since for fault in state.faults)
        can_swap = strikes >= STRIKES_TO_SWAP and len(usable) > cluster.hosts
        if can_swap or (strikes >= STRIKES_TO_SHRINK and len(usable) > cluster.fewest_hosts):
            return Quarantine(last.host, f"it had {strikes} faults within ten minutes")
    was_set_aside = last.host in state.bans and state.bans[last.host].at >= last.at
    if is_stuck and not was_set_aside:
        where = "" if last.step is None else f" after step {last.step}"
        return Exit(1, f"{last.message}\nThe run failed {len(same)} times in a row{where}, so it stopped.")
    return None


def is_over_budget(state: State, cluster: ClusterSettings, now: float) -> bool:
    return sum(now - fault.at < HOUR for fault in state.faults) > cluster.max_restarts


def repeats(faults: Sequence[Fault]) -> list[Fault]:
    """The latest faults that fell at one step. Where steps cannot be seen, a long attempt is taken as progress."""
    last = faults[-1]
    same = takewhile(
        lambda fault: (
            fault.step == last.step and (fault.step is not None or fault.lasted < 10 * SHORT_ATTEMPT)
        ),
        reversed(faults),
    )
    return list(same) or [last]


def back_off(repeated: int) -> float:
    return 0.0 if repeated < 2 else min(2.0 ** (repeated - 3), LONGEST_BACK_OFF)


def _in_rank_order(state: State, usable: list[str], wanted: int) -> list[str]:
    """Survivors keep their ranks, and with them the snapshots in their own memory."""
    staying = set(usable) & set(state.last_hosts)
    fresh = sorted(set(usable) - staying, key=lambda name: (not state.hosts[name].is_warm, len(name), name))
    if not state.last_hosts:
        fresh.sort(key=lambda name: (len(name), name))
    others = iter(fresh)
    kept = [name if name in staying else next(others, None) for name in state.last_hosts]
    return [name for name in (*kept, *others) if name][:wanted]


def shortage(state: State, cluster: ClusterSettings, now: float) -> str:
    reasons = [
        f" {host.name}: {why}." for host in state.hosts.values() if (why := objection(state, host, now))
    ]
    count = len(state.hosts) - len(reasons)
    return f"{count} host(s) can be used, and the run needs {cluster.fewest_hosts}.{''.join(reasons[:5])}"
