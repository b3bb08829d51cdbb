"""The controller's connections to the agents. Orders go out, and the reports that come in update its state."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from headway.supervisor import link
from headway.supervisor.clock import Clock
from headway.supervisor.facts import SIGNALLED, Host, State, Worker
from headway.supervisor.journal import Journal
from headway.supervisor.link import Link, Message

# Each report is answered, which tells the agent that the controller lives.
ANSWER = link.encode({})


class Fleet:
    def __init__(
        self,
        state: State,
        secret: str,
        welcome: Message,
        journal: Journal,
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        self._state, self._secret, self._welcome = state, secret, link.encode(welcome)
        self._journal, self._clock, self._wake = journal, clock, wake
        self._links: dict[str, Link] = {}
        self._open: set[Link] = set()

    async def listen(self, address: str) -> asyncio.Server:
        return await asyncio.start_server(
            self._serve_agent, address, 0, limit=link.LONGEST_LINE, backlog=4096
        )

    def send(self, hosts: Iterable[str], order: Message) -> None:
        line = link.encode(order)
        for name in hosts:
            if name in self._links:
                self._links[name].send(line)

    def drop(self, name: str) -> None:
        self._links.pop(name).close()
        self._state.hosts.pop(name, None)
        if (attempt := self._state.attempt) and name in attempt.hosts:
            attempt.lost.add(name)
        self._wake()

    def close(self) -> None:
        for agent in self._open:
            agent.close()

    async def _serve_agent(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        agent, name = Link(reader, writer), None
        self._open.add(agent)
        with suppress(*link.BROKEN, asyncio.CancelledError):
            await agent.challenge(self._secret)
            agent.send(self._welcome)
            hello = await agent.receive()
            host = Host(**hello["host"])
            self._refuse_while_its_namesake_leaves(host.name)
            if (name := host.name) in self._links:
                self.drop(name)
            self._links[name] = agent
            self._journal.record("clock", host=name, ahead=hello["time"] - time.time())
            while (message := await agent.receive()) and self._links.get(name) is agent:
                self._hear(host, message, agent)
        self._open.discard(agent)
        agent.close()
        if name is not None and self._links.get(name) is agent:
            self.drop(name)

    def _refuse_while_its_namesake_leaves(self, name: str) -> None:
        """Kubernetes starts a pod's replacement while the pod still saves. The new agent will call again."""
        if name in self._state.hosts and self._state.hosts[name].notice == SIGNALLED:
            self._journal.tell_once(f"namesake of {name}", f"A new {name} waits until the old one has left.")
            raise ConnectionRefusedError

    def _hear(self, host: Host, message: Message, agent: Link) -> None:
        host.heard = self._clock()
        if "append" in message:
            self._journal.append(*message["append"])
        elif "steps" in message:
            for step, timestamp in message["steps"]:
                self._journal.record("progress", timestamp=timestamp, step=step, host=host.name)
        else:
            agent.send(ANSWER)
            vars(host).update(message["report"])
            host.workers = [Worker(**fields) for fields in message["workers"]]
            self._state.hosts[host.name] = host
            for topic, text in message["warnings"].items():
                self._journal.warn(host.name, topic, text)
            if not self._state.attempt or any(worker.status is not None for worker in host.workers):
                self._wake()
