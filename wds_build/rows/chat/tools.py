"""Tools, their calls and their results, as OpenAI, Anthropic, Gemini, TRL, ShareGPT and ms-swift
give them, or as Hermes and Glaive spell them in a message's text."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from wds_build.readers.cells import as_text, excerpt, is_empty
from wds_build.rows.tracking import first_value, from_json, items_of, peek, use_all
from wds_build.trajectory import BadRow, MediaTurn, RejectKind
from wds_load.layout.turns import Tool, ToolCall, Turn, is_blank, text_of, unmasked

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
# Where a call starts in a text. Some rows have a backslash and an `n` for the new line.
_CALL_TAG = re.compile(r"(?<![`'\"])<(?:tool_call|functioncall)>(?:\s|\\n)*(?=\{)")
# Glaive puts the arguments' JSON between single quotes, and escapes nothing.
_QUOTED_ARGUMENTS = re.compile(r"""(\{"name": "[^"]*", "arguments": )'(.*)'\s*\}""", re.DOTALL)


def read_tools(cell: Any, messages: Sequence[Turn[Any]]) -> list[Tool]:
    """The tools' schemas in OpenAI's form. None if the system prompt lists them all already."""
    if is_empty(cell):
        return []
    tools: list[Tool] = []
    for tool in map(use_all, _json_objects(cell, "tools")):
        if "input_schema" in tool:
            tool["parameters"] = tool.pop("input_schema")
            functions = [tool]
        elif "name" in tool and tool.get("type") == "function":
            functions = [{key: value for key, value in tool.items() if key != "type"}]
        elif isinstance(cell, str) and tool.keys().isdisjoint(("function", "type")):
            functions = [tool]  # ShareGPT's trainers wrap these too
        else:
            functions = []
        declared = first_value(tool, ("functionDeclarations", "function_declarations"))
        functions = list(map(_with_schema, _json_objects(declared, "tools") or functions))
        tools += [{"type": "function", "function": each} for each in functions] or [tool]
    system = _text_in(messages[0]) if messages and messages[0].role == "system" else ""
    names = [re.escape(str(_function_of(tool).get("name"))) for tool in tools]
    is_listed = all(re.search(rf"""name["']: *["']{name}["']""", system) for name in names)
    return [] if is_listed else tools


def _with_schema(function: dict[str, Any]) -> dict[str, Any]:
    """xLAM lists bare parameters, and some templates write only a schema's `properties`."""
    parameters = function.get("parameters")
    values = parameters.values() if isinstance(parameters, dict) else ()
    types = [each.get("type") if isinstance(each, dict) else None for each in values]
    if types and all(isinstance(each, str) for each in types):
        return function | {"parameters": {"type": "object", "properties": parameters}}
    return function


def read_calls(cell: Any) -> list[ToolCall]:
    calls = []
    for item in _json_objects(cell, "a call of a tool"):
        function = _function_of(item)
        if peek(item, "type") == "function":
            item.get("type")  # counts it as used
        name = as_text(function.get("name"), "a call")
        # Not `first_value`, to which arguments that are all null would be no arguments.
        candidates = (use_all(function.get(key)) for key in _ARGUMENT_KEYS)
        written: Any = next((value for value in candidates if value not in (None, "", {})), {})
        # As an object, since a template writes a text as it is, and not as the model would.
        arguments = from_json(written)
        if not isinstance(arguments, dict):
            cause = f"the arguments of {name or 'a call'} are not a JSON object: {excerpt(written)}"
            raise BadRow(cause, RejectKind.TOOL_CALL)
        call_id = as_text(first_value(item, ("id", "call_id", "tool_call_id")), "a call")
        calls.append(ToolCall(name, arguments, call_id))
    return calls


def split_thought(content: Any) -> tuple[str | None, Any]:
    """The content of a message that is a call: any thought before it, and then its JSON."""
    if not isinstance(content, str) or not content.lstrip().startswith("<"):
        return None, content
    thought, closing, rest = content.partition("</think>")
    if not closing:
        thought, rest = "", content
    return thought + closing, _spelt_calls(rest)[1] or rest


def result_message(part: Any) -> dict[str, Any] | None:
    """The tool's message that one of Anthropic's or Gemini's parts stands for, if it does."""
    if not isinstance(part, dict):
        return None
    if peek(part, "type") == "tool_result":
        part.get("type")  # counts it as used
        call_id = part.get("tool_use_id")
        return {"role": "tool", "content": part.get("content"), "tool_call_id": call_id}
    result = first_value(part, ("functionResponse", "function_response"))
    if not isinstance(result, dict):
        return None
    fields = {"name": result.get("name"), "tool_call_id": result.get("id")}
    return {"role": "tool", "content": result.get("response"), **fields}


def _function_of(item: Tool) -> dict[str, Any]:
    function = from_json(first_value(item, ("function",))) or item
    if not isinstance(function, dict):
        raise BadRow(f"{excerpt(item)} is not a function with a name", RejectKind.TOOL_CALL)
    return function


