"""A cell to chat messages, in any trainer's spelling: roles, content, loss masks and tool calls.

A `Message` is a turn whose media are not loaded yet: it has a `MediaRef` for each.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from wds_build.readers.cells import as_text, excerpt, is_empty
from wds_build.rows.chat.tools import read_calls, result_message, result_text, split_thought
from wds_build.rows.columns import MEDIA_SETTINGS
from wds_build.rows.tracking import (
    first_key,
    first_value,
    from_json,
    items_of,
    mark_unused,
    mark_used,
    peek,
)
from wds_build.trajectory import BadRow, RejectKind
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

#: Each key of a loss mask, and the value of it that means loss.
MASK_KEYS = {
    **dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "loss_scale"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}

# Roles whose content is a call of a tool.
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_PLAIN_ROLES = _ROLES.keys() - _CALL_ROLES
# From a message's only two keys, in either order, to that of its role and that of its content.
_PLAIN_KEYS = {
    keys: pair for pair in product(_ROLE_KEYS, _CONTENT_KEYS) for keys in (pair, pair[::-1])
}
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_FILE_KEYS = ("bytes", "binary", "url", "path", "value", "base64", "content")
# The keys under which Anthropic's and Gemini's parts have an object with a file, and with a call.
_SOURCE_KEYS = ("source", "inlineData", "inline_data", "fileData", "file_data")
_CALL_KEYS = ("functionCall", "function_call")
# The keys of an object that holds a whole exchange.
_USER_KEYS = ("user", "human", "question", "query", "prompt", "input")
_ASSISTANT_KEYS = ("assistant", "gpt", "bot", "answer", "response", "output")
# Qwen's own examples leave a part's type out, and name it by its key.
_TYPE_KEYS = ("image", "video", "audio", "text", "image_url", "video_url")
_MEDIA_KINDS = ("image", "video")
# Who speaks next in a chat that is one text.
_HH_RLHF_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_GLAIVE_SPEAKER = re.compile(r"(?:^|\n)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True)
class MediaRef:
    """Where a message has an image or a video."""

    #: `image` or `video`.
    kind: str
    #: The message's own cell. With none, it takes one of the row's: number `index`, or the next.
    cell: Any = field(default=None, repr=False)
    index: int | None = None
    #: Whether the message lists it beside its content, and so does not say where it goes.
    attached: bool = False
    #: The size or the frame rate that its typed part asks for.
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)


Message = Turn[MediaRef]
MessagePart = str | Thought | Masked | ToolCall | MediaRef


def unsupported_audio() -> BadRow:
    return BadRow("the row has audio, which is not supported", "audio")


def texts_of(message: Message) -> list[str]:
    return [part for part in message.parts if isinstance(part, str)]


def with_line(message: Message, text: str) -> Message:
    """The message with that text at its end, on a new line."""
    *before, last = message.parts or [""]
    line = text if isinstance(last, str) and last.endswith("\n") else f"\n{text}"
    return replace(message, parts=[*before, *joined_texts([last, line])])


def messages_from_json(cell: Any) -> Any:
    """The messages that a JSON string spells. Any other cell comes back as it is."""
    value = from_json(cell, _is_message)
    return cell if is_empty(value) else value


def read_messages(cell: Any, column: str, role: str | None = None) -> list[Message]:
    """A cell's messages. With `role`, it may also be a text or typed parts, said by that role."""
    if role:
        value = messages_from_json(cell)
    else:
        value = from_json(cell)
        if isinstance(value, str) and (transcript := read_transcript(value)):
            return transcript
        if isinstance(value, str) and value:
            raise BadRow(f"{column} is not a list of messages, nor valid JSON: {excerpt(value)}")
    if plain := _plain_messages(value):
        return plain
    items = [messages_from_json(item) for item in items_of(value)]
    if role and items and not any(map(_is_message, items)):
        if len(items) > 1 and not any(isinstance(item, dict) for item in items):
            raise BadRow(f"{column} is a list of texts: choose one with --column {column}=YOURS.0")
        return [_from_content(role, {}, items, column)]
    if len(items) % 2 == 0 and all(isinstance(item, str) for item in items):
        # PixMo's texts are the user's and the assistant's in turn.
        items = [items[start : start + 2] for start in range(0, len(items), 2)]
    messages: list[Message] = []
    for item in items:
        if not _is_message(item):
            messages += _read_exchange(item, column)
            continue
        role_name = as_text(first_value(item, _ROLE_KEYS), "a role").strip().lower()
        content = first_value(item, _CONTENT_KEYS)
        if isinstance(content, list) and any(results := list(map(result_message, content))):
            # Anthropic and Gemini give tools' results as parts of a user's message.
            messages += read_messages(list(filter(None, results)), column)
            content = [part for part, result in zip(content, results, strict=True) if not result]
            if not content:
                continue
        message = _read_message(role_name, item, content, column)
        # ms-swift gives each call a message of its own, after the text that leads to it.
        if role_name in _CALL_ROLES and messages and messages[-1].role == "assistant":
            message = _merge(messages.pop(), message)
        messages.append(message)
    return messages


