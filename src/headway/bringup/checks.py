"""The comparisons that `model verify` makes, all in float32."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from headway import hf, hub, models
from headway.bringup.golden import Golden, sample
from headway.bringup.subject import Subject
from headway.hf.layout import Piece, match, open_tensors, own_name
from headway.hf.tensor_file import regions
from headway.layers.rope import Dynamic
from headway.models import Model

MOST_KL = 1e-6
# Of a tensor, relative to the largest magnitude in the reference's.
TOLERANCE = 1e-4
DECODED_TOKENS = 4


@dataclass(frozen=True)
class Check:
    name: str
    # None where it could not be made.
    passed: bool | None
    detail: str
    # The module or tensor at which it first fails.
    place: str | None = None
    figures: Mapping[str, float] = field(default_factory=dict)


def layers(model: Model, outputs: Mapping[str, np.ndarray], golden: Golden) -> Check:
    if not golden.outputs:
        return Check("layers", None, "the reference has no layer outputs")
    shared = [name for name in outputs if name in golden.outputs]
    if not any(block_of(model, name) is not None for name in shared):
        example = max(golden.outputs, key=lambda name: name.count("."))
        detail = f"the family calls its blocks {model.blocks_name}.N, and the reference has {example}"
        return Check("layers", False, detail, model.blocks_name)
    pairs = ((name, outputs[name][golden.positions], golden.outputs[name]) for name in shared)
    return _first_difference("layers", pairs, golden.positions)


def logits(ours: np.ndarray, theirs: np.ndarray, head_name: str) -> Check:
    if ours.shape != theirs.shape:
        detail = f"there are {ours.shape[1]:,} for each token, and the reference has {theirs.shape[1]:,}"
        return Check("logits", False, detail, head_name)
    kl = float(np.max([_divergence(*rows) for rows in zip(theirs, ours, strict=True)]))
    difference = float(np.abs(ours - theirs.astype(np.float32)).max())
    agreement = float(np.mean(ours.argmax(-1) == theirs.argmax(-1)))
    error = _error(ours, theirs)
    passed = kl <= MOST_KL and error <= TOLERANCE
    detail = f"largest KL {kl:.1e}, largest difference {difference:.1e}, top-1 agreement {agreement:.1%}"
    figures = {"max_kl": kl, "max_error": error, "max_difference": difference, "top1_agreement": agreement}
    return Check("logits", passed, detail, None if passed else head_name, figures)


def gradients(subject: Subject, golden: Golden) -> Check:
    if not golden.gradients:
        return Check("gradients", None, "the reference has no gradients")
    model, described, ours = subject.model, subject.model.params, subject.gradients(golden.targets)
    theirs = {own_name(model, name): values for name, values in golden.gradients.items()}
    layout = match(model, theirs)
    if layout.left_over:
        name = layout.left_over[0]
        return Check("gradients", False, f"the reference has one for {name}, which the family lacks", name)
    pieces = defaultdict(list)
    for piece in layout.pieces:
        if piece.name in theirs:
            pieces[piece.name].append(piece)
    if not pieces:
        return Check("gradients", None, "the reference has no gradient of a tensor that is trained")
    # Some gradients are zero but for rounding, as a key's bias has without RoPE.
    floor = 1e-2 * float(np.median([_largest(theirs[name]) for name in pieces]))
    errors = {}
    for name, parts in pieces.items():
        tensor = _assemble(ours, parts) * described[parts[0].param].trainable
        errors[name] = _error(sample(tensor, theirs[name].size), theirs[name].reshape(-1), floor)
    figures = {"max_error": max(errors.values())}
    if not (failed := [name for name, error in errors.items() if error > TOLERANCE]):
        detail = f"{len(errors):,} tensors, largest error {figures['max_error']:.1e}"
        return Check("gradients", True, detail, None, figures)
    # Gradients flow from the last block to the first, so a fault shows in its own block and all before.
    name = max(
        failed, key=lambda name: (-1 if (block := block_of(model, name)) is None else block, errors[name])
    )
    detail = f"{len(failed):,} of {len(errors):,} tensors differ; going backward, first {name}, by {errors[name]:.1e}"
    return Check("gradients", False, detail, name, figures)


def packing(subject: Subject) -> Check:
    """Two examples and some padding in one row, against each in a row of its own."""
    length = len(subject.tokens)
    examples = np.split(subject.tokens[: length - length // 20], [max(1, length // 3)])
    packed, apart = subject.outputs(*examples), [subject.outputs(example) for example in examples]
    used = sum(map(len, examples))

    def joined(name: str) -> np.ndarray:
        return np.concatenate([each[name][: len(it)] for each, it in zip(apart, examples, strict=True)])

    pairs = ((name, output[:used], joined(name)) for name, output in packed.items())
    return _first_difference("packing", pairs, np.arange(used))


def decoding(subject: Subject) -> Check:
    """Two prompts of unequal length, continued through the cache, against the plain forward pass."""
    scalings = [rope.scaling for rope in subject.model.ropes]
    # Past this length a cache keeps keys that an older RoPE base rotated, here as in transformers.
    exact = min([len(subject.tokens), *(it.original_length for it in scalings if isinstance(it, Dynamic))])
    steps = min(DECODED_TOKENS, exact - 1)
    sequences = [subject.tokens[:exact], subject.tokens[-max(steps + 1, exact // 3) :]]
    decoder = models.Decoder(subject.model, subject.weights, jnp.float32)
    scores = decoder.start([sequence[:-steps].tolist() for sequence in sequences], steps)
    for step in range(-steps, 0):
        scores = decoder.step([sequence[step] for sequence in sequences])
    expected = [subject.logits(subject.outputs(each), np.array([len(each) - 1])) for each in sequences]
    error = _error(np.asarray(scores), np.concatenate(expected))
    detail = f"{steps} steps after prompts of {' and '.join(str(len(it) - steps) for it in sequences)} tokens"
    return Check("decoding", error <= TOLERANCE, f"{detail}, error {error:.1e}", None, {"max_error": error})


def export(subject: Subject, source: hub.Source, to: Path) -> Check:
    """What was loaded and written out again must be the source, bit for bit."""
    model = subject.model
    hf.export(subject.weights, model, source, to)
    written = hub.resolve(to)
    if models.describe(hub.read_config(written), "the export") != model:
        return Check("export", False, "its config describes another model", "config.json")
    before, after = open_tensors(source, model), open_tensors(written, model)
    for name in {**before, **after}:
        old, new = before.get(name), after.get(name)
        if not old or not new or (old.name, old.shape, old.dtype) != (new.name, new.shape, new.dtype):
            return Check("export", False, f"{name} lost its name, its shape or its type", name)
        for region in regions(old.shape):
            if old.read(region).astype(old.dtype).tobytes() != new.read(region).tobytes():
                return Check("export", False, f"{name} came back with other values", name)
    return Check("export", True, f"{len(before):,} tensors came back bit for bit")


def block_of(model: Model, name: str) -> int | None:
    found = re.match(rf"{re.escape(model.blocks_name)}\.(\d+)", name)
    return int(found[1]) if found else None


def _first_difference(
    check: str, pairs: Iterable[tuple[str, np.ndarray, np.ndarray]], positions: np.ndarray
) -> Check:
    errors = []
    for name, ours, theirs in pairs:
        if ours.shape != theirs.shape:
            return Check(check, False, f"{name} gives {list(ours.shape)}, not {list(theirs.shape)}", name)
        errors.append(_error(ours, theirs))
        if errors[-1] > TOLERANCE:
            largest = _largest(theirs)
            wrong = positions[[_error(*rows, largest) > TOLERANCE for rows in zip(ours, theirs, strict=True)]]
            where = f"at {len(wrong):,} of {len(positions):,} positions, from position {wrong[0]:,}"
            detail = f"{name} differs by {errors[-1]:.1e}, {where}"
            return Check(check, False, detail, name, {"max_error": errors[-1]})
    detail = f"{len(errors):,} outputs, largest error {max(errors):.1e}"
    return Check(check, True, detail, None, {"max_error": max(errors)})


def _assemble(tree: Mapping[str, np.ndarray], pieces: list[Piece]) -> np.ndarray:
    tensor = np.zeros(pieces[0].tensor_shape, np.float32)
    for piece in pieces:
        whole = piece.locate(slice(0, size) for size in piece.shape)
        tensor[whole] = piece.turn(tree[piece.param][piece.index])
    return tensor


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values.astype(np.float32, copy=False)).max(initial=0))


def _error(ours: np.ndarray, theirs: np.ndarray, floor: float = 0.0) -> float:
    """The largest difference over the reference's largest magnitude. NaN counts as infinite."""
    if ours.shape != theirs.shape:
        return np.inf
    error = _largest(ours - theirs.astype(np.float32, copy=False)) / max(_largest(theirs), floor, 1e-30)
    return np.inf if np.isnan(error) else error


def _divergence(theirs: np.ndarray, ours: np.ndarray) -> float:
    def log_probabilities(scores: np.ndarray) -> np.ndarray:
        shifted = scores.astype(np.float64) - float(scores.max())
        return shifted - np.log(np.exp(shifted).sum())

    expected, found = log_probabilities(theirs), log_probabilities(ours)
    return float(np.exp(expected) @ (expected - found))