def _json_objects(cell: Any, name: str) -> list[dict[str, Any]]:
    items = [from_json(item) for item in items_of(from_json(cell)) if not is_empty(item)]
    for item in items:
        if not isinstance(item, dict):
            raise BadRow(f"{name} holds {excerpt(item)}, not a JSON object", RejectKind.TOOL_CALL)
    return items


def result_text(cell: Any) -> Any:
    """A tool's result as text or typed parts. Any other JSON value is written out as text."""
    items = cell if isinstance(cell, list) else [cell]
    types = [peek(item, "type") if isinstance(item, dict) else None for item in items]
    is_typed_parts = bool(types) and all(each in ("text", "image", "image_url") for each in types)
    if is_typed_parts or isinstance(cell, str | bytes | None):
        return cell
    return json.dumps(use_all(cell), ensure_ascii=False, default=str)


# Calls and results that a text spells


def with_spelt_calls(messages: list[Turn[Any]], as_written: bool) -> list[Turn[Any]]:
    """The messages with a `ToolCall` for each call between tags, and a message for each result.

    With `as_written` they stay text, and the results are the user's, as in the chats of the models
    that wrote these tags.
    """
    read: list[Turn[Any]] = []
    awaits_result = False
    for message in messages:
        if read and not (awaits_result or as_written):
            _refuse_text_after_call(read[-1], message)
        if message.role == "assistant":
            *parts, last = message.parts or [""]
            text, calls = _spelt_calls(last) if isinstance(last, str) else ("", [])
            awaits_result = bool(calls) or (isinstance(last, ToolCall) and not as_written)
            if calls and not as_written:
                if not (parts or text) and read and _leads_to_call(read[-1], message):
                    parts = list(read.pop().parts)
                message = replace(message, parts=[*parts, text, *read_calls(calls)])
            read.append(message)
        elif as_written:
            is_result = awaits_result and message.role == "tool"
            read.append(Turn("user", message.parts) if is_result else message)
        elif awaits_result or message.role == "tool":
            read += _spelt_results(message) or [message]
        else:
            read.append(message)
    return read


def _refuse_text_after_call(answer: Turn[Any], message: Turn[Any]) -> None:
    """A result shows that the tags before it were a call, and no mention of one."""
    has_tags = answer.role == "assistant" and _CALL_TAG.search(_text_in(answer))
    if has_tags and (message.role == "tool" or _spelt_results(message)):
        cause = "an answer goes on after its call of a tool: put that text before the call"
        raise BadRow(cause, RejectKind.TOOL_CALL)


def _leads_to_call(before: Turn[Any], call: Turn[Any]) -> bool:
    return before.role == "assistant" and before.loss == call.loss


def _spelt_calls(text: str) -> tuple[str, list[Any]]:
    """What a text says before the calls on which it ends, and those. Other tags are mentions."""
    if "call>" not in text:
        return text, []
    before, *pieces = _CALL_TAG.split(text)
    calls = []
    for piece in pieces:
        written, _, after = piece.partition("</tool_call>")
        if after.replace("\\n", "").strip():
            return text, []
        written = written.strip().removesuffix("\\n")
        quoted = _QUOTED_ARGUMENTS.fullmatch(written)
        calls.append(quoted[1] + quoted[2].replace("\\'", "'") + "}" if quoted else written)
    return before.rstrip(), calls


def _spelt_results(message: Turn[Any]) -> list[Turn[Any]]:
    """A message for each `<tool_response>`, if the text has nothing else."""
    if len(message.parts) != 1:
        return []
    before, *pieces = _text_in(message).split("<tool_response>")
    results = [piece.rpartition("</tool_response>") for piece in pieces]
    if not is_blank(before) or not all(tag and is_blank(after) for _, tag, after in results):
        return []
    return [Turn("tool", [text.strip("\n")], fields=message.fields) for text, _, _ in results]


def _text_in(message: Turn[Any]) -> str:
    return "".join(filter(None, map(text_of, message.parts)))


# The order of results


def in_order_of_calls(turns: list[MediaTurn]) -> list[MediaTurn]:
    """The turns with results in the order of their calls: most templates write no id."""
    ordered: list[MediaTurn] = []
    calls: list[ToolCall] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        group = list(run)
        if role == "assistant":
            parts = (unmasked(part) for turn in group for part in turn.parts)
            calls = [part for part in parts if isinstance(part, ToolCall)]
        elif role == "tool" and len(calls) > 1:
            group = _paired(group, calls)
        ordered += group
    return ordered


def _paired(results: list[MediaTurn], calls: list[ToolCall]) -> list[MediaTurn]:
    """Pair by ids, or else by the tools' names. With neither, the order is taken as it is."""
    for field, keys in (
        ("tool_call_id", [call.id for call in calls]),
        ("name", [call.name for call in calls]),
    ):
        found = [result.fields.get(field, "") for result in results]
        if not all(found) or not all(keys):
            continue
        if sorted(found) != sorted(keys):
            cause = f"the results of {excerpt(found)} do not answer the calls {excerpt(keys)}"
            raise BadRow(cause, RejectKind.TOOL_CALL)
        waiting: dict[str, list[MediaTurn]] = {}
        for key, result in zip(found, results, strict=True):
            waiting.setdefault(key, []).append(result)
        return [waiting[key].pop(0) for key in keys]
    return results
