"""Chat messages in any family's spelling, as turns whose media are not yet placed."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from wds_build.containers.cells import as_list, as_text, excerpt, is_empty
from wds_build.containers.json_text import embedded
from wds_build.rows.tidy import joined_texts
from wds_build.rows.tools import read_calls
from wds_build.trajectory import BadRow
from wds_load.layout.turns import Thought, ToolCall, Turn

# Roles whose content is a call.
_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("loss_weight", "weight", "loss", "train")
_HAS_LOSS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_FIELD_KEYS = ("name", "tool_call_id")


@dataclass(frozen=True)
class Placeholder:
    """An `image` or `video` in a message: given in `cell`, or else one of the row's own."""

    kind: str
    cell: Any = field(default=None, repr=False)
    index: int | None = None


Message = Turn[Placeholder]
Part = str | Thought | ToolCall | Placeholder


def unsupported_audio() -> BadRow:
    return BadRow("the row has audio, which is not supported", "audio")


def spells_messages(cell: Any) -> Any:
    """The messages that a JSON string spells. Any other cell comes back as it is."""
    value = embedded(cell, lambda item: isinstance(item, dict) and _first(item, _ROLE_KEYS))
    return cell if is_empty(value) else value


def read_messages(cell: Any, column: str, speaker: str | None = None) -> list[Message]:
    """With `speaker`, the cell may also be plain text or typed parts, which that role says."""
    items = as_list(spells_messages(cell) if speaker else structured(cell, column))
    items = [spells_messages(item) for item in items]
    if speaker and items and not any(isinstance(i, dict) and _first(i, _ROLE_KEYS) for i in items):
        if len(items) > 1 and not any(isinstance(item, dict) for item in items):
            raise BadRow(f"{column} is a list of texts: choose one with --column {column}=YOURS.0")
        return [Turn(speaker, read_parts(items, column))]
    messages: list[Message] = []
    for item in items:
        message, last = _message(item, column), messages[-1] if messages else None
        # ms-swift gives each call a message of its own, after the text that leads to it.
        if last and last.role == "assistant" and _first(item, _ROLE_KEYS) in _CALLERS:
            message = replace(messages.pop(), parts=[*last.parts, *message.parts])
        messages.append(message)
    return messages


def structured(cell: Any, column: str) -> Any:
    """A cell that cannot be plain text, so that a string in it must be JSON."""
    value = embedded(cell, lambda item: True)
    if isinstance(value, str) and value:
        raise BadRow(f"{column} is not a list of messages, nor sound JSON: {excerpt(value)}")
    return value


def read_parts(content: Any, column: str) -> list[Part]:
    return joined_texts(
        _typed_part(item, column) if isinstance(item, dict) else as_text(item, column)
        for item in as_list(content)
    )


def _message(item: Any, column: str) -> Message:
    if not isinstance(item, dict) or _first(item, _ROLE_KEYS) is None:
        raise BadRow(f"{column} holds {excerpt(item)}, not a message with a role and content")
    name = as_text(_first(item, _ROLE_KEYS), "a role").strip().lower()
    if _first(item, ("audio", "audios")):
        raise unsupported_audio()
    if name not in _ROLES:
        raise BadRow(f"the role {excerpt(name)} is not one of {', '.join(_ROLES)}", "unknown role")
    content = _first(item, _CONTENT_KEYS)
    if _ROLES[name] == "tool" and not _is_content(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts: list[Part] = [*read_calls(content)] if name in _CALLERS else read_parts(content, column)
    calls = read_calls(_first(item, ("tool_calls", "function_call")))
    fields = {key: as_text(item[key], key) for key in _FIELD_KEYS if _first(item, (key,))}
    images = [Placeholder("image", cell) for cell in as_list(_first(item, ("images", "image")))]
    thought = as_text(_first(item, _THOUGHT_KEYS), "a thought")
    parts = [*([Thought(thought, "field")] if thought else []), *images, *parts, *calls]
    if _ROLES[name] != "assistant":
        return Turn(_ROLES[name], parts, fields=fields)
    weight = _first(item, _WEIGHT_KEYS)
    loss = weight is None or _HAS_LOSS.get(str(weight).strip().lower())
    if loss is None:
        raise BadRow(f"a turn has the loss weight {excerpt(weight)}: only 0 and 1 can be stored")
    return Turn("assistant", parts, loss, fields)


def _typed_part(part: dict[str, Any], column: str) -> Part:
    # Qwen's own examples leave the type out, and name it by the key.
    keyed = next((key for key in ("image", "video", "audio", "text") if _first(part, (key,))), "")
    named = as_text(part.get("type"), "a part's type").lower() or keyed
    kind = named.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if kind == "text":
        return as_text(_first(part, _CONTENT_KEYS), column)
    if kind in ("reasoning", "thinking"):
        return Thought(as_text(_first(part, (kind, *_CONTENT_KEYS)), column), "field")
    if kind in ("image", "video"):
        cell = _first(part, (kind, f"{kind}_url", "bytes", "url", "path", "value", "base64"))
        index = part.get("index")
        return Placeholder(kind, cell, index if isinstance(index, int) else None)
    if kind == "audio":
        raise unsupported_audio()
    if kind in (*_CALLERS, "tool_use"):
        calls = read_calls(_first(part, ("value",)) or part)
        if len(calls) == 1:
            return calls[0]
        raise BadRow(f"{column} has a part that is not one call: {excerpt(part)}", "tool call")
    raise BadRow(f"{column} has a part that is not text, an image or a video: {excerpt(part)}")


def _is_content(cell: Any) -> bool:
    """Text or typed parts. A tool's result may also be any JSON value."""
    items = cell if isinstance(cell, list) else [cell]
    typed = (isinstance(i, dict) and i.get("type") in ("text", "image", "image_url") for i in items)
    return isinstance(cell, str | bytes | None) or all(typed)


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in record and not is_empty(record[key]):
            return record[key]
    return None
