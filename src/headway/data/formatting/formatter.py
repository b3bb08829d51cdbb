"""Turns conversations and documents into examples."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from headway import hub
from headway.config.formatting import FormattingSettings
from headway.data.conversation import BadRow, Conversation, Document, Message
from headway.data.formatting import templates, vocabulary
from headway.data.formatting.dialect import QUESTION, REPLY
from headway.data.formatting.layout import Typesetter
from headway.data.formatting.marks import Span, any_of
from headway.data.formatting.rewrites import rewrite, trained_replies
from headway.data.formatting.sandbox import Template
from headway.data.formatting.tokenizer import Mask, Tokenizer, Tokens
from headway.errors import InputError

# Raise this with any change that gives the same input other tokens or another mask.
VERSION = 1
SPECIAL_TEXT = "a message spells out a special token, which is read as that token, as at inference"


@dataclass(frozen=True, slots=True)
class Example:
    tokens: Tokens
    trained: Mask
    """Which tokens are targets. Nothing predicts the first, whatever this says of it."""
    notes: tuple[str, ...] = ()
    """What the user should know about this example. Equal notes are counted together."""


class _Draft(NamedTuple):
    text: str
    trained: list[Span]
    notes: tuple[str, ...]


def token_settings(settings: FormattingSettings) -> dict[str, Any]:
    """The settings that the tokens depend on, as JSON. A template is known by its text, not its path."""
    values = settings.model_dump(mode="json", include=set(FormattingSettings.model_fields))
    del values["initialize_chat_tokens"]
    if settings.chat_template is not None:
        text = templates.read_template(settings.chat_template)
        values["chat_template"] = hashlib.sha256(text.encode()).hexdigest()
    return values


def fingerprint(tokenizer: hub.Source, settings: FormattingSettings) -> str:
    """Changes with anything that changes the examples, and is known without loading the tokenizer."""
    facts = token_settings(settings)
    facts["tokenizer"] = [VERSION, vocabulary.identify(tokenizer), hub.stop_tokens(tokenizer)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class Formatter:
    def __init__(self, tokenizer: hub.Source, settings: FormattingSettings) -> None:
        self._settings = settings
        self._model = tokenizer.name
        self._tokenizer = Tokenizer(tokenizer)
        self._special_text = re.compile(any_of(self._tokenizer.special))
        self.text_stop_tokens = tuple(dict.fromkeys([self._tokenizer.end_token, *hub.stop_tokens(tokenizer)]))
        """The tokens that the model itself says end a text."""
        self.has_template = settings.chat_template is not None or bool(self._tokenizer.templates)
        """False for a base model that gets the default template."""
        # Documents need no template, so the model's own is examined only when it is first used.
        if settings.chat_template is not None or settings.template_args:
            read = self._typesetter.dialect.template.variables
            templates.check_arguments(settings.template_args, read, self._origin)

    @cached_property
    def chat_template(self) -> str:
        if self._settings.chat_template is not None:
            return templates.read_template(self._settings.chat_template)
        if self._tokenizer.templates:
            return templates.own_template(self._tokenizer.templates, self._model)
        return templates.default_template(start_token=self._tokenizer.start_token is not None)

    def encode(self, item: Conversation | Document) -> list[Example]:
        (result,) = self.encode_batch([item])
        if isinstance(result, BadRow):
            raise result
        return result

    def encode_batch(self, items: Sequence[Conversation | Document]) -> list[list[Example] | BadRow]:
        """Each item's examples, or the reason why it has none."""
        results: list[Any] = [[] for _ in items]
        documents: dict[int, Document] = {}
        drafts: list[tuple[int, _Draft]] = []
        for number, item in enumerate(items):
            try:
                if isinstance(item, Document):
                    _check_unicode(item.text)
                    documents[number] = item
                else:
                    drafts += [(number, draft) for draft in self._draft(item)]
            except BadRow as error:
                results[number] = error
        for number, tokens in zip(
            documents, self._tokenizer.encode_documents(list(documents.values())), strict=True
        ):
            results[number].append(Example(tokens, np.ones(len(tokens), bool)))
        encoded = self._tokenizer.encode_spans([d.text for _, d in drafts], [d.trained for _, d in drafts])
        for (number, draft), (tokens, trained) in zip(drafts, encoded, strict=True):
            results[number].append(Example(tokens, trained, draft.notes))
        return results

    def prompt(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]] = ()) -> list[int]:
        """The tokens after which the model replies."""
        with _as_a_prompt():
            conversation, _ = rewrite(Conversation(tuple(messages), tuple(tools)), self._settings)
            text = self._typesetter.prompt(conversation)
            _check_unicode(text)
        return self._tokenizer.encode(text)

    def text_prompt(self, text: str) -> list[int]:
        """The tokens of a text for the model to continue, with no template."""
        with _as_a_prompt():
            _check_unicode(text)
        (tokens,) = self._tokenizer.encode_documents([Document(text, last=False)])
        # With nothing to continue, the model starts a new document.
        return tokens.tolist() or [self._tokenizer.end_token]

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of these tokens, special ones included."""
        return self._tokenizer.decode(tokens)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens at which generation stops: the template's ends of a turn, and the model's own."""
        ends = [self._tokenizer.encode(stop) for stop in sorted(self._typesetter.turns.stops)]
        return tuple(dict.fromkeys([*(end[0] for end in ends if len(end) == 1), *self.text_stop_tokens]))

    @cached_property
    def notices(self) -> list[str]:
        """What the user should know about the template, before training on conversations."""
        notices = []
        turns, end_token = self._typesetter.turns, self.decode([self._tokenizer.end_token])
        if not self.has_template:
            notices.append(
                f"{self._model} has no chat template, so the default is used: turns headed `### User` and "
                f"`### Assistant`, and {end_token} after each reply. data.chat_template sets another."
            )
        if turns.end is None:
            notices.append(
                f"The chat template ends replies with no marker, so {end_token} ends the last one."
            )
        elif len(self._tokenizer.encode(turns.end)) > 1:
            notices.append(
                f"The chat template ends replies with {turns.end}, which is not one token of {self._model}, "
                "so generation will not stop there unless it is given that text as a stop string. "
                "A template that ends replies with {{ eos_token }} avoids this."
            )
        if turns.prompt_only.strip():
            notices.append(
                f"At inference the chat template puts {turns.prompt_only!r} before a reply, but it leaves that "
                "out of a finished one, so the examples lack it. data.template_args may change this."
            )
        return notices

    @property
    def _origin(self) -> str:
        own = f"the chat template of {self._model}" if self.has_template else "the default chat template"
        return self._settings.chat_template or own

    @cached_property
    def _typesetter(self) -> Typesetter:
        typesetter = Typesetter(
            Template(self.chat_template, self._origin),
            variables={**self._tokenizer.named_tokens, **self._settings.template_args},
            added_tokens=self._tokenizer.markers(self.chat_template),
            stops={self.decode([token]) for token in self.text_stop_tokens if token >= 0},
            end_token=self.decode([self._tokenizer.end_token]),
        )
        try:
            typesetter.lay_out(Conversation((QUESTION, REPLY)))
        except BadRow as error:
            raise InputError(f"With one question and one reply, {self._origin} fails: {error}") from error
        return typesetter

    def _draft(self, conversation: Conversation) -> list[_Draft]:
        conversation, notes = rewrite(conversation, self._settings)
        if self._spells_special_token(conversation):
            notes += (SPECIAL_TEXT,)
        replies = trained_replies(conversation, self._settings.train_on)
        if not (self._settings.split_replies and replies):
            return [self._draft_one(conversation, replies, notes)]
        messages, tools = conversation.messages, conversation.tools
        return [
            self._draft_one(Conversation(messages[: index + 1], tools), [index], notes) for index in replies
        ]

    def _spells_special_token(self, conversation: Conversation) -> bool:
        for message in conversation.messages:
            if found := self._special_text.search(message.content + (message.reasoning or "")):
                if self._tokenizer.escapes_special_text:
                    raise BadRow(
                        f"a message spells out {found[0]}, which would be trained as that token, though "
                        f"{self._model} reads it as plain text at inference. Remove it."
                    )
                return True
        return False

    def _draft_one(self, conversation: Conversation, replies: list[int], notes: tuple[str, ...]) -> _Draft:
        layout = self._typesetter.lay_out(conversation)
        _check_unicode(layout.text)
        if self._settings.train_on == "all":
            # All that lies between the messages of weight 0.
            spans = [*layout.replies, *layout.others]
            edges = sorted(
                edge for index, span in spans if not conversation.messages[index].trained for edge in span
            )
            trained = [
                Span(*pair) for pair in zip([0, *edges[1::2]], [*edges[::2], len(layout.text)], strict=True)
            ]
        else:
            trained = [span for index, span in layout.replies if index in replies]
        # With an example for each reply, no reasoning goes untrained.
        return _Draft(layout.text, trained, notes if self._settings.split_replies else notes + layout.notes)


@contextmanager
def _as_a_prompt() -> Iterator[None]:
    """What would be a bad row in a file ends a request."""
    try:
        yield
    except BadRow as error:
        raise InputError(f"The prompt cannot be used: {error}") from error


def _check_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):04x}"
        raise BadRow(f"the text holds {half}, which is half of a character. Mend or remove it.") from error
