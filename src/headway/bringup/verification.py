"""`model verify`: choose the weights, the tokens and the reference, and make every check."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import psutil

from headway import hf, hub, models, params
from headway.bringup import checks, reference, sequence, stand_in
from headway.bringup import golden as golden_file
from headway.bringup.checks import Check
from headway.bringup.golden import Golden
from headway.bringup.subject import Subject
from headway.errors import InputError, Tell, tell_nobody
from headway.hub.source import WEIGHT_INDEX
from headway.layers import Weights
from headway.models import Model

# Up to here a difference may be rounding that trained weights have amplified.
NEAR_MISS = 10 * checks.TOLERANCE


@dataclass(frozen=True)
class Verdict:
    family: str
    shrunk: bool
    # Of the model that ran.
    parameters: int
    blocks: int
    tokens: int
    # What it was compared with. Without one, the model is not verified.
    reference: str | None
    checks: tuple[Check, ...]
    notes: tuple[str, ...]
    # The module or tensor at which the first check to fail does so, and its block if it lies in one.
    first_difference: str | None
    first_block: int | None

    @property
    def failed(self) -> bool:
        return any(check.passed is False for check in self.checks)

    @property
    def passed(self) -> bool:
        return self.reference is not None and not self.failed

    @property
    def max_kl(self) -> float | None:
        return next((check.figures.get("max_kl") for check in self.checks if check.name == "logits"), None)


def verify(
    model: str | Path,
    *,
    revision: str | None = None,
    shrink: bool = False,
    golden: Path | None = None,
    save_golden: Path | None = None,
    length: int | None = None,
    seed: int = 0,
    tell: Tell = tell_nobody,
) -> Verdict:
    """Compare Headway with transformers, or with golden outputs. A config with no weights is shrunk."""
    _check_options(golden, save_golden, length)
    source = hub.resolve(model, revision)
    config = hub.read_config(source)
    described = models.describe(config, source.name, tell)
    expected = golden_file.read(Path(golden)) if golden else None
    shrink = shrink or not _has_weights(source) or bool(expected and expected.weights)
    made: list[Check] = []
    no_reference = None
    with tempfile.TemporaryDirectory(prefix="headway-verify-") as scratch:
        if shrink:
            folder = Path(scratch, "shrunk")
            try:
                if expected:
                    stand_in.write_from_golden(expected, config, source.name, folder)
                else:
                    made.append(stand_in.write_with_transformers(config, source.name, folder, seed))
            except reference.NoReference as error:
                no_reference = error
                stand_in.write_without_reference(config, source.name, folder, seed)
            source = hub.Source(f"{source.name}, shrunk", folder)
            described = models.describe(hub.read_config(source), source.name)
        else:
            _check_memory(described, source.name)
        weights, refusal = _load(source, described, shrink)
        length = sequence.default_length(described, shrink) if length is None else length
        tokens = expected.tokens if expected else sequence.choose(source, described, length, seed)
        sequence.check(tokens, described, str(golden or "--length"))
        notes = sequence.unreached(described, len(tokens))
        # Past such a length RoPE gives every position other angles, so shorter examples need their own reference.
        switches = [each for each in sequence.rope_switches(described) if 2 <= each < len(tokens)]
        shorter: list[Golden] = []
        if expected:
            notes += [
                f"The RoPE of examples of up to {each:,} tokens was not compared. "
                f"Golden outputs saved with --length {each} check it."
                for each in switches
            ]

        if not expected and not no_reference:
            tell("Running transformers.")
            folder = source.folder
            if hub.read_config(source).get("quantization_config"):
                # transformers would round them to bfloat16, or ask for a GPU.
                notes.append("transformers was given the quantised weights as Headway widens them.")
                hf.export(weights, described, source, folder := Path(scratch, "wide"), dtype="float32")
            try:
                shorter = [reference.record(folder, described, tokens[:each]) for each in switches]
                expected = reference.record(folder, described, tokens)
            except reference.NoReference as error:
                no_reference = error
        if save_golden:
            if expected is None:
                raise InputError(f"there are no golden outputs to save: {no_reference}.")
            whole = stand_in.added_to(expected, source, config) if shrink else expected
            golden_file.write(whole, Path(save_golden))
        tell("Running Headway.")
        with jax.default_matmul_precision("highest"):
            subject = Subject(described, weights, tokens)
            to = Path(scratch, "export")
            made += [refusal] if refusal else _check_all(subject, expected, shorter, source, to)

    place = _first_difference(made)
    if no_reference:
        notes.append(f"There is no reference: {no_reference}.")
    if not shrink and _is_near_miss(made):
        notes.append(
            "So small a difference may be rounding. A fault shows on other tokens too (--set train.seed=1), "
            "and with random weights (--shrink)."
        )
    return Verdict(
        described.family,
        shrink,
        params.count(described.params),
        len(described.blocks),
        len(tokens),
        expected.made_by if expected else None,
        tuple(made),
        tuple(notes),
        place,
        checks.block_of(described, place or ""),
    )


def _first_difference(made: list[Check]) -> str | None:
    # A wrong size says less than a wrong layer does.
    failures = sorted((it for it in made if it.passed is False), key=lambda check: check.name == "sizes")
    return (failures[0].place or failures[0].name) if failures else None


def _is_near_miss(made: list[Check]) -> bool:
    errors = [check.figures.get("max_error", 1) for check in made if check.passed is False]
    return bool(errors) and all(error < NEAR_MISS for error in errors)


def _check_all(
    subject: Subject, expected: Golden | None, shorter: list[Golden], source: hub.Source, to: Path
) -> Iterator[Check]:
    if expected:
        outputs = subject.outputs(subject.tokens)
        layers = checks.layers(subject.model, outputs, expected)
        for each in shorter:
            own = checks.layers(subject.model, subject.outputs(each.tokens), each)
            if layers.passed and not own.passed:
                layers = replace(own, detail=f"in an example of {len(each.tokens):,} tokens, {own.detail}")
        yield layers
        yield checks.logits(
            subject.logits(outputs, expected.positions), expected.logits, subject.model.head_name
        )
        yield checks.gradients(subject, expected)
    yield checks.packing(subject)
    yield checks.decoding(subject)
    yield checks.export(subject, source, to)


def _load(source: hub.Source, model: Model, shrunk: bool) -> tuple[Weights, Check | None]:
    """The weights, or the failed check that says why a shrunk model's do not load."""
    try:
        return hf.load_weights(source, model), None
    except InputError as error:
        if not shrunk:
            raise
        # The reference wrote these tensors, so the fault is the family's and not the input's.
        lines = [line.strip() for line in str(error).splitlines()]
        return {}, Check("tensors", False, "\n".join(lines[1:-1] or lines))


def _has_weights(source: hub.Source) -> bool:
    """Pickled weights count, so that they are refused and not passed over."""
    if source.revision is not None:
        return True
    is_file = Path(source.name).expanduser().is_file()
    return not is_file and bool(source.files(["*.safetensors", WEIGHT_INDEX, "pytorch_model*.bin"]))


def _check_options(golden: Path | None, save_golden: Path | None, length: int | None) -> None:
    if golden and (save_golden or length):
        raise InputError("--golden brings its own tokens and outputs. Drop --length and --save-golden.")
    if save_golden and Path(save_golden).exists() and not golden_file.is_golden(Path(save_golden)):
        raise InputError(f"{save_golden} exists, and is not a file of golden outputs. Choose another name.")


def _check_memory(model: Model, origin: str) -> None:
    # Weights and gradients in float32, for transformers and for Headway.
    needed, free = 16 * params.count(model.params), psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"verifying the weights of {origin} takes about {needed / 2**30:,.0f} GiB, and {free / 2**30:,.0f} "
            "GiB are free. --shrink checks its architecture with small random weights."
        )