def read_transcript(text: str) -> list[Message]:
    """The messages of a text that names its speakers. Empty if it does not start with one."""
    speakers = _HH_RLHF_SPEAKER if _HH_RLHF_SPEAKER.match(text) else _GLAIVE_SPEAKER
    _, *pieces = speakers.split(text) if speakers.match(text) else [text]
    messages: list[Message] = []
    for speaker, words in zip(pieces[::2], pieces[1::2], strict=True):
        if speakers is _GLAIVE_SPEAKER:
            # Glaive's turns end on spare lines, and on the end token of the model that wrote them.
            words = words.strip().removesuffix("<|endoftext|>").rstrip()
        messages.append(Turn(_ROLES.get(speaker.lower(), "tool"), [words]))
    return messages


def _plain_messages(items: Any) -> list[Message]:
    """Only for speed: a list's messages if, as in most chats, each is just a role and a text."""
    messages: list[Message] = []
    for item in items if type(items) is list else ():
        keys = tuple(item) if isinstance(item, dict) else ()
        if keys not in _PLAIN_KEYS:
            return []
        role_key, content_key = _PLAIN_KEYS[keys]
        role, content = peek(item, role_key), peek(item, content_key)
        if not (type(role) is type(content) is str and content and role in _PLAIN_ROLES):
            return []
        messages.append(Turn(_ROLES[role], [content]))
    for item in items if messages else ():
        mark_used(item)
    return messages


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and first_key(item, _ROLE_KEYS) is not None


def _read_exchange(item: Any, column: str) -> list[Message]:
    """A user's and an assistant's message, from a list of the two or an object that names them."""
    if isinstance(item, list) and len(item) == 2 and not any(map(_is_message, item)):
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict) or not first_key(item, _USER_KEYS + _ASSISTANT_KEYS):
        raise BadRow(f"{column} holds {excerpt(item)}, not a message with a role and content")
    messages = []
    if system := first_value(item, ("system",)):
        messages.append(_from_content("system", {}, system, column))
    messages.append(_from_content("user", {}, first_value(item, _USER_KEYS), column))
    messages.append(_from_content("assistant", item, first_value(item, _ASSISTANT_KEYS), column))
    return messages


def _read_message(role_name: str, item: dict[str, Any], content: Any, column: str) -> Message:
    if first_key(item, ("audio", "audios")):
        raise unsupported_audio()
    if role_name not in _ROLES:
        cause = f"the role {excerpt(role_name)} is not one of {', '.join(_ROLES)}"
        raise BadRow(cause, "unknown role")
    role = _ROLES[role_name]
    if len(item) == 2 and isinstance(content, str) and role_name not in _CALL_ROLES:
        # Most messages have no other key, and looking for each would double the cost of a row.
        return Turn(role, [str(content)])

    was_json_object = False
    if role == "tool":
        result = item.get("content") if content is None else content
        content = result_text(result)
        was_json_object = isinstance(result, dict) and content not in (result, "{}")
    leading = _leading_parts(item)
    calls = read_calls(first_value(item, ("tool_calls", "function_call")))
    if role_name in _CALL_ROLES:
        content, spelt = split_thought(content)
        calls = read_calls(spelt) + calls
    fields = {}
    for key in ("name", "tool_call_id"):
        if first_key(item, (key,)):
            fields[key] = as_text(item[key], key)
            # Templates are given these, but hardly any writes them for a turn that is no result.
            if role != "tool":
                mark_unused(item, key)
    if was_json_object:
        fields[CONTENT_TYPE] = JSON_OBJECT
    message = _from_content(role, item, content, column, leading, calls)
    return Turn(role, message.parts, message.loss, fields)


