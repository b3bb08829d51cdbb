"""The controller: it asks the policy what to do, and does it."""

import asyncio
import secrets
import shutil
import signal
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from time import time

from headway.supervisor import policy, symptoms
from headway.supervisor.clock import Clock
from headway.supervisor.engines import Engine, Request
from headway.supervisor.facts import SIGNALLED, Attempt, Ban, Fault, State
from headway.supervisor.files import Files
from headway.supervisor.fleet import Fleet
from headway.supervisor.journal import Journal
from headway.supervisor.placing import Placer
from headway.supervisor.program import Program

TICK_SECONDS = 0.5
UNSEEN_SECONDS = 30.0
LEAVING_SECONDS = 5.0
# What `headway status` calls a run that ended with this exit status. Any other has "stopped".
ENDINGS = {0: "finished", 1: "failed", 2: "failed"}


class Controller:
    def __init__(
        self, request: Request, program: Program, engine: Engine, journal: Journal, state: State
    ) -> None:
        self._cluster, self._program, self._engine = request.config.cluster, program, engine
        self._files, self._journal, self._state = Files(request.folder), journal, state
        self._placer = Placer(engine, request.host_names, journal)
        self._clock, self._woken = Clock(), asyncio.Event()
        self._session, self._waiting = secrets.token_hex(8), ExitStack()
        self._is_waiting = False
        # Agents that outlived the last controller hold snapshots under its secret.
        self._earlier = self._files.read(self._files.contact)
        self._secret = self._earlier["secret"] if self._earlier else secrets.token_hex(32)
        # The attempt that runs, or that comes next. A controller that died may have left its own running.
        last = self._files.last_attempt()
        self._number = max(1, last + 1 if self._earlier else last)
        welcome = {"program": asdict(program), "cluster": self._cluster.model_dump(mode="json")}
        self._fleet = Fleet(state, self._secret, welcome, journal, self._clock, self._woken.set)

    async def run(self) -> policy.Exit:
        self._files.admit_only(self._number)
        server = await self._fleet.listen(self._engine.address)
        contact = {"address": self._engine.address, "port": server.sockets[0].getsockname()[1]}
        try:
            self._files.write(self._files.contact, contact | {"secret": self._secret}, mode=0o600)
            ending = await self._decide()
            if self._state.attempt:
                self._fence_and_kill(stacks=False)
            error = ending.message if ending.status in (1, 2) else None
            self._journal.show(
                self._state, ENDINGS.get(ending.status, "stopped"), self._number - 1, self._clock(), error
            )
            return ending
        finally:
            self._waiting.close()
            self._files.contact.unlink(missing_ok=True)
            server.close()
            await self._dismiss()
            self._placer.close()
            shutil.rmtree(self._files.compiled, ignore_errors=True)

    async def _dismiss(self) -> None:
        self._fleet.send(list(self._state.hosts), {"do": "leave"})
        deadline = self._clock() + LEAVING_SECONDS
        while self._state.hosts and self._clock() < deadline:
            await asyncio.sleep(0.02)
        self._fleet.close()

    async def _decide(self) -> policy.Exit:
        state, cluster = self._state, self._cluster
        # An earlier controller's workers on a host that is cut off live until their agent's lease ends.
        not_before = cluster.heartbeat_timeout if self._earlier and cluster.engine != "local" else 0.0
        state.idle_since = not_before
        while True:
            now = self._clock()
            self._note_progress()
            decision = policy.decide(state, cluster, self._program, now)
            if isinstance(decision, policy.Exit):
                return decision
            if decision and not (isinstance(decision, policy.Start) and now < not_before):
                self._carry_out(decision, now)
                continue
            if self._placer.refusal:
                raise self._placer.refusal
            self._placer.refill(state, now)
            self._fleet.send(filter(self._may_leave, state.hosts), {"do": "leave"})
            self._comment(now)
            self._journal.show(state, self._stage(), self._number if state.attempt else self._number - 1, now)
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await self._woken.wait()
                # Reports that come together are decided on together, which bounds the work however many come.
                await asyncio.sleep(0.01 + len(state.hosts) / 20_000)
            self._woken.clear()

    def _note_progress(self) -> None:
        workers = [worker for _, worker in self._state.workers()]
        self._state.step = max(
            (one.step for one in workers if one.step is not None), default=self._state.step
        )
        lengths = (one.longest for one in workers if one.phase in ("step", "") and one.longest is not None)
        self._state.step_seconds = max(lengths, default=self._state.step_seconds)

    def _carry_out(self, decision: policy.Decision, now: float) -> None:
        state = self._state
        match decision:
            case policy.Start(hosts):
                self._start(hosts, now)
            case policy.Drain(why):
                self._drain(why)
            case policy.End(why, is_planned):
                self._end(why, is_planned, now)
            case policy.Drop(host):
                self._fleet.drop(host)
            case policy.Quarantine(host, reason):
                state.bans[host] = Ban(state.hosts[host].machine, reason, now)
                self._journal.record("quarantine", host=host, reason=reason)
                self._journal.tell(f"{host} is quarantined: {reason}.")
                self._placer.quarantine(host, state.hosts[host].machine, reason)

    def _start(self, hosts: list[str], now: float) -> None:
        state, wanted, members = self._state, self._cluster.hosts, set(hosts)
        others = [name for name in state.hosts if name not in members]
        self._waiting.close()
        self._is_waiting = False
        if state.last_hosts or len(hosts) < wanted:
            joined = sorted(members - set(state.last_hosts)) if state.last_hosts else []
            change = f", now with {', '.join(joined[:5])}" if joined else ""
            verb = "Restarting" if state.last_hosts else "Starting"
            self._journal.tell(f"{verb} on {len(hosts)} of {wanted} host(s){change}.")
        self._journal.record(
            "attempt_start", attempt=self._number, hosts=hosts, wanted=wanted, spares=len(others)
        )
        state.attempt, state.last_hosts, state.last_words = Attempt(self._number, hosts, now), hosts, ""
        order = {
            "do": "start",
            "attempt": self._number,
            "hosts": hosts,
            "address": state.hosts[hosts[0]].address,
            "ports": state.hosts[hosts[0]].ports,
            "directory": str(Path.cwd()),
            "assignment": {
                "peers": {name: state.hosts[name].snapshots for name in hosts + others},
                "fence": str(self._files.fence),
                "compiled": str(self._files.compiled / self._session),
                "seconds_between_faults": now / len(state.faults) if state.faults else None,
            },
        }
        self._fleet.send(hosts, order)

    def _drain(self, why: Fault) -> None:
        attempt, stop = self._state.attempt, self._state.stop
        assert attempt
        attempt.draining = why
        if why.message:
            self._journal.tell(f"Asking the workers to save and stop, because {why.message}")
        is_keyboard = stop and stop.signal == signal.SIGINT and self._program.is_trainer
        number = signal.SIGINT if is_keyboard else self._program.notice_signal
        self._fleet.send(attempt.hosts, {"do": "notify", "signal": number})

    def _end(self, why: Fault, is_planned: bool, now: float) -> None:
        state = self._state
        assert state.attempt
        draining, number = state.attempt.draining, state.attempt.number
        said = (worker.error for _, worker in state.workers() if worker.explained and worker.status)
        state.last_words = next(said, "") if is_planned else ""
        if why.cause != "interrupt":
            began = {"began": time() - why.quiet} if why.quiet else {}
            self._journal.record("interruption", cause=why.cause, host=why.host, error=why.message, **began)
        self._fence_and_kill(stacks=why.cause == "hang")
        state.idle_since = now
        if is_planned:
            if draining and why.message != draining.message:
                self._journal.tell(why.message.removeprefix(draining.message).strip())
            return
        state.faults.append(why)
        if not why.is_bad_input and not policy.is_over_budget(state, self._cluster, now):
            stacks = f" The stacks are in {self._files.run / 'stacks'}." if why.cause == "hang" else ""
            # Of a traceback, the last line says the most.
            lines = why.message.splitlines()
            summary = " ".join(lines[:1] + lines[1:][-1:])
            self._journal.tell(f"Attempt {number} ended: {summary}{stacks}")

    def _fence_and_kill(self, stacks: bool) -> None:
        assert self._state.attempt
        self._number += 1
        self._files.admit_only(self._number)
        self._fleet.send(self._state.attempt.hosts, {"do": "kill", "stacks": stacks})
        for host in self._state.members():
            host.is_clear = False
        self._state.attempt = None

    def _comment(self, now: float) -> None:
        """Say what the user would otherwise have to guess."""
        state, journal = self._state, self._journal
        if not state.attempt:
            if now - state.idle_since > 2 * policy.LATER_WAIT and not self._is_waiting:
                self._is_waiting = True
                self._waiting.enter_context(
                    journal.events.phase("queue_wait", since=time() - now + state.idle_since)
                )
                journal.tell(f"Waiting for hosts: {policy.shortage(state, self._cluster, now)}")
        elif slow := symptoms.straggler(state):
            journal.warn(slow.host, "straggler", slow.reason)
        elif now - state.attempt.began > UNSEEN_SECONDS and self._program.pattern and state.step is None:
            journal.tell_once(
                "unseen", "No line of output has matched --progress yet, so a hang would go unnoticed."
            )

    def _may_leave(self, name: str) -> bool:
        """An agent that got SIGTERM stays until the run has saved, since its memory may be needed."""
        host = self._state.hosts[name]
        is_used = self._state.attempt is not None and name in self._state.attempt.hosts
        return host.notice == SIGNALLED and host.is_clear and not is_used

    def _stage(self) -> str:
        state = self._state
        if state.stop:
            return "stopping"
        if not state.attempt:
            return "waiting" if self._is_waiting or not state.last_hosts else "recovering"
        workers = [worker for _, worker in state.workers()]
        is_blind = not self._program.is_trainer and any(one.pid and one.phase is None for one in workers)
        if is_blind or any(one.step is not None for one in workers):
            return "running"
        return "starting" if state.step is None else "recovering"
