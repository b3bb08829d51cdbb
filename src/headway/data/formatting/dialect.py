"""Hands a conversation to a template in the form that it reads, which is found by trying each."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from headway.data.conversation import Conversation, Message, ToolCall
from headway.data.formatting.sandbox import RejectedError, Template

# As in transformers, `reasoning_content` goes with `thinking`. No field at all means a part of the content.
REASONING_FIELDS = [("reasoning_content", "thinking"), ("reasoning",), ("thought",), ()]

# Probes, from whose text a template is learned. They are digits, which survive a template that changes case.
QUESTION = Message("user", "86420001")
REPLY = Message("assistant", "86420002")
# Nine letters are the one form of id that every known template accepts.
CALL = Message("assistant", "", tool_calls=(ToolCall("probe", {"key": "ProbeValue"}, "ProbeCall"),))
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "Probes.", "parameters": _PARAMETERS},
}


@dataclass(frozen=True)
class Dialect:
    template: Template
    variables: Mapping[str, Any]
    content_as_parts: bool = False
    arguments_as_json: bool = False
    reasoning_fields: tuple[str, ...] = REASONING_FIELDS[0]

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """The template's text. With `prompt`, it ends where the model starts to reply."""
        return self.template.render(
            {
                "documents": None,
                **self.variables,
                "messages": [self._fields(message) for message in conversation.messages],
                "tools": list(conversation.tools) or None,
                "add_generation_prompt": prompt,
            }
        )

    def attempt(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """The text, which is empty if the template rejects the conversation."""
        try:
            return self.render(conversation, prompt=prompt)
        except RejectedError:
            return ""

    def _fields(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if self.content_as_parts or (message.reasoning and not self.reasoning_fields):
            fields["content"] = [{"type": "text", "text": message.content}]
        if message.reasoning and self.reasoning_fields:
            fields.update(dict.fromkeys(self.reasoning_fields, message.reasoning))
        elif message.reasoning:
            fields["content"].insert(0, {"type": "thinking", "thinking": message.reasoning})
        if message.tool_calls:
            fields["tool_calls"] = [self._call_fields(call) for call in message.tool_calls]
        if message.tool_call_id is not None:
            fields["tool_call_id"] = message.tool_call_id
        if message.name is not None:
            fields["name"] = message.name
        return fields

    def _call_fields(self, call: ToolCall) -> dict[str, Any]:
        arguments = (
            json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_json else call.arguments
        )
        identity = {} if call.id is None else {"id": call.id}
        return {**identity, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def learn_dialect(template: Template, variables: Mapping[str, Any]) -> Dialect:
    dialect = Dialect(template, variables)
    as_parts = replace(dialect, content_as_parts=True)
    if not _writes(dialect, REPLY, REPLY.content) and _writes(as_parts, REPLY, REPLY.content):
        dialect = as_parts
    as_json = replace(dialect, arguments_as_json=True)
    if not _writes(dialect, CALL, "ProbeValue") and _writes(as_json, CALL, "ProbeValue"):
        dialect = as_json
    for fields in REASONING_FIELDS:
        candidate = replace(dialect, reasoning_fields=fields)
        # Some templates show reasoning only before a tool call.
        if any(
            _writes(candidate, replace(reply, reasoning="ProbeIdea"), "ProbeIdea") for reply in (REPLY, CALL)
        ):
            return candidate
    return dialect


def _writes(dialect: Dialect, reply: Message, word: str) -> bool:
    """Whether the word reaches the text, other than in a structure that the template printed unread."""
    text = dialect.attempt(Conversation((QUESTION, reply), (TOOL,) if reply.tool_calls else ()))
    return word in text and f"': '{word}'" not in text and '"type": "thinking"' not in text
