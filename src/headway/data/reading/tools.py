"""Tool definitions and tool calls, from the spellings of the common chat interfaces."""

import json
from typing import Any

from headway.data.conversation import BadRow, ToolCall
from headway.data.reading.parsing import unpack, without_nulls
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

# In a JSON Schema these may truly be null. Any other null shows that a table has filled the schema.
NULLABLE = ("default", "const")
ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
CALL_KEYS = ("name", "type", "function", "index")


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    label = "the tool definitions"
    # Gemini lists its functions inside one tool.
    groups = (
        tool.get("functionDeclarations") or tool.get("function_declarations") or [tool]
        for tool in _objects(value, label)
    )
    return tuple(_definition(tool) for group in groups for tool in _objects(group, label))


def read_tool_calls(value: Any) -> list[ToolCall]:
    return [_call(call) for call in _objects(value, "the tool calls")]


def _objects(value: Any, label: str) -> list[dict[str, Any]]:
    value = None if is_empty(value) else unpack(value, label)
    items = [unpack(item, label) for item in (value if isinstance(value, list) else [value] if value else [])]
    for item in items:
        if not isinstance(item, dict):
            raise BadRow(f"one of {label} is {kind_of(item)}. Write each as an object with a name.")
    return items


def _definition(tool: dict[str, Any]) -> dict[str, Any]:
    """The keys keep their order, because templates print it."""
    tool = _own_keys(tool)
    if "function" in tool:
        function = _own_keys(_only_object(tool["function"], "a tool's function"))
    else:
        function = {key: value for key, value in tool.items() if key != "type"}
        tool = {}
    function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if is_empty(function.get("name")):
        raise BadRow('a tool definition has no "name". Only functions, each with a name, can be trained on.')
    function["name"] = as_text(function["name"], "a tool's name")
    if "parameters" in function:
        function["parameters"] = _schema(function["parameters"])
    return {**({} if "type" in tool else {"type": "function"}), **tool, "function": function}


def _own_keys(members: dict[str, Any]) -> dict[str, Any]:
    own = ("type", "function", "name", "description", "parameters", "input_schema")
    present = ((key, value) for key, value in members.items() if value is not None)
    return {plain_name(key) if plain_name(key) in own else key: value for key, value in present}


def _schema(given: Any) -> Any:
    schema = unpack(given or {}, "a tool's parameters")
    if isinstance(schema, dict) and isinstance(schema.get("properties"), str):
        # `datasets` keeps an object whose keys differ between rows as JSON, and exports it so to CSV.
        schema = {**schema, "properties": unpack(schema["properties"], "a tool's properties")}
    return schema if without_nulls(schema, NULLABLE) == schema else without_nulls(schema)


def _call(call: dict[str, Any]) -> ToolCall:
    call = plain_keys(call)
    function = plain_keys(_only_object(call["function"], "a tool call")) if "function" in call else call
    if is_empty(function.get("name")):
        raise BadRow('a tool call has no "name". Add the name of the function that is called.')
    name = as_text(function["name"], "a tool call's name")
    members = {key: value for key, value in (call | function).items() if not is_empty(value)}
    given = next((members[key] for key in ARGUMENT_KEYS if key in members), None)
    label = f"the arguments of {quote(name)}"
    unknown = [key for key in members if key not in CALL_KEYS and key.rpartition("_")[2] != "id"]
    if given is None and unknown and not any(key in function for key in ARGUMENT_KEYS):
        raise BadRow(
            f'the call of {quote(name)} has {quote_all(unknown)} and no "arguments". Put them there.'
        )
    arguments = {} if is_empty(given) else _only_object(given, label)
    call_id = as_text(call["id"], "a tool call's id") if "id" in call else None
    # A table's dates and decimals become text, which templates can print.
    return ToolCall(name, json.loads(as_json(arguments, label)), call_id)


def _only_object(value: Any, label: str) -> dict[str, Any]:
    value = unpack(value, label)
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = unpack(value, label)  # It was encoded twice.
    if not isinstance(value, dict):
        raise BadRow(f"{label} should be a JSON object, not {kind_of(value)}. Correct it.")
    return value
