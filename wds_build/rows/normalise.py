"""The checks and the clean-up that every trajectory passes, whichever format made it.

A user's format may return anything, so no type is taken on trust here.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wds_build.trajectory import (
    CHAT_KINDS,
    BadRow,
    Codes,
    Ids,
    Image,
    MediaTurn,
    Part,
    RejectKind,
    Still,
    Trajectory,
    Video,
)
from wds_load.format.sample import IGNORE_INDEX, SAMPLE_KINDS
from wds_load.format.spans import Ints
from wds_load.layout.turns import (
    Masked,
    Thought,
    ToolCall,
    Turn,
    changed,
    is_blank,
    joined_texts,
    unmasked,
)

MAX_PARTS = 100_000
MAX_NESTING = 64

# The media that views expect in each kind of record.
_RECORD_MEDIA: dict[str, list[type]] = {
    "text": [],
    "caption": [Image],
    "edit": [Image, Image],
    "video": [Video],
}


def normalise(trajectory: Trajectory, trim: bool = False) -> Trajectory:
    """The trajectory checked, and without its empty parts. Raises `BadRow` if it teaches nothing.

    With `trim`, texts lose their outer white space.
    """
    kind = trajectory.kind
    if kind not in SAMPLE_KINDS:
        raise BadRow(f"the kind {kind!r} is not one of {', '.join(SAMPLE_KINDS)}")
    turns = _normalise_turns(trajectory.turns, trim)
    if kind not in CHAT_KINDS:
        turns = tuple(replace(turn, parts=tuple(joined_texts(turn.parts))) for turn in turns)
    rejected = _normalise_turns(trajectory.rejected, trim)
    captions = [text for text in _as_sequence(trajectory.captions) if _valid_text(text).strip()]

    asks_nothing = kind == "prompt" and all(turn.role != "user" for turn in turns)
    if asks_nothing or all(is_blank(part) for turn in turns for part in turn.parts):
        raise BadRow("the row is empty", RejectKind.EMPTY_TEXT)
    needs_loss = bool(rejected) or kind in ("trajectory", "pair")
    if needs_loss and not any(turn.trained for turn in turns):
        raise BadRow(
            "the row has no assistant's turn to learn from (--prompts-only takes prompts alone)",
            RejectKind.NO_RESPONSE,
        )
    is_pair = bool(trajectory.rejected) or kind == "pair"
    if is_pair and not (rejected and rejected[0].trained):
        raise BadRow("the rejected continuation does not start with an assistant's turn")
    if sum(len(turn.parts) for turn in (*turns, *rejected)) + len(captions) > MAX_PARTS:
        raise BadRow(f"the row has more than {MAX_PARTS:,} parts", RejectKind.TOO_LONG)
    parts = (part for turn in (*turns, *rejected) for part in turn.parts)
    if kind != "text" and any(isinstance(part, Ids) and part.labels for part in parts):
        raise BadRow("Ids take labels only in a record of the kind text", RejectKind.WRONG_IDS)
    if kind == "document":
        _check_document(turns, rejected)
    elif kind in _RECORD_MEDIA:
        _check_record(kind, turns, rejected)

    return changed(
        trajectory,
        turns=turns,
        rejected=rejected,
        captions=tuple(text.strip() if trim else text for text in captions),
        tools=tuple(_json_object(tool, "a tool") for tool in _as_sequence(trajectory.tools)),
        template_options=_json_object(trajectory.template_options, "the template's options"),
        task=trajectory.task and _valid_text(str(trajectory.task)),
        pid=_valid_text(str(trajectory.pid)),
        id=_valid_text(str(trajectory.id)),
        sample_id=_valid_text(str(trajectory.sample_id)),
    )


def as_prompt(trajectory: Trajectory) -> Trajectory:
    """The chat as a prompt, for `--prompts-only`. Of a pair, the chosen answer is kept."""
    if trajectory.kind not in CHAT_KINDS:
        raise BadRow(
            f"--prompts-only takes chats, and this is a record of the kind {trajectory.kind}"
        )
    turns = _as_sequence(trajectory.turns)
    last = turns[-1] if turns else None
    # Rows for evaluation often end on an empty answer.
    if isinstance(last, Turn) and last.role == "assistant" and not _normalise_parts(last, False):
        turns = turns[:-1]
    return replace(trajectory, turns=turns, kind="prompt", rejected=())


def _check_document(turns: Sequence[MediaTurn], rejected: Sequence[MediaTurn]) -> None:
    is_one_turn = [turn.role for turn in turns] in (["user"], ["assistant"])
    is_plain = all(isinstance(part, str | Still | Ids) for turn in turns for part in turn.parts)
    if rejected or not is_one_turn or not is_plain:
        raise BadRow("a document must be one turn of texts and images, and nothing rejected")


def _check_record(kind: str, turns: Sequence[MediaTurn], rejected: Sequence[MediaTurn]) -> None:
    media = (part for turn in turns for part in turn.parts if isinstance(part, Still | Video))
    found = [Image if isinstance(part, Codes) else type(part) for part in media]
    wanted = _RECORD_MEDIA[kind]
    has_extra_text = kind == "text" and [len(turn.parts) for turn in turns] != [1]
    if found != wanted or rejected or has_extra_text:
        holds = " and ".join(f"one {each.__name__}" for each in wanted) or "one text alone"
        raise BadRow(f"a record of the kind {kind} must hold {holds}, and nothing rejected")


def _as_sequence(items: Any) -> Sequence[Any]:
    """A user's format may give one item where a list is meant."""
    return items if isinstance(items, (list, tuple)) else [items]


