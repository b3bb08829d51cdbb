"""From a request to the end of its run: submitting it, or being its controller until it ends."""

import asyncio
import json
import resource
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from headway.claiming import claim
from headway.config import Config
from headway.config.cluster import ClusterSettings
from headway.errors import HeadwayError, InputError, Interrupted, Tell
from headway.events import Recorder
from headway.report import reporting
from headway.rundir import RunFolder
from headway.supervisor import engines, sensors
from headway.supervisor.controller import Controller
from headway.supervisor.engines import Engine, Request
from headway.supervisor.facts import State, Stop
from headway.supervisor.files import Files
from headway.supervisor.journal import Journal
from headway.supervisor.program import Program

TIME_LIMIT = Stop("time_limit", signal.SIGTERM, "the time limit is near.")
# How far ahead of `Engine.ends_at` a scheduler's own SIGTERM may seem to come.
LIMIT_PRECISION = 5.0


def as_flags(config: Config, sections: Iterable[str] | None = None) -> list[str]:
    """The settings that were given, as `--set` takes them."""
    given = config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return [
        f"--set={section}.{key}={json.dumps(value, ensure_ascii=False)}"
        for section, values in given.items()
        for key, value in values.items()
        if sections is None or section in sections
    ]


def training_request(config: Config) -> Request:
    assert config.train.out is not None
    return Request(config, Path(config.train.out).expanduser().absolute(), ["train", *as_flags(config)])


def describe(request: Request) -> str:
    return engines.module_of(request.config).describe(request)


def submit(request: Request) -> str | None:
    """What to tell the user, if the controller is to run elsewhere."""
    module = engines.module_of(request.config)
    return module.submit(request) if hasattr(module, "submit") else None


def keep_alive(request: Request, program: Program, tell: Tell, started: float | None = None) -> None:
    """Return when the program has finished, or raise why it has not."""
    state, folder, files, engine = State(), RunFolder(request.folder), Files(request.folder), None
    _allow_a_socket_for_each(len(request.host_names))
    with _signals_as_requests(state) as terminations:
        try:
            with claim(folder, keep=not program.is_trainer), reporting(folder.path, request.config, tell):
                files.folder.mkdir(exist_ok=True)
                events = Recorder(folder.events, role="supervisor")
                with (
                    events.job(started),
                    closing(Journal(files, events, tell, request.config.cluster.engine)) as journal,
                    closing(engines.module_of(request.config).open_engine(request)) as engine,
                ):
                    controller = Controller(request, program, engine, journal, state)
                    _control(controller, state, request.config.cluster, engine, started or time.time())
        except Interrupted as stopped:
            # Last of all, since a scheduler may end the job the moment that it is requeued.
            has_worked = state.step is not None or not (program.is_trainer or program.pattern)
            wants_a_turn = engine and state.stop == TIME_LIMIT and not _was_called_off(engine, terminations)
            if engine and wants_a_turn and engine.requeue(has_worked):
                requeued = Interrupted(f"{str(stopped).partition(' The same')[0]} The job is requeued.", 0)
                requeued.exit_status = 0
                raise requeued from None
            raise


def _control(
    controller: Controller, state: State, cluster: ClusterSettings, engine: Engine, started: float
) -> None:
    save_at = _when_to_save(cluster, engine, started)
    # On other engines a notice is for the host that sees it, and the run outlives that host.
    file, url = (cluster.notice_file, cluster.notice_url) if cluster.engine == "local" else (None, None)
    # The caller's thread may run a loop of its own, as a notebook's does.
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, controller.run())
        while not running.done():
            if notice := sensors.notice(file, url, "controller"):
                state.stop = state.stop or Stop("preemption", signal.SIGTERM, f"{notice}.")
            if time.time() >= save_at or engine.is_spent:
                state.stop = state.stop or TIME_LIMIT
            wait([running], timeout=min(cluster.heartbeat, 1.0))
    ending = running.result()
    if state.stop and ending.status > 128:
        never_started = state.stop.reason and not state.last_hosts
        cause = f" It never started, because {state.stop.reason}" if never_started else ""
        raise Interrupted(ending.message + cause, ending.status - 128)
    if ending.status:
        raise (InputError if ending.status == 2 else HeadwayError)(ending.message)


def _when_to_save(cluster: ClusterSettings, engine: Engine, started: float) -> float:
    ends = [end for end in (engine.ends_at, cluster.time_limit and started + cluster.time_limit) if end]
    return min(ends) - min(cluster.grace, (min(ends) - started) / 4) if ends else float("inf")


def _was_called_off(engine: Engine, terminations: list[float]) -> bool:
    """A SIGTERM at the limit is the scheduler's own. An earlier one is somebody's wish that the job should end."""
    return any(engine.ends_at is None or at < engine.ends_at - LIMIT_PRECISION for at in terminations)


@contextmanager
def _signals_as_requests(state: State) -> Iterator[list[float]]:
    """Yields the times at which SIGTERM comes."""
    terminations: list[float] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGTERM:
            terminations.append(time.time())
        if state.stop and number == signal.SIGINT:
            state.stop = Stop("interrupt", number, at_once=True)
        elif not state.stop:
            cause = "interrupt" if number == signal.SIGINT else "preemption"
            state.stop = TIME_LIMIT if number == signal.SIGUSR1 else Stop(cause, number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if is_main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield terminations
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _allow_a_socket_for_each(hosts: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := 2 * hosts + 256):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
