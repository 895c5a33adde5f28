"""A trajectory as the chats that the layout takes: one, or for a preference pair two."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from wds_build.notices import Notice
from wds_build.trajectory import BadRow, Codes, MediaTurn, Still, Trajectory, Video, first_trained
from wds_load.format.record import TokenSequence
from wds_load.format.sample import Grid, Part
from wds_load.format.spans import Span
from wds_load.layout.assemble import Layout, assemble_interleaved, assembling
from wds_load.layout.runs import Tokenising
from wds_load.layout.turns import Chat, Clip, SizedPart, SizedTurn, Slot, ToolCall, Turn, unmasked
from wds_load.layout.writer import describe_part

# How far back from its end a prompt's tokens may depend on the text that follows it.
_MERGED_TOKENS = 8
# By the names in `TokenSequence.doubts`.
_NOTICES = {
    "thought": Notice(
        "thoughts that the template drops",
        "many keep only the last turn's, or none. To train on each, give each turn a row of its "
        "own, or give another --template",
    ),
    "think tags": Notice(
        "<think> tags that the template takes for text",
        "for the model's own form of a thought, put it in the message's reasoning_content",
    ),
    "system prompt": Notice(
        "system prompts that the template drops", "put that text in the user's turn"
    ),
    "text beside a call": Notice(
        "texts beside a call that the template drops", "it writes a turn's calls or its text"
    ),
    "list of tools": Notice(
        "lists of tools that the template drops", "describe the tools in the system prompt"
    ),
    "end token": Notice(
        "answers to which the template gives no end token",
        "the model does not learn to stop there, unless --answer-wrapper '{answer}TOKEN' adds one",
    ),
}


@dataclass(frozen=True)
class Use:
    """An image file or its codes, and how a row uses it. `frames` are those of its video, or 0."""

    file: Still
    role: str
    generated: bool
    frames: int


def media_of(trajectory: Trajectory) -> tuple[list[Use], list[tuple[int, ...]]]:
    """Every image once, and each sequence's places among them. A pair shares its prompt's."""
    chosen, *others = _branches(trajectory)
    images = [*_uses(chosen)]
    places = [tuple(range(len(images)))]
    if others:
        own = [*_uses(trajectory.rejected)]
        shared = len([*_uses(others[0])]) - len(own)
        places.append((*range(shared), *range(len(images), len(images) + len(own))))
        images += own
    return images, places


def lay_out(
    trajectory: Trajectory, grids: Sequence[Grid], layout: Layout
) -> Tokenising[list[TokenSequence]]:
    """The trajectory's token sequence, or two for a pair.

    `grids` are those of `media_of`'s images.
    """
    sequences, branches = [], _branches(trajectory)
    uses = media_of(trajectory)[1] if len(branches) > 1 else [tuple(range(len(grids)))]
    for turns, places in zip(branches, uses, strict=True):
        sized = _sized(turns, (grids[place] for place in places))
        if trajectory.kind == "document":
            return [assemble_interleaved(sized[0], layout)]
        chat = Chat(sized, trajectory.tools, awaits_answer=trajectory.kind == "prompt")
        sequences.append((yield from assembling(chat, layout, layout.vocabulary)))
    return _with_one_prefix(sequences) if trajectory.rejected else sequences


def unspoken_parts(trajectory: Trajectory) -> tuple[Part, ...]:
    """What a sample keeps as text and not as tokens: captions, and the answer to a prompt."""
    texts = [("caption", caption) for caption in trajectory.captions]
    if trajectory.kind == "prompt" and trajectory.turns[-1].role == "assistant":
        parts = map(unmasked, trajectory.turns[-1].parts)
        said = (part for part in parts if isinstance(part, str | ToolCall))
        texts += [("reference", describe_part(part, "assistant")[1].lstrip("\n")) for part in said]
    return tuple(Part(0, "none", kind, Span(0, 0), text) for kind, text in texts)


def template_notices(sequences: Sequence[TokenSequence]) -> tuple[Notice, ...]:
    return tuple(_NOTICES[doubt] for laid in sequences for doubt in laid.doubts)


def _branches(trajectory: Trajectory) -> list[Sequence[MediaTurn]]:
    turns = trajectory.turns
    if trajectory.kind == "prompt":
        asked = turns[:-1] if turns[-1].role == "assistant" else turns
        return [[replace(turn, loss=turn.role != "assistant") for turn in asked]]
    if trajectory.rejected:
        return [turns, [*turns[: first_trained(turns)], *trajectory.rejected]]
    return [turns]


def _uses(turns: Sequence[MediaTurn]) -> Iterator[Use]:
    for turn in turns:
        for part in turn.parts:
            if isinstance(part, Still):
                yield Use(part, turn.role, turn.trained, 0)
            elif isinstance(part, Video):
                yield from (Use(f, turn.role, turn.trained, len(part.frames)) for f in part.frames)


def _sized(turns: Sequence[MediaTurn], grids: Iterator[Grid]) -> list[SizedTurn]:
    sized: list[SizedTurn] = []
    for turn in turns:
        parts: list[SizedPart] = []
        for part in turn.parts:
            if isinstance(part, Video):
                own = [next(grids) for _ in part.frames]
                if isinstance(part.frames[0], Codes) and len(set(own)) > 1:
                    raise BadRow("the frames of a video differ in size", "wrong codes")
                parts.append(Clip(own[0], len(own), tuple(part.times)))
            else:
                parts.append(Slot(next(grids)) if isinstance(part, Still) else part)
        sized.append(Turn(turn.role, parts, turn.loss, turn.fields))
    return sized


def _with_one_prefix(sides: list[TokenSequence]) -> list[TokenSequence]:
    """Give a pair one prefix length. The prompt's last token may merge with only one answer."""
    end = min(side.prefix_length for side in sides)
    chosen, rejected = (side.input_ids[:end] for side in sides)
    end = int(np.append(chosen != rejected, True).argmax())

    def parts_before(side: TokenSequence) -> list[Part]:
        return [*takewhile(lambda part: part.span.end <= end, side.parts)]

    while parts_before(sides[0]) != parts_before(sides[1]):
        end -= 1
    if end < min(side.prefix_length for side in sides) - _MERGED_TOKENS:
        raise BadRow(
            "the chat template writes the pair's prompt differently before its two answers",
            "refused by the template",
        )
    return [replace(side, prefix_length=end) for side in sides]