def _normalise_turns(turns: Sequence[MediaTurn], trim: bool) -> tuple[MediaTurn, ...]:
    kept: list[MediaTurn] = []
    for turn in _as_sequence(turns):
        if not isinstance(turn, Turn):
            raise BadRow(f"a Turn was expected, not {type(turn).__name__}")
        if turn.role not in ("system", "user", "assistant", "tool"):
            raise BadRow(f"the role {turn.role!r} is not system, user, assistant or tool")
        parts = _normalise_parts(turn, trim)
        if parts or _may_be_blank(turn, trim):
            fields = _json_object(turn.fields, "a turn's fields")
            kept.append(Turn(turn.role, parts, turn.loss, fields))
        elif turn.role != "system":
            raise BadRow(f"a turn of the {turn.role} is empty", RejectKind.EMPTY_TEXT)
    return tuple(kept)


def _may_be_blank(turn: MediaTurn, trim: bool) -> bool:
    """A tool may well return nothing, and a blank system turn overrides a template's own."""
    return turn.role == "tool" or (turn.role == "system" and not trim)


def _normalise_parts(turn: MediaTurn, trim: bool) -> tuple[Part, ...]:
    given = _as_sequence(turn.parts)
    if len(given) == 1 and type(text := given[0]) is str and text.strip() and not trim:
        return (_valid_text(text),)  # only for speed
    is_response = turn.role == "assistant"
    parts: list[Part] = []
    for part in given:
        if isinstance(part, str):
            parts.append(_valid_text(part))
        elif is_response and isinstance(part, Thought):
            parts += _normalise_thought(part, trim)
        elif is_response and isinstance(part, Masked) and isinstance(part.part, Thought):
            parts += map(Masked, _normalise_thought(part.part, trim))
        elif is_response and isinstance(part, Masked) and isinstance(part.part, str):
            if _valid_text(part.part):
                parts.append(part)
        elif is_response and isinstance(part, Masked) and isinstance(part.part, ToolCall):
            parts.append(Masked(_normalise_call(part.part)))
        elif is_response and isinstance(part, ToolCall):
            parts.append(_normalise_call(part))
        elif isinstance(part, Ids):
            parts += _normalise_ids(part)
        elif isinstance(part, Still) or (isinstance(part, Video) and part.frames):
            parts.append(part)
        else:
            raise BadRow(f"a turn of the {turn.role} cannot hold this {type(part).__name__}")
    # Some templates write a message's text parts otherwise than one text, so they stay apart.
    parts = joined_texts(parts) if trim else [part for part in parts if part != ""]
    if all(map(is_blank, parts)) and not _may_be_blank(turn, trim):
        return ()
    for index, part in enumerate(parts):
        if isinstance(part, str) and (trim or (is_response and part.isspace())):
            parts[index] = _trim_text(part, index, parts, is_response)
    return tuple(part for part in parts if part != "")


