"""Decoding with a cache.

Each block is one compiled call, so a model compiles once for each kind of block, for the prompt and for a
step, and a block's cache is updated in place. Prompts are padded on the left: all rows then share a slot.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from headway.errors import InputError
from headway.layers import Layer, Rope, Scope, Weights
from headway.layers.block import Stream
from headway.layers.rope import ShortOrLong
from headway.layers.scope import Slots
from headway.models import stack
from headway.models.decoding_weights import LayerWeights, layer_weights, outer_weights
from headway.models.model import Model
from headway.models.sampling import GREEDY, Sampling
from headway.models.stack import Rows, Shared
from headway.sharding import place

MOST_ROWS = 64
MOST_SLOTS = 32_768
# With fewer rows than this, a step's time goes on reading the weights.
FEWEST_ROWS = 4
# Every step attends over the whole cache, so a generous `max_tokens` gets its room only when it needs it.
FIRST_ROOM = 1024


class Decoded(NamedTuple):
    prompt: int
    """Its index among the prompts."""
    token: int
    is_last: bool


def generate(
    model: Model,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    stop_tokens: Collection[int],
    dtype: DTypeLike,
    sampling: Sampling = GREEDY,
) -> list[list[int]]:
    """The reply to each prompt, with the token that stopped it, if one did."""
    replies: list[list[int]] = [[] for _ in prompts]
    for decoded in Decoder(model, weights, dtype).reply(prompts, max_tokens, stop_tokens, sampling):
        replies[decoded.prompt].append(decoded.token)
    return replies


def _batches(lengths: Sequence[int], max_tokens: int) -> Iterator[tuple[list[int], int]]:
    """The indices of prompts that are neighbours in length, and the length to pad them to."""
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    length = max(lengths, default=0)
    while waiting:
        # Another length is compiled anew, which must be worth it.
        if lengths[waiting[0]] < 0.75 * length:
            length = lengths[waiting[0]]
        batches = math.ceil(len(waiting) / max(1, min(MOST_ROWS, MOST_SLOTS // (length + max_tokens))))
        rows = math.ceil(len(waiting) / batches)
        yield waiting[:rows], length
        del waiting[:rows]


class Decoder:
    """The next token's logits for a batch of sequences that grow by one token at a time."""

    def __init__(self, model: Model, weights: Weights, dtype: DTypeLike) -> None:
        self._model, self._dtype = model, jnp.dtype(dtype)
        self._outer = outer_weights(model, weights, self._dtype)
        self._layers = layer_weights(model, weights, self._dtype)
        self._blocks = [_compiled(block, model.ropes) for block in model.blocks]
        # Lengths past which earlier tokens turn differently, so that the cache no longer holds.
        scalings = [rope.scaling for rope in model.ropes]
        self._switches = [each.original_length for each in scalings if isinstance(each, ShortOrLong)]

    def reply(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        stop_tokens: Collection[int],
        sampling: Sampling = GREEDY,
    ) -> Iterator[Decoded]:
        """Each token of each prompt's reply, as soon as it is chosen."""
        _check_prompts(self._model, prompts)
        if max_tokens < 1:
            return
        limit = self._model.length_limit or math.inf
        counters: dict[tuple[int, ...], Iterator[int]] = defaultdict(count)
        repeats = [next(counters[tuple(prompt)]) for prompt in prompts]
        for batch, length in _batches([len(prompt) for prompt in prompts], max_tokens):
            room = {index: min(max_tokens, limit - len(prompts[index])) for index in batch}
            choosers = {index: sampling.chooser(prompts[index], repeats[index]) for index in batch}
            scores = self.start(
                [prompts[index] for index in batch], min(max_tokens, FIRST_ROOM), pad_to=length
            )
            while room:
                tokens = dict.fromkeys(batch, 0)
                for index, logits in zip(batch, np.asarray(scores), strict=True):
                    if index in room:
                        tokens[index] = choosers[index](logits)
                        room[index] -= 1
                        if tokens[index] in stop_tokens or not room[index]:
                            del room[index]
                        yield Decoded(index, tokens[index], index not in room)
                if room:
                    batch = [batch[row] for row in self._narrow([index in room for index in batch])]
                    scores = self.step([tokens[index] for index in batch])

    def start(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, *, pad_to: int = 0
    ) -> Float[Array, "batch vocab"]:
        """Read the prompts, and make room for `max_tokens` steps. More steps cost a second reading."""
        self._sequences = [list(prompt) for prompt in prompts]
        self._steps_left = max_tokens
        length = _rounded(max(pad_to, *map(len, prompts)))
        tokens = np.zeros((len(prompts), length), np.int32)
        self._filled = np.zeros((len(prompts), length + _rounded(max_tokens)), np.int32)
        for row, prompt in enumerate(prompts):
            tokens[row, length - len(prompt) :] = prompt
            self._filled[row, length - len(prompt) : length] = 1
        self._offset = 0
        self._states: list[dict[str, Any]] = [{} for _ in self._model.blocks]
        return self._advance(tokens)

    def step(self, tokens: Sequence[int]) -> Float[Array, "batch vocab"]:
        """Append one token to each sequence."""
        self._steps_left -= 1
        for sequence, token in zip(self._sequences, tokens, strict=True):
            sequence.append(int(token))
        if self._steps_left < 0:
            return self.start(self._sequences, max(map(len, self._sequences)))
        if any(len(sequence) - 1 in self._switches for sequence in self._sequences):
            return self.start(self._sequences, self._steps_left)
        self._filled[:, self._offset] = 1
        return self._advance(np.array(tokens, np.int32)[:, None])

    def _narrow(self, unfinished: Sequence[bool]) -> Sequence[int]:
        """Drop finished sequences once the others fit a much smaller batch. Returns the rows that stay."""
        rows = len(unfinished)
        enough = max(FEWEST_ROWS, 2 ** (sum(unfinished) - 1).bit_length())
        if (
            3 * enough > 2 * rows
            # An accelerator has room for the idle rows, and would only compile again.
            or jax.default_backend() != "cpu"
            or any(np.shape(array)[:1] != (rows,) for array in jax.tree.leaves(self._states))
        ):
            return range(rows)
        kept = sorted(range(rows), key=lambda row: not unfinished[row])[:enough]
        self._sequences, self._filled = [self._sequences[row] for row in kept], self._filled[kept]
        for layer, state in enumerate(self._states):
            self._states[layer] = _take_rows(state, np.array(kept))
        return kept

    def _advance(self, tokens: np.ndarray) -> Array:
        # A copy, as JAX may still be reading it when the next step writes.
        filled = self._filled.copy()
        span = slice(self._offset, self._offset + tokens.shape[1])
        counts = filled.cumsum(axis=1, dtype=np.int32)
        positions = np.maximum(counts[:, span] - 1, 0)
        lengths = np.broadcast_to(counts[:, -1:], tokens.shape)
        slots = Slots(np.int32(self._offset), filled)  # type: ignore[arg-type]
        x, inputs, angles, rows = _begin(
            self._model, self._dtype, self._outer, tokens, lengths, (positions, filled[:, span], slots)
        )
        shared: Shared = {}
        for layer, block in enumerate(self._blocks):
            given = shared | inputs[layer]
            x, added, self._states[layer] = block(
                self._layers[layer], x, given, angles, rows, self._states[layer]
            )
            shared |= added
        self._offset = span.stop
        return _end(self._model, self._outer, x, rows)