def _leading_parts(item: dict[str, Any]) -> list[MessagePart]:
    """The thought and the media that a message has beside its content."""
    thought = as_text(first_value(item, _THOUGHT_KEYS), "a thought")
    parts: list[MessagePart] = [Thought(thought, "field")] if thought else []
    for kind in _MEDIA_KINDS:
        cells = items_of(first_value(item, (f"{kind}s", kind, f"{kind}_url", f"{kind}_path")))
        parts += [MediaRef(kind, cell, attached=True) for cell in cells]
    return parts


def _from_content(
    role: str,
    message: Mapping[str, Any],
    content: Any,
    column: str,
    leading: Sequence[MessagePart] = (),
    trailing: Sequence[MessagePart] = (),
) -> Message:
    """A message of a text or typed parts. A part's mask, or a range's, beats that of `message`."""
    items = items_of(content)
    parts = [
        _typed_part(item, column) if isinstance(item, dict) else as_text(item, column)
        for item in items
    ]
    part_fields = [item if isinstance(item, dict) else {} for item in items]
    if role != "assistant":
        for fields in (message, *part_fields):
            _use_masks_of_no_loss(fields)
        return Turn(role, [*leading, *parts, *trailing])
    loss = _has_loss(message)
    with_loss: list[tuple[Any, bool]] = []
    if len(parts) == 1 and isinstance(parts[0], str):
        with_loss = _split_by_ranges(message, parts[0])
    if not with_loss:
        losses = [_has_loss(fields, loss) for fields in part_fields]
        with_loss = list(zip(parts, losses, strict=True))
    with_loss = [(part, loss) for part in leading] + with_loss + [(part, loss) for part in trailing]
    parts, loss = _apply_masks(with_loss, loss)
    return Turn(role, joined_texts(parts) if len(items) == 1 else parts, loss)


def _merge(first: Message, second: Message) -> Message:
    """Two of the assistant's messages as one, in which each part has the loss that it had."""
    with_loss = [
        (unmasked(part), message.loss and not isinstance(part, Masked))
        for message in (first, second)
        for part in message.parts
    ]
    parts, loss = _apply_masks(with_loss, first.loss)
    return Turn("assistant", parts, loss, first.fields)


def _typed_part(part: dict[str, Any], column: str) -> MessagePart:
    if call := first_value(part, _CALL_KEYS):
        part = {"type": "tool_use", "value": call}
    if isinstance(source := first_value(part, _SOURCE_KEYS), dict):
        return _part_with_source(part, source, column)
    written = as_text(part.get("type"), "a part's type").lower() or first_key(part, _TYPE_KEYS)
    kind = (written or "").removeprefix("input_").removeprefix("output_")
    kind = kind.removesuffix("_url").removesuffix("_path").removesuffix("_binary")
    if kind == "text" and part.get("thought") is not True:
        return as_text(first_value(part, _CONTENT_KEYS), column)
    if kind in ("text", "reasoning", "thinking"):
        return Thought(as_text(first_value(part, (kind, *_CONTENT_KEYS)), column), "field")
    if kind in _MEDIA_KINDS:
        cell = first_value(part, (kind, f"{kind}_url", f"{kind}_path", *_FILE_KEYS))
        has_index = cell is None and isinstance(peek(part, "index"), int)
        settings = {key: part[key] for key in MEDIA_SETTINGS if first_key(part, (key,))}
        return MediaRef(kind, cell, part["index"] if has_index else None, settings=settings)
    if kind == "audio":
        raise unsupported_audio()
    if kind in (*_CALL_ROLES, "tool_use"):
        calls = read_calls(first_value(part, ("value",)) or part)
        if len(calls) != 1:
            cause = f"{column} has a part that is not one call: {excerpt(part)}"
            raise BadRow(cause, RejectKind.TOOL_CALL)
        return calls[0]
    raise BadRow(f"{column} has a part that is not text, an image or a video: {excerpt(part)}")