def _trim_text(text: str, index: int, parts: Sequence[Part], is_response: bool) -> str:
    """`text`, which is `parts[index]`, trimmed. A prompt keeps the white space beside images."""
    neighbours = parts[max(0, index - 1) : index + 2]
    if sum(isinstance(unmasked(part), str) for part in neighbours) > 1:
        return text  # the two are pieces of one text
    if is_response or index == 0:
        text = text.lstrip()
    if is_response or index == len(parts) - 1:
        text = text.rstrip()
    return text


def _normalise_thought(thought: Thought, trim: bool) -> list[Thought]:
    """The thought, or nothing if it is blank."""
    stripped = _valid_text(thought.text).strip()
    if trim:
        return [Thought(stripped)] if stripped else []
    # An empty pair of tags is how rows say that a model should not think.
    return [thought] if stripped or thought.form == "inline" else []


def _normalise_ids(part: Ids) -> list[Ids]:
    """The part with lists of integers, or nothing if it is empty."""
    ids = integers(part.array, "Ids")
    if part.labels is None:
        return [Ids(ids.tolist())] if len(ids) else []
    labels = integers(part.labels, "labels", len(ids))
    if ((labels != ids) & (labels != IGNORE_INDEX)).any():
        raise BadRow("labels must be the ids themselves, unshifted, or -100", RejectKind.WRONG_IDS)
    return [Ids(ids.tolist(), labels.tolist())] if len(ids) else []


def integers(cell: Any, name: str, count: int | None = None) -> Ints:
    """A list, an array or a tensor of whole numbers, `count` of them if given. Raises `BadRow`."""
    values = cell.tolist() if hasattr(cell, "tolist") else cell
    if not isinstance(values, Sequence) or not set(map(type, values)) <= {int, bool}:
        raise BadRow(f"{name} must be a flat list of whole numbers", RejectKind.WRONG_IDS)
    if count not in (None, len(values)):
        raise BadRow(f"{name} has {len(values)} values for {count} ids", RejectKind.WRONG_IDS)
    try:
        return np.array(list(values), np.int64)
    except OverflowError:
        raise BadRow(f"{name} has a number that is no token's id", RejectKind.WRONG_IDS) from None


def _normalise_call(call: ToolCall) -> ToolCall:
    if not _valid_text(call.name).strip():
        raise BadRow("a call names no tool", RejectKind.TOOL_CALL)
    if isinstance(call.arguments, str):
        return ToolCall(call.name, _valid_text(call.arguments), _valid_text(call.id))
    arguments = _json_object(call.arguments, "a call's arguments")
    return ToolCall(call.name, arguments, _valid_text(call.id))


def _json_object(value: Any, name: str) -> dict[str, Any]:
    """A mapping as plain JSON values, which is how a sample stores it."""
    if not isinstance(value, Mapping):
        raise BadRow(f"{name} must be a mapping, not {type(value).__name__}", RejectKind.TOOL_CALL)
    if not value:
        return {}
    if _is_too_deep(value):
        raise BadRow(f"{name} is nested more than {MAX_NESTING} deep", RejectKind.TOOL_CALL)
    try:
        text = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BadRow(f"{name} is not JSON: {error}", RejectKind.TOOL_CALL) from None
    return dict(json.loads(_valid_text(text)))


def _is_too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return any(levels == 1 or _is_too_deep(item, levels - 1) for item in items)


def _valid_text(text: str) -> str:
    """The text as it is. Raises `BadRow` unless it is a string that UTF-8 can hold."""
    if not isinstance(text, str):
        raise BadRow(f"text was expected, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"a text holds half of a surrogate pair, {text[error.start]!a}"
        raise BadRow(cause, RejectKind.DAMAGED_TEXT) from None
    return text
