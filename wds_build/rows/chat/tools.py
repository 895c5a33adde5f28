"""Tools and their calls in any family's spelling: OpenAI's, TRL's, ShareGPT's and ms-swift's."""

from typing import Any

from wds_build.readers.cells import as_text, excerpt, is_empty
from wds_build.rows.tracking import first, listed, parsed, peek, whole
from wds_build.trajectory import BadRow
from wds_load.layout.turns import Tool, ToolCall

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_ID_KEYS = ("id", "call_id", "tool_call_id")


def read_tools(cell: Any) -> list[Tool]:
    """The tools' schemas as given. ShareGPT's bare functions are wrapped, as its trainers do."""
    tools = [*map(whole, _objects(cell, "tools"))]
    if not isinstance(cell, str):
        return tools
    return [
        t if {"function", "type"} & {*t} else {"type": "function", "function": t} for t in tools
    ]


def read_calls(cell: Any) -> list[ToolCall]:
    calls = []
    for item in _objects(cell, "a call of a tool"):
        function = parsed(first(item, ("function",))) or item
        if not isinstance(function, dict):
            raise BadRow(f"{excerpt(item)} is not a call with a name and arguments", "tool call")
        if peek(item, "type") == "function":
            item.get("type")
        # Not `first`, to which arguments that are all null would be no arguments.
        given = (whole(function.get(key)) for key in _ARGUMENT_KEYS)
        arguments: Any = next((value for value in given if value not in (None, "", {})), {})
        name, call_id = (
            as_text(value, "a call") for value in (function.get("name"), first(item, _ID_KEYS))
        )
        calls.append(ToolCall(name, arguments, call_id))
    return calls


def _objects(cell: Any, name: str) -> list[dict[str, Any]]:
    items = [parsed(item) for item in listed(parsed(cell)) if not is_empty(item)]
    for item in items:
        if not isinstance(item, dict):
            raise BadRow(f"{name} holds {excerpt(item)}, not a JSON object", "tool call")
    return items
