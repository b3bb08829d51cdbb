"""Lists of messages, as OpenAI, ShareGPT, Anthropic and Gemini write them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from headway.config.reading import ReadingSettings
from headway.data.conversation import BadRow, Message, Role, ToolCall
from headway.data.reading.columns import parse_column
from headway.data.reading.parsing import unpack, without_nulls
from headway.data.reading.tools import read_tool_calls
from headway.data.reading.values import (
    as_json,
    as_text,
    is_empty,
    kind_of,
    plain_keys,
    plain_name,
    quote,
    quote_all,
)

CALL_ROLES = ("function_call", "tool_call")
ROLES: dict[str, Role] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "chat_gpt", "model", *CALL_ROLES], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "parts", "text", "message")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")
TEXT_PARTS = ("text", "input_text", "output_text")
# In Gemini's parts, which have no type, any other key names the kind of part.
UNTYPED_TEXT_KEYS = ("text", "thought", "thought_signature")
WEIGHTS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
OBJECTS = re.compile(r"\s*\[\s*\{")
SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)


@dataclass(slots=True)
class _Content:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """The keys of its parts that nothing read."""


class MessageReader:
    def __init__(self, settings: ReadingSettings, notes: Counter[str]) -> None:
        self.roles = ROLES | {plain_name(name): role for name, role in settings.roles.items()}
        self.notes = notes
        columns = settings.columns
        # In a table with one message a row, the reasoning column belongs to that message.
        mapped = {"role": columns.role, "content": columns.content}
        mapped["reasoning_content"] = columns.reasoning if columns.conversation else None
        self.mapped = {key: parse_column(text) for key, text in mapped.items() if text}

    def read_list(self, value: Any, label: str) -> list[Message]:
        items = [] if is_empty(value) else unpack(value, label)
        if isinstance(items, dict):
            items = _transposed(items)
        if not isinstance(items, list) or not items:
            found = "empty" if is_empty(items) else kind_of(items)
            raise BadRow(
                f"{label} is {found}. It should be a list of messages, each with a role and content."
            )
        if isinstance(items[0], dict) and items[0].get("tool_calls", ()) is None:
            # Even the opening message has this key, so a table has filled it in, and the calls' arguments too.
            items = [_without_null_arguments(item) for item in items]
        messages = []
        for number, item in enumerate(items, 1):
            try:
                messages += self.read(unpack(item, "it") if _opens_object(item) else item)
            except BadRow as fault:
                raise BadRow(f"in message {number}, {fault}") from None
        return messages

    def read(self, item: Any) -> list[Message]:
        """One message, after the tool results that it carries as parts."""
        if not isinstance(item, dict):
            raise BadRow(f"{kind_of(item)} stands for a message. Write an object with a role and content.")
        if len(item) == 2 and not self.mapped and (message := self._simple(item)):
            return [message]
        keys = plain_keys(item)
        values = {key: column.value(item, self.notes) for key, column in self.mapped.items()}
        for column in self.mapped.values():
            keys = {key: value for key, value in keys.items() if key not in column.names}
        keys |= values
        name = self._role_name(_take(keys, ROLE_KEYS), item)
        role, given = self.roles[name], _take(keys, CONTENT_KEYS)
        content = _Content(calls=read_tool_calls(given)) if name in CALL_ROLES else _content(given, role)
        if keys:
            content.calls += read_tool_calls(_take(keys, ("tool_calls", "function_call")))
            content.reasoning += _optional(_take(keys, REASONING_KEYS), "the reasoning") or ""
        message = Message(
            role,
            content.text,
            content.reasoning or None,
            tuple(content.calls),
            _optional(keys.pop("tool_call_id", None), "the tool call's id"),
            _optional(keys.pop("name", None), "the name"),
            _is_trained(_take(keys, WEIGHT_KEYS)),
        )
        _check(message, given, item)
        self._note_ignored(_filled(keys) + content.ignored)
        return content.results if content.results and not content.text else [*content.results, message]

    def cell_text(self, value: Any, label: str) -> str:
        """A prompt or a reply that is not a list of messages: text, or parts."""
        is_parts = isinstance(value, list) and all(map(_is_part, value))
        return self._text(value) if is_parts else as_text(value, label)

    def system_text(self, value: Any) -> str:
        """A system message that stands beside the list: text, parts, or a whole message."""
        if isinstance(value, list) and len(value) == 1 and _is_message(value[0]):
            [value] = value
        if isinstance(value, dict):
            value = _take(plain_keys(value), CONTENT_KEYS) or value
        return self._text(value)

    def _text(self, value: Any) -> str:
        content = _content(value, "user")
        self._note_ignored(content.ignored)
        return content.text

    def _note_ignored(self, keys: list[str]) -> None:
        if keys:
            self.notes[f"Messages with keys that were ignored ({quote_all(dict.fromkeys(keys))})"] += 1

    def _simple(self, item: dict[str, Any]) -> Message | None:
        """A short cut, five times as fast, for a message that is only a role and some text."""
        name, text = item.get("role") or item.get("from"), item.get("content") or item.get("value")
        if isinstance(name, str) and isinstance(text, str) and name in self.roles and name not in CALL_ROLES:
            return None if text.isspace() or not text else Message(self.roles[name], text)
        return None

    def _role_name(self, given: Any, item: dict[str, Any]) -> str:
        if is_empty(given):
            raise BadRow(
                f"the role is missing (the keys are {quote_all(item)}). "
                "Fill it in, or name its key with data.columns.role."
            )
        spelled = as_text(given, "the role")
        if (name := plain_name(spelled[:100])) not in self.roles:
            raise BadRow(
                f"the role {quote(spelled)} is unknown. "
                "Use system, user, assistant or tool, or map it with data.roles."
            )
        return name


def holds_messages(value: Any) -> bool:
    """Whether a cell that may be text is a list of messages, or the JSON of one."""
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        if not OBJECTS.match(text):
            return False
        try:
            value = unpack(text, "")
        except BadRow:
            # A list that a spreadsheet cut short must be refused, and not trained on as text.
            return SPEAKER.search(text) is not None
        return isinstance(value, list) and bool(value) and all(map(_is_message, value))
    return any(map(_is_message, value if isinstance(value, list) else [value]))


def _is_message(item: Any) -> bool:
    keys = set(map(plain_name, item)) if isinstance(item, dict) else set()
    return not keys.isdisjoint(ROLE_KEYS) and not keys.isdisjoint((*CONTENT_KEYS, "tool_calls"))


def _opens_object(item: Any) -> bool:
    return isinstance(item, str | bytes) and item[:1] in ("{", b"{")


def _without_null_arguments(item: Any) -> Any:
    return {**item, "tool_calls": without_nulls(item.get("tool_calls"))} if isinstance(item, dict) else item


def _transposed(members: dict[str, Any]) -> list[dict[str, Any]]:
    """`datasets` stores a sequence of objects as an object of lists."""
    lists = list(members.values())
    if lists and all(isinstance(items, list) and len(items) == len(lists[0]) for items in lists):
        return [dict(zip(members, items, strict=True)) for items in zip(*lists, strict=True)]
    return [members]


def _take(keys: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Removes the first of these keys that has a value, or else returns an empty one."""
    empty = None
    for name in names:
        if name in keys:
            if not is_empty(value := keys.pop(name)):
                return value
            empty = value if isinstance(value, str | bytes) else empty
    return empty


