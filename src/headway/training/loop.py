"""The training loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import jax
import numpy as np

from headway import models
from headway.errors import Interrupted
from headway.events import Recorder
from headway.step.optimizer import learning_rate
from headway.step.state import Arrays, State
from headway.training import processes
from headway.training.feeding import HostBatch, example_lengths
from headway.training.hooks import Hook, Step
from headway.training.inputs import Inputs
from headway.training.job import Job
from headway.training.signals import StopRequest
from headway.training.spikes import Guard, Update
from headway.training.starting import calibrated


@dataclass
class Loop:
    job: Job
    update: Update
    fixed: Arrays
    inputs: Inputs
    guard: Guard
    events: Recorder
    stop: StopRequest
    hooks: Sequence[Hook]

    def run(self, state: State, done: int) -> State:
        """Take the steps that are left."""
        with closing(self.inputs.batches(done, self.guard.skipped)) as batches, ExitStack() as entered:
            with self.events.phase("preparation"):
                for hook in self.hooks:
                    entered.enter_context(hook)
            for number in range(done + 1, self.inputs.steps + 1):
                for hook in self.hooks:
                    hook.before_step(number)
                with self.events.phase("step", step=number):
                    step = self._take_step(number, state, batches)
                    while not self.guard.accepts(number, step.metrics["loss"], step.metrics["grad_norm"]):
                        step = self._take_step(number, step.state, batches)
                    for hook in self.hooks:
                        hook.measure(step)
                    step.votes = self._exchange_votes(step)
                    for hook in self.hooks:
                        hook.after_step(step)
                for hook in self.hooks:
                    hook.between_steps(step)
                if step.ends_early:
                    return step.state
                if step.signal:
                    raise Interrupted(
                        f"Stopped and saved at step {number}. The same command resumes.", step.signal
                    )
                state = step.state
        return state

    def _take_step(self, number: int, state: State, batches: Iterator[HostBatch]) -> Step:
        for hook in self.hooks:
            hook.before_batch(number)
        with self.events.phase("data_loading"):
            own = next(batches)
            batch = self.inputs.feeder.place(own)
        if number == 1 and state.statistics:
            with self.events.phase("preparation"):
                state = calibrated(state, batch, self.fixed, self.job)
        settings = self.job.config.optimizer
        # There is none if a user's optimiser has its own.
        rate = None if settings.learning_rate is None else learning_rate(settings, number, self.inputs.steps)
        state, measured = self.update(
            state, batch, np.float32(rate or 0), np.float32(self.guard.ceiling), self.fixed
        )
        flops = self._flops(own)  # While the devices work.
        values = {name: value.item() for name, value in jax.device_get(measured).items()}
        metrics = {"step": number, "loss": values.pop("loss"), "learning_rate": rate, **values}
        if rate is None:
            del metrics["learning_rate"]
        return Step(number, state, self.fixed, metrics, number == self.inputs.steps, flops)

    def _flops(self, own: HostBatch) -> float:
        lengths, targets = example_lengths(own["segments"]), int(np.count_nonzero(own["weights"]))
        running = (model for model in (self.job.model, self.job.objective.teacher) if model)
        return sum(models.training_flops(it, lengths, targets) for it in running) / self.inputs.feeder.readers

    def _exchange_votes(self, step: Step) -> dict[str, np.ndarray]:
        votes: dict[str, float] = {"signal": self.stop.signal}
        for hook in self.hooks:
            votes |= hook.vote(step)
        return dict(zip(votes, processes.from_all(*votes.values()).T, strict=True))
