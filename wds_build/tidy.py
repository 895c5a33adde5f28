"""The rules that hold for a trajectory of any row format, users' own included."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from wds_build.trajectory import BadRow, Image, MediaTurn, Trajectory, Video
from wds_load.format.sample import SAMPLE_KINDS
from wds_load.layout.turns import Thought

MAX_PARTS = 100_000

AnyPart = str | Thought | Image | Video


def tidy(trajectory: Trajectory) -> Trajectory:
    """Without outer white space and empty parts; a `BadRow` if nothing can be learnt from it."""
    if trajectory.kind not in SAMPLE_KINDS:
        raise BadRow(f"the kind {trajectory.kind!r} is not one of {', '.join(SAMPLE_KINDS)}")
    turns, rejected = _tidy_turns(trajectory.turns), _tidy_turns(trajectory.rejected)
    captions = tuple(filter(None, (_checked(caption).strip() for caption in trajectory.captions)))
    if not turns:
        raise BadRow("the row is empty", "empty text")
    if trajectory.kind in ("trajectory", "pair") and not any(turn.trained for turn in turns):
        raise BadRow("the row has no assistant's turn to learn from", "no response")
    if trajectory.rejected and not (rejected and rejected[0].trained):
        raise BadRow("the rejected continuation does not start with an assistant's turn")
    if sum(len(turn.parts) for turn in (*turns, *rejected)) + len(captions) > MAX_PARTS:
        raise BadRow(f"the row has more than {MAX_PARTS:,} parts", "too long")
    pid, row_id = _checked(str(trajectory.pid)), _checked(str(trajectory.id))
    return replace(
        trajectory, turns=turns, rejected=rejected, captions=captions, pid=pid, id=row_id
    )


def images_of(turns: Sequence[MediaTurn]) -> Iterator[tuple[Image, bool]]:
    """Every image and frame in order, and whether it is generated."""
    for turn in turns:
        for part in turn.parts:
            if isinstance(part, Image | Video):
                for image in part.frames if isinstance(part, Video) else [part]:
                    yield image, turn.trained


def _tidy_turns(turns: Sequence[MediaTurn]) -> tuple[MediaTurn, ...]:
    kept = []
    for turn in turns:
        if turn.role not in ("system", "user", "assistant"):
            raise BadRow(f"the role {turn.role!r} is not system, user or assistant")
        parts = _tidy_parts(turn)
        if parts:
            kept.append(replace(turn, parts=parts))
        elif turn.role != "system":
            raise BadRow(f"a turn of the {turn.role} is empty", "empty text")
    return tuple(kept)


def _tidy_parts(turn: MediaTurn) -> tuple[AnyPart, ...]:
    responding = turn.role == "assistant"
    parts: list[AnyPart] = []
    for part in [turn.parts] if isinstance(turn.parts, str) else turn.parts:
        if isinstance(part, str):
            before = parts.pop() if parts and isinstance(parts[-1], str) else ""
            parts.append(f"{before}{_checked(part)}")
        elif isinstance(part, Thought) and responding:
            if text := _checked(part.text).strip():
                parts.append(Thought(text))
        elif isinstance(part, Image) or (isinstance(part, Video) and part.frames):
            parts.append(part)
        else:
            raise BadRow(f"a turn of the {turn.role} cannot hold this {type(part).__name__}")
    for place, part in enumerate(parts):
        # A prompt keeps the white space beside its images; a response's pieces are each trimmed.
        if isinstance(part, str):
            part = part.lstrip() if responding or place == 0 else part
            parts[place] = part.rstrip() if responding or place + 1 == len(parts) else part
    return tuple(part for part in parts if part != "")


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise BadRow(f"text was expected, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise BadRow(f"a text holds half of a surrogate pair, {half!a}", "damaged text") from None
    return text