def _rounded(length: int) -> int:
    """Up to a multiple of 16, or of a quarter of its power of two: few shapes, and little padding."""
    unit = max(16, 2 ** (length.bit_length() - 3))
    return -(-length // unit) * unit


def _check_prompts(model: Model, prompts: Sequence[Sequence[int]]) -> None:
    for number, prompt in enumerate(prompts, 1):
        if not len(prompt):
            raise InputError(f"Prompt {number} has no tokens. Give it some text.")
        if not 0 <= min(prompt) <= max(prompt) < model.vocab_size:
            raise InputError(
                f"Prompt {number} holds a token outside the model's vocabulary of {model.vocab_size:,}. "
                "Use the model's own tokenizer."
            )
        if model.length_limit and len(prompt) >= model.length_limit:
            raise InputError(
                f"Prompt {number} has {len(prompt):,} tokens, and the model has only "
                f"{model.length_limit:,} positions for a prompt and its reply. Shorten it."
            )


Where = tuple[Rows, Rows, Slots]  # The positions, the segments and the slots.
Angles = list[tuple[Array, Array]]  # For each of the model's ropes.


@jax.jit
def _take_rows(state: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    return jax.tree.map(lambda array: array[rows], state)


@partial(jax.jit, static_argnames=("model", "dtype"))
def _begin(
    model: Model, dtype: DTypeLike, weights: Weights, tokens: Rows, lengths: Rows, where: Where
) -> tuple[Stream, list[Shared], Angles, Where]:
    # Finished rows run on beside the others, perhaps past the last learned position.
    positions = jnp.minimum(where[0], model.length_limit - 1) if model.length_limit else where[0]
    angles = [rope.angles(positions, lengths) for rope in model.ropes]
    x = stack.embed(model, weights, tokens, positions, dtype)
    inputs = stack.layer_inputs(model, weights, tokens, x)
    own = [{name: value[layer] for name, value in inputs.items()} for layer in range(len(model.blocks))]
    return x, own, angles, where


@cache
def _compiled(block: Layer, ropes: tuple[Rope, ...]) -> Callable[..., tuple[Stream, Shared, dict[str, Any]]]:
    """As a static argument, the block would be hashed at each call."""
    return jax.jit(partial(_block, block, ropes), donate_argnames="state")


def _block(
    block: Layer,
    ropes: tuple[Rope, ...],
    weights: LayerWeights,
    x: Stream,
    given: Shared,
    angles: Angles,
    where: Where,
    state: dict[str, Any],
) -> tuple[Stream, Shared, dict[str, Any]]:
    positions, segments, slots = where
    scope = Scope(positions, segments, dict(zip(ropes, angles, strict=True)), slots, dict(state))
    scope.shared |= given
    x = block(weights.own(), x, scope)
    return x, {name: value for name, value in scope.shared.items() if name not in given}, scope.state


@partial(jax.jit, static_argnames="model")
def _end(model: Model, weights: Weights, x: Stream, where: Where) -> Float[Array, "batch vocab"]:
    hidden = model.final_norm(weights, x[:, -1:], Scope(where[0][:, -1:], where[1][:, -1:]))
    # Whole on every process, which each choose the next token.
    return place(stack.logits(model, weights, hidden[:, 0]), None, None)