def _part_with_source(part: dict[str, Any], source: dict[str, Any], column: str) -> MediaRef:
    source.get("type")  # `base64` or `url`, which the other keys show too
    media_type = first_value(source, ("media_type", "mimeType", "mime_type"))
    kind = as_text(part.get("type") or media_type, "a part's type").partition("/")[0]
    data = first_value(source, ("data",))
    cell = {"bytes": data} if data else first_value(source, ("url", "fileUri", "file_uri"))
    if kind not in _MEDIA_KINDS or not cell:
        raise BadRow(f"{column} has a part that is not text, an image or a video: {excerpt(part)}")
    return MediaRef(kind, cell)


# Loss masks


def as_bool(cell: Any) -> bool | None:
    """True or false as people save them, such as `0`, `"1.0"` or `"False"`. Else `None`."""
    if cell is None or isinstance(cell, (dict, list)):
        return None
    text = str(cell).strip().lower()
    try:
        return {1.0: True, 0.0: False}.get(float(text))
    except ValueError:
        return _TRUTH_WORDS.get(text)


def masked(part: Any) -> Masked:
    if not isinstance(part, str | Thought | ToolCall):
        cause = "an image is masked in a turn that has loss: give it a message of its own"
        raise BadRow(cause, RejectKind.LOSS_MASK)
    return Masked(part)


def _has_loss(fields: Mapping[str, Any], default: bool = True) -> bool:
    """Whether an assistant's message, or a part of it, has loss. One key that says no is enough."""
    votes = []
    for key, means_loss in MASK_KEYS.items():
        if key in fields and not is_empty(fields[key]):
            value = as_bool(fields[key])
            if value is None:
                shown = excerpt(fields[key])
                raise BadRow(f"a turn has the {key} {shown}: only 0 and 1 can be stored")
            votes.append(value == means_loss)
    return all(votes) if votes else default


def _use_masks_of_no_loss(fields: Mapping[str, Any]) -> None:
    """In a turn that never has loss, use the masks that say so, and leave any other unused."""
    for key, means_loss in MASK_KEYS.items():
        if key in fields and as_bool(fields[key]) in (None, means_loss):
            mark_unused(fields, key)


def _split_by_ranges(message: Mapping[str, Any], text: str) -> list[tuple[Any, bool]]:
    """`(piece, has loss)` as Axolotl's `train_detail` cuts a text. Empty if there is none.

    A range includes its `end_offset`, and what no range covers has no loss.
    """
    ranges = items_of(from_json(first_value(message, ("train_detail", "training_detail"))))
    if not ranges:
        return []
    if not all(map(_is_range, ranges)):
        cause = f"train_detail is not a list of ranges: {excerpt(ranges)}"
        raise BadRow(cause, RejectKind.LOSS_MASK)
    pieces = []
    done = 0
    for each in sorted(ranges, key=lambda each: each["begin_offset"]):
        begin = each["begin_offset"]
        end = each["end_offset"] + 1
        if not done <= begin < min(end, len(text)):
            cause = f"a range of train_detail overlaps another or is outside the text: {each}"
            raise BadRow(cause[:300], RejectKind.LOSS_MASK)
        pieces += [(text[done:begin], False), (text[begin:end], _has_loss(each))]
        done = end
    pieces.append((text[done:], False))
    return [(piece, loss) for piece, loss in pieces if piece]


def _is_range(item: Any) -> bool:
    keys = ("begin_offset", "end_offset")
    return isinstance(item, dict) and all(type(peek(item, key)) is int for key in keys)


def _apply_masks(with_loss: Sequence[tuple[Any, bool]], default: bool) -> tuple[list[Any], bool]:
    """From `(part, has loss)` pairs, a turn's parts and loss. Only a mix needs `Masked` parts."""
    losses = {loss for part, loss in with_loss if part != ""} or {default}
    if len(losses) == 1:
        return [part for part, _ in with_loss], losses.pop()
    return [part if loss else masked(part) for part, loss in with_loss], True
