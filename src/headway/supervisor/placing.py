"""Keeping the engine's agents in step with what the run needs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from headway.errors import HeadwayError
from headway.supervisor.engines import Engine
from headway.supervisor.facts import SIGNALLED, State
from headway.supervisor.journal import Journal

FIRST_RETRY, LAST_RETRY = 2.0, 30.0


class Placer:
    def __init__(self, engine: Engine, names: list[str], journal: Journal) -> None:
        self.refusal: BaseException | None = None
        """Why the first agents could not be placed. Later failures are only told, and tried again."""
        self._engine, self._names, self._journal = engine, names, journal
        self._calls = ThreadPoolExecutor(1)
        # For each host: when it was last asked for, how long until the next try, and that call.
        self._asked: dict[str, tuple[float, float, Future[None]]] = {}
        self._present: set[str] = set()
        self._has_begun = False

    def refill(self, state: State, now: float) -> None:
        """Release the agents that have gone, and ask for those that are missing."""
        self._has_begun |= bool(state.last_hosts)
        for name in self._present - state.hosts.keys():
            self._call(self._engine.release, name)
        # An agent that got SIGTERM ends by itself, and a release might hit its replacement.
        self._present = {name for name, host in state.hosts.items() if host.notice != SIGNALLED}
        if state.stop:
            return
        absent = [name for name in self._names if name not in state.hosts]
        for name in absent[: max(len(self._names) - len(state.hosts), 0)]:
            at, wait, call = self._asked.get(name, (-float("inf"), 0.0, None))
            if now - at >= wait and (call is None or call.done()):
                wait = FIRST_RETRY if now - at > 2 * LAST_RETRY else min(2 * wait, LAST_RETRY)
                self._asked[name] = (now, wait, self._call(self._engine.place, name))

    def quarantine(self, host: str, machine: str, reason: str) -> None:
        self._call(self._engine.quarantine, host, machine, reason)

    def close(self) -> None:
        self._calls.shutdown(cancel_futures=True)

    def _call(self, action: Callable[..., None], *arguments: str) -> Future[None]:
        def guarded() -> None:
            try:
                action(*arguments)
            except Exception as error:
                if action == self._engine.place and not self._has_begun and isinstance(error, HeadwayError):
                    self.refusal = error
                else:
                    self._journal.warn(
                        arguments[0], action.__name__, f"the engine's {action.__name__} failed: {error}"
                    )

        return self._calls.submit(guarded)
