"""The rules that hold for a trajectory of any row format, users' own included."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wds_build.trajectory import BadRow, Codes, Image, MediaTurn, Still, Trajectory, Video
from wds_load.format.sample import SAMPLE_KINDS
from wds_load.layout.turns import Masked, Thought, ToolCall, Turn, is_blank, joined_texts

MAX_PARTS = 100_000
MAX_NESTING = 64

_RECORD_MEDIA: dict[str, list[type]] = {
    "text": [],
    "caption": [Image],
    "edit": [Image, Image],
    "video": [Video],
}

AnyPart = str | Thought | Masked | ToolCall | Still | Video


def as_prompt(trajectory: Trajectory) -> Trajectory:
    """The chat as a prompt, for `--prompts-only`. Of a pair, the chosen answer is kept."""
    if trajectory.kind not in ("trajectory", "pair", "prompt"):
        raise BadRow(
            f"--prompts-only takes chats, and this is a record of the kind {trajectory.kind}"
        )
    *asked, last = _listed(trajectory.turns) or [None]
    # Rows for evaluation often hold an empty place for the answer.
    blank = isinstance(last, Turn) and last.role == "assistant" and not _tidy_parts(last, False)
    return replace(
        trajectory, turns=asked if blank else trajectory.turns, kind="prompt", rejected=()
    )


def tidy(trajectory: Trajectory, trim: bool = False) -> Trajectory:
    """The trajectory checked and without its empty parts. Raises `BadRow` if it teaches nothing.

    With `trim`, texts lose their outer white space.
    """
    if trajectory.kind not in SAMPLE_KINDS:
        raise BadRow(f"the kind {trajectory.kind!r} is not one of {', '.join(SAMPLE_KINDS)}")
    turns, rejected = (_tidy_turns(each, trim) for each in (trajectory.turns, trajectory.rejected))
    written = (caption for caption in _listed(trajectory.captions) if _checked(caption).strip())
    captions = tuple(caption.strip() if trim else caption for caption in written)
    if not any(turn.parts for turn in turns) or (
        trajectory.kind == "prompt" and all(t.role != "user" for t in turns)
    ):
        raise BadRow("the row is empty", "empty text")
    if (rejected or trajectory.kind in ("trajectory", "pair")) and not any(
        t.trained for t in turns
    ):
        raise BadRow(
            "the row has no assistant's turn to learn from (--prompts-only takes prompts alone)",
            "no response",
        )
    if (trajectory.rejected or trajectory.kind == "pair") and not (
        rejected and rejected[0].trained
    ):
        raise BadRow("the rejected continuation does not start with an assistant's turn")
    if sum(len(turn.parts) for turn in (*turns, *rejected)) + len(captions) > MAX_PARTS:
        raise BadRow(f"the row has more than {MAX_PARTS:,} parts", "too long")
    _check_record(trajectory.kind, turns, rejected)
    return replace(
        trajectory,
        turns=turns,
        rejected=rejected,
        captions=captions,
        tools=tuple(_json_object(tool, "a tool") for tool in _listed(trajectory.tools)),
        task=trajectory.task and _checked(str(trajectory.task)),
        pid=_checked(str(trajectory.pid)),
        id=_checked(str(trajectory.id)),
        sample_id=_checked(str(trajectory.sample_id)),
    )


def _check_record(kind: str, turns: Sequence[MediaTurn], rejected: Sequence[MediaTurn]) -> None:
    """Refuse a record that does not hold what views expect of its kind."""
    if kind == "document":
        plain = all(isinstance(part, str | Still) for turn in turns for part in turn.parts)
        if rejected or not plain or [t.role for t in turns] not in (["user"], ["assistant"]):
            raise BadRow("a document must be one turn of texts and images, and nothing rejected")
    if kind not in _RECORD_MEDIA:
        return
    parts = (part for turn in turns for part in turn.parts if isinstance(part, Still | Video))
    media = [Image if isinstance(part, Codes) else type(part) for part in parts]
    wanted = _RECORD_MEDIA[kind]
    if media != wanted or rejected or (kind == "text" and [len(t.parts) for t in turns] != [1]):
        holds = " and ".join(f"one {each.__name__}" for each in wanted) or "one text alone"
        raise BadRow(f"a record of the kind {kind} must hold {holds}, and nothing rejected")


def _listed(items: Any) -> Sequence[Any]:
    """The items as a list, since a user's format may give one item where a list is meant."""
    return items if isinstance(items, list | tuple) else [items]


