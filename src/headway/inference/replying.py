"""From prompts to the text of their replies."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from headway.config.reading import ReadingSettings
from headway.data import Formatter
from headway.data.accounting import tell_notes
from headway.data.conversation import BadRow, Message
from headway.data.reading.messages import MessageReader
from headway.errors import InputError, Tell
from headway.inference.results import Reply
from headway.layers import Weights
from headway.models import Decoder, Model, Sampling
from headway.models.decoding import MOST_ROWS, Decoded
from headway.sharding.mesh import in_auto_mode
from headway.step.objective import true_precision

Prompt = str | Sequence[Mapping[str, Any]]
Decode = Callable[[Iterable[int]], str]

UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def sampling_of(temperature: float | None, top_p: float | None, seed: int | None, tell: Tell) -> Sampling:
    if temperature is None:
        temperature = 0.0 if top_p is None else 1.0
    sampling = Sampling(temperature, 1.0 if top_p is None else top_p, seed)
    if not temperature and (top_p is not None or seed is not None):
        tell("The reply is greedy, so top-p and the seed change nothing. Give a temperature to sample.")
    return sampling


def messages_of(prompt: Prompt, settings: ReadingSettings, tell: Tell) -> list[Message]:
    messages = [Message("user", prompt)] if isinstance(prompt, str) else _read_chat(prompt, tell)
    if settings.system_prompt and messages[0].role != "system":
        messages.insert(0, Message("system", settings.system_prompt))
    return messages


def _read_chat(chat: Sequence[Mapping[str, Any]], tell: Tell) -> list[Message]:
    notes: Counter[str] = Counter()
    reader, messages = MessageReader(ReadingSettings(), notes), []
    for number, item in enumerate(chat, 1):
        try:
            messages += [Message("assistant", "")] if _is_blank_reply(item) else reader.read(item)
        except BadRow as fault:
            raise InputError(f"The prompt cannot be used: in message {number}, {fault}") from None
    if not messages or messages[-1].role == "assistant":
        raise InputError("The chat has nothing to reply to. End it with a message of the user or of a tool.")
    tell_notes("The prompt", notes, tell)
    return messages


def _is_blank_reply(item: Any) -> bool:
    """Data may not hold one, but a model can give one."""
    match item:
        case {"role": "assistant", "content": str(text), **others}:
            return not text.strip() and not others
    return False


def pieces_of_text(tokens: Iterable[int], decode: Decode) -> Iterator[str]:
    """The tokens' text, each piece as soon as its last character is whole."""
    # A token's text may depend on the one before: some tokenizers drop the space that opens a text.
    before: list[int] = []
    held: list[int] = []
    piece = ""
    for token in tokens:
        held.append(token)
        piece = decode(before + held)[len(decode(before)) :]
        if piece and not piece.endswith(UNFINISHED_CHARACTER):
            yield piece
            before, held, piece = held, [], ""
    if piece:
        yield piece


class Stream(Iterator[str]):
    """A reply's text, piece by piece."""

    def __init__(self, tokens: Iterable[int], decode: Decode, stops: Collection[int]) -> None:
        self._stops = stops
        self._tokens: list[int] = []
        self._text = ""
        self._pieces = pieces_of_text(self._until_stop(tokens), decode)

    def __next__(self) -> str:
        piece = next(self._pieces)
        self._text += piece
        return piece

    @property
    def reply(self) -> Reply:
        """The whole reply. Asking for it writes what is left."""
        self._text += "".join(self._pieces)
        return Reply(self._text, self._tokens, bool(self._tokens) and self._tokens[-1] in self._stops)

    def _until_stop(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            self._tokens.append(token)
            if token not in self._stops:
                yield token


class Replier:
    def __init__(
        self,
        model: Model,
        weights: Callable[[], Weights],
        mesh: Mesh,
        dtype: DTypeLike,
        formatter: Formatter,
        stops: Collection[int],
    ) -> None:
        self._model, self._weights, self._mesh, self._dtype = model, weights, in_auto_mode(mesh), dtype
        self._decode, self._stops = formatter.decode, stops

    def stream(self, prompt: list[int], max_tokens: int, sampling: Sampling) -> Stream:
        tokens = (decoded.token for decoded in self._tokens([prompt], max_tokens, sampling))
        return Stream(tokens, self._decode, self._stops)

    def replies(
        self, prompts: Sequence[list[int]], max_tokens: int, sampling: Sampling, tell: Tell | None = None
    ) -> list[Reply]:
        replies: list[list[int]] = [[] for _ in prompts]
        done = 0
        for decoded in self._tokens(prompts, max_tokens, sampling):
            replies[decoded.prompt].append(decoded.token)
            done += decoded.is_last
            if tell and decoded.is_last and done % MOST_ROWS == 0:
                tell(f"Replied to {done:,} of {len(prompts):,} examples.")
        return [Stream(tokens, self._decode, self._stops).reply for tokens in replies]

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._model, self._weights(), self._dtype)

    def _tokens(self, prompts: Sequence[list[int]], max_tokens: int, sampling: Sampling) -> Iterator[Decoded]:
        tokens = None
        while True:
            # Entered for each token, so that the caller's own code between two tokens runs outside it.
            with jax.set_mesh(self._mesh), true_precision(self._dtype):
                if tokens is None:
                    # The copy shares the weights, and has a cache of its own: two streams may be open.
                    tokens = copy(self._decoder).reply(prompts, max_tokens, self._stops, sampling)
                decoded = next(tokens, None)
            if decoded is None:
                return
            yield decoded