def _filled(keys: dict[str, Any]) -> list[str]:
    return [key for key, value in keys.items() if not is_empty(value)]


def _optional(value: Any, label: str) -> str | None:
    return None if is_empty(value) else as_text(value, label)


def _is_trained(weight: Any) -> bool:
    if is_empty(weight):
        return True
    trained = WEIGHTS.get(as_text(weight, "the weight").strip().lower())
    if trained is None:
        raise BadRow(f"the weight is {quote(weight)}. Use 1 to train on a message, or 0 to leave it out.")
    return trained


def _content(value: Any, role: Role) -> _Content:
    if not isinstance(value, list | dict):
        return _Content("" if value is None else as_text(value, "the content"))
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and not any(_is_part(part) for part in parts):
        return _Content(as_json(value, "the tool's result"))
    content = _Content()
    for part in parts:
        if isinstance(part, dict):
            _add_part(content, plain_keys(part))
        else:
            content.text += as_text(part, "a part of the content")
    return content


def _is_part(part: Any) -> bool:
    """A tool's result may be any JSON, and may have a "type" of its own."""
    kind = part.get("type") if isinstance(part, dict) else None
    return (kind in TEXT_PARTS and "text" in part) or kind in ("image", "image_url", "input_image")


def _add_part(content: _Content, part: dict[str, Any]) -> None:
    implied = next((key for key in _filled(part) if key not in UNTYPED_TEXT_KEYS), "text")
    kind = plain_name(str(part.pop("type", implied)))
    if not _is_trained(_take(part, WEIGHT_KEYS)):
        raise BadRow("a part of the content has a weight of its own. Only a whole message can have one.")
    if kind in ("thinking", "reasoning") or part.pop("thought", False) is True:
        content.reasoning += as_text(_take(part, ("thinking", "reasoning", "text")), "a part's reasoning")
    elif kind in TEXT_PARTS:
        content.text += as_text(_take(part, ("text", "content", "value")), "a part's text")
    elif kind in ("tool_use", *CALL_ROLES):
        content.calls += read_tool_calls(part.get(kind, part))
        part = {"text": part.get("text")}
    elif kind in ("tool_result", "function_response"):
        result = plain_keys(part.pop(kind)) if isinstance(part.get(kind), dict) else part
        answer = _content(_take(result, ("content", "response", "result", "output")), "tool")
        call_id = _optional(_take(result, ("tool_use_id", "id")), "the tool call's id")
        name = _optional(result.pop("name", None), "the tool's name")
        content.results.append(Message("tool", answer.text, tool_call_id=call_id, name=name))
        content.ignored += answer.ignored + _filled(result)
    else:
        raise BadRow(
            f"the content has a part of type {quote(kind)}, and only text can be trained on. "
            "Remove it; or, to train on an object as JSON, store it as a string."
        )
    if "text" in (unread := _filled(part)):
        raise BadRow(f'a part of the content has both {quote(kind)} and "text". Give each a part of its own.')
    content.ignored += unread


def _check(message: Message, given: Any, item: dict[str, Any]) -> None:
    if message.role != "assistant" and (message.tool_calls or message.reasoning):
        raise BadRow(f"the {message.role} has tool calls or reasoning. Only the assistant may have them.")
    if message.tool_calls or message.reasoning:
        return
    if given is None and not any(plain_name(key) in CONTENT_KEYS for key in item):
        raise BadRow(
            f"the content is missing (the keys are {quote_all(item)}). "
            "Fill it in, or name its key with data.columns.content."
        )
    if message.role == "assistant" and message.trained and is_empty(message.content):
        raise BadRow(
            "the reply is empty, and would teach the model to say nothing. Fill it in, or remove it."
        )
    if given is None and message.role in ("user", "system"):
        raise BadRow(f"the {message.role}'s content is null. Fill it in, or remove the message.")