def _tidy_turns(turns: Sequence[MediaTurn], trim: bool) -> tuple[MediaTurn, ...]:
    kept: list[MediaTurn] = []
    for turn in _listed(turns):
        if not isinstance(turn, Turn):
            raise BadRow(f"a Turn was expected, not {type(turn).__name__}")
        if turn.role not in ("system", "user", "assistant", "tool"):
            raise BadRow(f"the role {turn.role!r} is not system, user, assistant or tool")
        parts = _tidy_parts(turn, trim)
        # A tool may well return nothing, and an empty system turn overrides a template's own.
        if parts or turn.role == "tool" or (turn.role == "system" and not (kept or trim)):
            kept.append(
                replace(turn, parts=parts, fields=_json_object(turn.fields, "a turn's fields"))
            )
        elif turn.role != "system":
            raise BadRow(f"a turn of the {turn.role} is empty", "empty text")
    return tuple(kept)


def _tidy_parts(turn: MediaTurn, trim: bool) -> tuple[AnyPart, ...]:
    responding = turn.role == "assistant"
    parts: list[AnyPart] = []
    for part in _listed(turn.parts):
        if isinstance(part, str):
            parts.append(_checked(part))
        elif isinstance(part, Thought) and responding:
            parts += _tidy_thought(part, trim)
        elif isinstance(part, Masked) and responding and isinstance(part.part, str | Thought):
            parts += map(Masked, _tidy_masked(part.part, trim))
        elif isinstance(part, ToolCall) and responding:
            parts.append(_tidy_call(part))
        elif isinstance(part, Still) or (isinstance(part, Video) and part.frames):
            parts.append(part)
        else:
            raise BadRow(f"a turn of the {turn.role} cannot hold this {type(part).__name__}")
    parts = joined_texts(parts)
    if all(is_blank(part) for part in parts):
        return ()
    for place, part in enumerate(parts):
        # A prompt keeps the white space beside its images; a response's pieces are each trimmed.
        if isinstance(part, str) and (trim or (responding and part.isspace())):
            beside = parts[max(0, place - 1) : place + 2]
            if any(isinstance(other, Masked) and isinstance(other.part, str) for other in beside):
                continue  # The two are pieces of one text.
            part = part.lstrip() if responding or place == 0 else part
            parts[place] = part.rstrip() if responding or place + 1 == len(parts) else part
    return tuple(part for part in parts if part != "")


def _tidy_thought(thought: Thought, trim: bool) -> list[Thought]:
    # An empty pair of tags is how rows say that a model should not think.
    if _checked(thought.text).strip() or (thought.form == "inline" and not trim):
        return [Thought(thought.text.strip()) if trim else thought]
    return []


def _tidy_masked(part: str | Thought, trim: bool) -> Sequence[str | Thought]:
    if isinstance(part, Thought):
        return _tidy_thought(part, trim)
    return [part] if _checked(part) else []


def _tidy_call(call: ToolCall) -> ToolCall:
    if not _checked(call.name).strip():
        raise BadRow("a call names no tool", "tool call")
    given = call.arguments
    arguments = (
        _checked(given) if isinstance(given, str) else _json_object(given, "a call's arguments")
    )
    return ToolCall(call.name, arguments, _checked(call.id))


def _json_object(value: Any, name: str) -> dict[str, Any]:
    """A mapping as plain JSON values, which is how a sample stores it."""
    if not isinstance(value, Mapping):
        raise BadRow(f"{name} must be a mapping, not {type(value).__name__}", "tool call")
    if not value:
        return {}
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        nested = (
            v.values() if isinstance(v, Mapping) else v
            for v in level
            if isinstance(v, Mapping | list | tuple)
        )
        if not (level := [item for items in nested for item in items]):
            break
    else:
        raise BadRow(f"{name} is nested more than {MAX_NESTING} deep", "tool call")
    try:
        text = json.dumps(dict(value), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BadRow(f"{name} is not JSON: {error}", "tool call") from None
    return dict(json.loads(_checked(text)))


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise BadRow(f"text was expected, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise BadRow(f"a text holds half of a surrogate pair, {half!a}", "damaged text") from None
    return text
