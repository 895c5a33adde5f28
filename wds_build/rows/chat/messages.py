"""Chat messages in any family's spelling, as turns whose media are not yet placed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wds_build.readers.cells import as_text, excerpt, is_empty
from wds_build.rows.chat.masks import by_ranges, confirm_no_loss, has_loss, with_masks
from wds_build.rows.chat.tools import read_calls
from wds_build.rows.tracking import filled, first, listed, parsed, peek, put_back, whole
from wds_build.trajectory import BadRow
from wds_load.layout.turns import (
    CONTENT_TYPE,
    JSON_OBJECT,
    Masked,
    Thought,
    ToolCall,
    Turn,
    joined_texts,
    unmasked,
)

# Roles whose content is a call.
_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
# The keys of an item that holds a whole exchange.
_EXCHANGE_KEYS = {
    "user": ("user", "human", "question", "query", "prompt", "input"),
    "assistant": ("assistant", "gpt", "bot", "answer", "response", "output"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_FIELD_KEYS = ("name", "tool_call_id")
_MEDIA_KINDS = ("image", "video")
_ATTACHED_KEYS = {k: (f"{k}s", k, f"{k}_url", f"{k}_path") for k in _MEDIA_KINDS}
_FILE_KEYS = ("bytes", "binary", "url", "path", "value", "base64", "content")
_PART_MEDIA_KEYS = {k: (k, f"{k}_url", f"{k}_path", *_FILE_KEYS) for k in _MEDIA_KINDS}
_KEYED_TYPES = ("image", "video", "audio", "text", "image_url", "video_url")


@dataclass(frozen=True)
class Placeholder:
    """An `image` or `video` in a message: given in `cell`, or else one of the row's own.

    It is `attached` if the message lists it beside its content, and so does not say where it goes.
    """

    kind: str
    cell: Any = field(default=None, repr=False)
    index: int | None = None
    attached: bool = False


Message = Turn[Placeholder]
MessagePart = str | Thought | Masked | ToolCall | Placeholder


def unsupported_audio() -> BadRow:
    return BadRow("the row has audio, which is not supported", "audio")


def spells_messages(cell: Any) -> Any:
    """The messages that a JSON string spells. Any other cell comes back as it is."""
    value = parsed(cell, _is_message)
    return cell if is_empty(value) else value


def read_messages(cell: Any, column: str, speaker: str | None = None) -> list[Message]:
    """A cell's messages. With `speaker`, it may be plain text or typed parts, said by that role."""
    items = listed(spells_messages(cell) if speaker else structured(cell, column))
    items = [spells_messages(item) for item in items]
    if speaker and items and not any(map(_is_message, items)):
        if len(items) > 1 and not any(isinstance(item, dict) for item in items):
            raise BadRow(f"{column} is a list of texts: choose one with --column {column}=YOURS.0")
        return [_turn(speaker, {}, items, column)]
    messages: list[Message] = []
    for item in items:
        if not _is_message(item):
            messages += _exchange(item, column)
            continue
        name = as_text(first(item, _ROLE_KEYS), "a role").strip().lower()
        message = _message(name, item, column)
        # ms-swift gives each call a message of its own, after the text that leads to it.
        if name in _CALLERS and messages and messages[-1].role == "assistant":
            message = _as_one(messages.pop(), message)
        messages.append(message)
    return messages


def structured(cell: Any, column: str) -> Any:
    """Parse a cell that must hold messages, so that a string in it must be JSON."""
    value = parsed(cell)
    if isinstance(value, str) and value:
        raise BadRow(f"{column} is not a list of messages, nor sound JSON: {excerpt(value)}")
    return value


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and filled(item, _ROLE_KEYS) is not None


def _exchange(item: Any, column: str) -> list[Message]:
    """A user's and an assistant's turn, from a list of the two or an object that names them."""
    if isinstance(item, list) and len(item) == 2 and not any(map(_is_message, item)):
        item = dict(zip(_EXCHANGE_KEYS, item, strict=True))
    spoken = isinstance(item, dict) and any(filled(item, keys) for keys in _EXCHANGE_KEYS.values())
    if not spoken:
        raise BadRow(f"{column} holds {excerpt(item)}, not a message with a role and content")
    system = first(item, ("system",))
    return [
        *([_turn("system", {}, system, column)] if system else []),
        _turn("user", {}, first(item, _EXCHANGE_KEYS["user"]), column),
        _turn("assistant", item, first(item, _EXCHANGE_KEYS["assistant"]), column),
    ]


