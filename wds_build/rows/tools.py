"""Tools and their calls in any family's spelling: OpenAI's, TRL's, ShareGPT's and ms-swift's."""

from typing import Any

from wds_build.containers.cells import as_list, as_text, excerpt, is_empty
from wds_build.containers.json_text import embedded
from wds_build.trajectory import BadRow
from wds_load.layout.turns import Tool, ToolCall


def read_tools(cell: Any) -> list[Tool]:
    """As chat templates take them. ShareGPT's rows list bare functions."""
    tools = _objects(cell, "tools")
    return [
        t if {"function", "type"} & {*t} else {"type": "function", "function": t} for t in tools
    ]


def read_calls(cell: Any) -> list[ToolCall]:
    calls = []
    for item in _objects(cell, "a call of a tool"):
        function = _parsed(item.get("function")) or item
        if not isinstance(function, dict):
            raise BadRow(f"{excerpt(item)} is not a call with a name and arguments", "tool call")
        given = (function.get(key) for key in ("arguments", "parameters", "input", "args"))
        arguments: Any = next((value for value in given if value not in (None, "")), {})
        name, call_id = (
            as_text(value, "a call") for value in (function.get("name"), item.get("id"))
        )
        calls.append(ToolCall(name, arguments, call_id))
    return calls


def _objects(cell: Any, name: str) -> list[dict[str, Any]]:
    value = _parsed(cell)
    # A lone object whose values are all lists is a struct of lists.
    items = [_parsed(item) for item in as_list(value) if not is_empty(item)]
    for item in items:
        if not isinstance(item, dict):
            raise BadRow(f"{name} holds {excerpt(item)}, not a JSON object", "tool call")
    return items


def _parsed(cell: Any) -> Any:
    return embedded(cell, lambda item: True)
