"""What a user passes to `headway.train` beside the settings, and how a run remembers that it was passed."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from headway.config import Config
from headway.data.from_python import holds_rows
from headway.errors import InputError, Tell
from headway.layers.routing import BALANCE
from headway.models import Model
from headway.ops.logit_losses import OfToken
from headway.step.logit_losses import TokenLoss
from headway.step.unstacking import OwnOptimizer, at_rate, has_own_rate, unstacked
from headway.training import processes
from headway.training.blueprint import SCHEDULE
from headway.training.callbacks import Callback, is_free
from headway.training.job import Job
from headway.training.program_keys import digest_of_constants
from headway.training.resuming import Earlier

NUMBER = jax.ShapeDtypeStruct((), jnp.float32)
OPTIMIZERS = "Pass an Optax transformation, or a function from the learning rate to one, such as optax.lion."


@dataclass(frozen=True)
class Own:
    loss: Callable[..., Any] | None = None
    optimizer: OwnOptimizer | None = None
    has_data: bool = False
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise InputError("loss= must be a function of one token's logits and its target.")
        if self.optimizer is not None and not (has_own_rate(self.optimizer) or callable(self.optimizer)):
            raise InputError(f"optimizer= cannot be {self.optimizer!r}. {OPTIMIZERS}")
        if not (isinstance(self.callbacks, Sequence) and all(map(callable, self.callbacks))):
            raise InputError("callbacks= must be a list of functions, each of which takes the step.")

    def check(self, config: Config, earlier: Earlier | None) -> None:
        """Nothing that the run needs is missing, and no setting would be ignored."""
        passed = {"loss": self.loss is not None, "optimizer": self.optimizer is not None}
        passed["data"] = self.has_data or not holds_rows(config.data.train)
        needed = (earlier.config if earlier else config).train.from_python or {}
        if missing := " and ".join(f"{name}=" for name in needed if not passed.get(name, True)):
            subject = f"{earlier.folder.path} was" if earlier else "these settings are of a run that was"
            other = "choose another --out" if earlier else "set train.from_python = {} to train without"
            raise InputError(
                f"{subject} trained from Python, with {missing} of its own. "
                f"Call headway.train with the same again, or {other}."
            )
        rivals = {
            "train.objective": config.train.objective != "next_token",
            "train.z_loss": config.train.z_loss,
            "distill.teacher": config.distill.teacher,
        }
        for key in (key for key, is_set in rivals.items() if is_set and passed["loss"]):
            raise InputError(f"loss= and {key} each decide the loss. Leave one of them out.")
        for key in config.optimizer.changed() if passed["optimizer"] else ():
            if key in SCHEDULE and has_own_rate(self.optimizer):
                raise InputError(
                    f"optimizer= has its own learning rate, so optimizer.{key} would be ignored. Unset it, or pass "
                    "a function of the rate, such as optimizer=lambda rate: optax.lion(rate)."
                )
            if key not in (*SCHEDULE, "clip_norm"):
                raise InputError(
                    f"optimizer= would ignore optimizer.{key}. Unset it, and give Optax that value."
                )

    def attach(self, job: Job, earlier: Earlier | None, tell: Tell) -> Job:
        """The job with these objects, and with their fingerprints among its settings. No weight is loaded yet."""
        marks = {"data": Path(str(job.config.data.train)).parent.name[:16]} if self.has_data else {}
        if self.loss is not None:
            objective, marks["loss"] = _objective(self.loss, job.model)
            job = replace(job, objective=objective)
        if self.optimizer is not None:
            marks["optimizer"] = _trace_optimizer(self.optimizer, job.model)
        _require_agreement(marks)
        if self.callbacks:
            marks["callbacks"] = ", ".join(
                getattr(it, "__name__", type(it).__name__) for it in self.callbacks
            )
        if earlier:
            _compare(earlier, marks, tell)
        changes: dict[str, Any] = {"train.from_python": marks or None}
        if has_own_rate(self.optimizer):
            changes["optimizer.learning_rate"] = None
        return replace(job, config=job.config.replace(changes), optimizer=self.optimizer)


NOTHING = Own()


def _require_agreement(marks: dict[str, str]) -> None:
    names = ("loss", "optimizer", "data")
    # float32 holds six hexadecimal digits.
    everyone = processes.from_all(*(int(marks.get(name, "0")[:6], 16) for name in names))
    for name, column in zip(names, everyone.T, strict=True):
        if others := np.flatnonzero(column != column[0]).tolist():
            raise InputError(
                f"{name}= differs between process 0 and process {others[0]}. "
                "Pass the same in each, and seed whatever is random in it."
            )


def _compare(earlier: Earlier, marks: dict[str, str], tell: Tell) -> None:
    before, versions = earlier.config.train.from_python or {}, earlier.record.versions
    for name in (name for name in ("loss", "optimizer") if marks.get(name) != before.get(name)):
        if name in before and any(versions[package] != version(package) for package in ("jax", "optax")):
            tell(
                f"Warning: with another version of JAX or Optax, {name}= cannot be compared with the run's first."
            )
            continue
        change = (
            "does not compute what it did when the run started" if name in before else "was not passed before"
        )
        raise InputError(
            f"{earlier.folder.path} cannot resume, because this would change its result: {name}= {change}. "
            "Put that back, or choose another train.out."
        )
    if "callbacks" in before and "callbacks" not in marks:
        tell(f"Warning: the run's last start had callbacks ({before['callbacks']}), and this one has none.")


def _objective(loss: Callable[..., Any], model: Model) -> tuple[TokenLoss, str]:
    # A new function for each run: JAX would remember what an old one did before a notebook changed its globals.
    of_token: OfToken = lambda logits, target: _terms(loss(logits, target))  # noqa: E731
    inputs = jax.ShapeDtypeStruct((model.vocab_size,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    measures = tuple(name for name in jax.eval_shape(of_token, *inputs) if name != "loss")
    if taken := [name for name in measures if not is_free(name) or name == BALANCE]:
        raise InputError(f"loss= reports {taken[0]}, a name that the run uses itself. Choose another.")
    return TokenLoss(of_token=of_token, measures=measures), _fingerprint(of_token, *inputs)


def _terms(result: Any) -> dict[str, jax.Array]:
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in terms:
        raise InputError(
            f'loss= returns the terms {", ".join(map(str, terms))}. Name the one to minimise "loss".'
        )
    for name, value in terms.items():
        if not isinstance(value, jax.Array) or value.shape:
            found = (
                f"an array of shape {value.shape}" if isinstance(value, jax.Array) else type(value).__name__
            )
            raise InputError(
                f"loss= returns {found} as {name}. It is given one token's logits and target: "
                "compute a single number from them with jax.numpy, or a dict of such numbers."
            )
    if not jnp.issubdtype(terms["loss"].dtype, jnp.floating):
        raise InputError(
            f"loss= returns a loss of type {terms['loss'].dtype}, which has no gradient. Return a float."
        )
    return {name: value.astype(jnp.float32) for name, value in terms.items()}


def _trace_optimizer(optimizer: OwnOptimizer, model: Model) -> str:
    def first_step(weights: Any, gradients: Any, rate: jax.Array, loss: jax.Array) -> Any:
        if not has_own_rate(rule := at_rate(optimizer, rate)):
            raise InputError(f"optimizer= returns {type(rule).__name__}. {OPTIMIZERS}")
        state = rule.init(weights)
        if not has_own_rate(optimizer) and optax.tree.get_all_with_path(state, "hyperparams"):
            raise InputError(
                "optimizer= keeps its hyperparameters in its state, where Headway's learning rate would not reach "
                "them. Leave out optax.inject_hyperparams, or pass the transformation itself, with its own rate."
            )
        return optax.with_extra_args_support(rule).update(gradients, state, weights, value=loss)

    stacks = {
        name: jax.ShapeDtypeStruct(it.shape, jnp.float32)
        for name, it in model.params.items()
        if it.is_trained
    }
    weights = jax.eval_shape(lambda stacks: unstacked(model, stacks), stacks)
    return _fingerprint(first_step, weights, weights, NUMBER, NUMBER)


def _fingerprint(function: Callable[..., Any], *inputs: Any) -> str:
    """Of what it computes, with every value that it closes over, whatever its name and its place."""
    traced = jax.make_jaxpr(function)(*inputs)
    return digest_of_constants(traced, re.sub(r" at (0x[0-9a-f]+|\S+:\d+)", "", str(traced)))[:16]