def _message(name: str, item: dict[str, Any], column: str) -> Message:
    if filled(item, ("audio", "audios")):
        raise unsupported_audio()
    if name not in _ROLES:
        raise BadRow(f"the role {excerpt(name)} is not one of {', '.join(_ROLES)}", "unknown role")
    role, content = _ROLES[name], first(item, _CONTENT_KEYS)
    if len(item) == 2 and isinstance(content, str) and name not in _CALLERS:
        # Most messages have no other key, and looking for each would double the cost of a row.
        return Turn(role, [str(content)])
    form = {}
    if role == "tool":
        given = item.get("content") if content is None else content
        content = _result(given)
        if isinstance(given, dict) and content not in (given, "{}"):
            form = {CONTENT_TYPE: JSON_OBJECT}
    thought = as_text(first(item, _THOUGHT_KEYS), "a thought")
    before: list[MessagePart] = [Thought(thought, "field")] if thought else []
    for kind in _MEDIA_KINDS:
        cells = listed(first(item, _ATTACHED_KEYS[kind]))
        before += [Placeholder(kind, cell, attached=True) for cell in cells]
    calls = read_calls(first(item, ("tool_calls", "function_call")))
    if name in _CALLERS:
        content, calls = None, read_calls(content) + calls
    fields = {key: as_text(item[key], key) for key in _FIELD_KEYS if filled(item, (key,))}
    if role != "tool":
        # Templates are given these, but hardly any writes them for a turn that is not a result.
        for key in fields:
            put_back(item, key)
    turn = _turn(role, item, content, column, before, calls)
    return Turn(role, turn.parts, turn.loss, fields | form)


def _turn(
    role: str,
    message: Mapping[str, Any],
    content: Any,
    column: str,
    before: Sequence[MessagePart] = (),
    after: Sequence[MessagePart] = (),
) -> Message:
    """A turn from its content. A mask on a part, or on a range of text, beats that of `message`."""
    items = listed(content)
    parts = [_typed_part(i, column) if isinstance(i, dict) else as_text(i, column) for i in items]
    records = [item if isinstance(item, dict) else {} for item in items]
    if role != "assistant":
        for record in (message, *records):
            confirm_no_loss(record)
        return Turn(role, joined_texts([*before, *parts, *after]))
    loss = has_loss(message)
    ranges = by_ranges(message, parts[0]) if len(parts) == 1 and isinstance(parts[0], str) else None
    own = ranges or [(p, has_loss(r, loss)) for p, r in zip(parts, records, strict=True)]
    marked = [*((p, loss) for p in before), *own, *((p, loss) for p in after)]
    parts, loss = with_masks(marked, loss)
    return Turn(role, joined_texts(parts), loss)


def _as_one(*turns: Message) -> Message:
    marked = [(unmasked(p), t.loss and not isinstance(p, Masked)) for t in turns for p in t.parts]
    parts, loss = with_masks(marked, turns[0].loss)
    return Turn("assistant", parts, loss, turns[0].fields)


def _typed_part(part: dict[str, Any], column: str) -> MessagePart:
    # Qwen's own examples leave the type out, and name it by the key.
    named = as_text(part.get("type"), "a part's type").lower() or filled(part, _KEYED_TYPES) or ""
    kind = named.removeprefix("input_").removeprefix("output_")
    kind = kind.removesuffix("_url").removesuffix("_path").removesuffix("_binary")
    if kind == "text":
        return as_text(first(part, _CONTENT_KEYS), column)
    if kind in ("reasoning", "thinking"):
        return Thought(as_text(first(part, (kind, *_CONTENT_KEYS)), column), "field")
    if kind in _MEDIA_KINDS:
        cell = first(part, _PART_MEDIA_KEYS[kind])
        indexed = cell is None and isinstance(peek(part, "index"), int)
        return Placeholder(kind, cell, part["index"] if indexed else None)
    if kind == "audio":
        raise unsupported_audio()
    if kind in (*_CALLERS, "tool_use"):
        calls = read_calls(first(part, ("value",)) or part)
        if len(calls) == 1:
            return calls[0]
        raise BadRow(f"{column} has a part that is not one call: {excerpt(part)}", "tool call")
    raise BadRow(f"{column} has a part that is not text, an image or a video: {excerpt(part)}")


def _result(cell: Any) -> Any:
    """A tool's result as text or typed parts. Any other JSON value is written out as text."""
    items = cell if isinstance(cell, list) else [cell]
    kinds = ("text", "image", "image_url")
    typed = items and all(isinstance(i, dict) and peek(i, "type") in kinds for i in items)
    if typed or isinstance(cell, str | bytes | None):
        return cell
    return json.dumps(whole(cell), ensure_ascii=False, default=str)
