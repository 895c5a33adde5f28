"""A stored sample back to its chat, so that it can be laid out anew: the inverse of `assemble`.

A sample's parts say most of that. The rest is in its `details`, which most samples lack:

    {"tools": [...], "own_system": true,
     "turns": {"2": {"fields": {...}, "thoughts": ["inline"], "clips": [[8, [0.0, 0.5, ...]]]}}}

own_system   the row's own system turn equals the build's system prompt
options      the row's own variables for the template, as `chat_template_kwargs`
separate_texts   the template was given neighbouring texts as typed parts of their own
thoughts     each thought's form
clips        each video's number of frames, and their times
texts        whether each of the turn's texts came as ids
masked       the places of the turn's parts that have no loss
extents      of an interleaved document: the start and end of each image with its markers
prompt_end   from the writer: see `Sample.prompt`
ids          of a document that came as ids: `plain`, or `labelled` if it was kept exactly
held_out     from the builder: the sample is held out at any split score
answer       from the builder: the sample ends on its row's n-th answer, and later ones follow
dropped      from the builder: what the template left out, with the user's consent
"""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import Any

from wds_load.format.sample import Part, PlacedImage, Sample
from wds_load.format.spans import span_mask
from wds_load.layout.turns import (
    Chat,
    Clip,
    Masked,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    Tokens,
    ToolCall,
    Turn,
    unmasked,
)


def details_of(chat: Chat, own_system: bool) -> dict[str, Any]:
    """The `details` to store with a chat's sample."""
    turns = {str(number): _turn_details(turn) for number, turn in enumerate(chat.turns)}
    details = {"tools": list(chat.tools), "own_system": own_system, "turns": _filled(turns)}
    return _filled(details | {"options": dict(chat.options), "separate_texts": chat.separate_texts})


def disassemble(sample: Sample, system_prompt: str = "", with_ids: bool = False) -> Chat:
    """The sample's chat, without the `system_prompt` that its build added, up to any truncation.

    The slots and frames are in the order of `sample.images`. `with_ids` gives texts that came as
    ids as `Tokens`, since the tokenizer might split them otherwise.
    """
    details = sample.details
    images = iter(sample.images)
    ids = sample.stored_ids.tolist() if with_ids else []
    is_target = span_mask(sample.loss_spans, len(sample)) | sample.generated_sequence_mask
    in_turns = (part for part in sample.parts if part.kind not in ("caption", "reference"))
    turns: list[SizedTurn] = []
    for number, group in groupby(in_turns, lambda part: part.turn):
        stored = list(group)
        role = stored[0].role
        turn_details = details.get("turns", {}).get(str(number), {})
        masked = set(turn_details.get("masked", ()))
        parts = [
            Masked(part) if place in masked and isinstance(part, str | Thought | ToolCall) else part
            for place, part in enumerate(_restored_parts(stored, turn_details, images, ids))
        ]
        # A tokenizer may drop a whole text. The token after it, its turn's end, then tells.
        spans = (part.span for part in stored)
        targets = (is_target[span.start : max(span.end, span.start + 1)].any() for span in spans)
        loss = role != "assistant" or bool(masked) or any(targets)
        turns.append(Turn(role, parts, loss, turn_details.get("fields", {})))
    if turns[:1] == [Turn("system", [system_prompt])] and not details.get("own_system"):
        del turns[0]
    return Chat(
        turns,
        details.get("tools", ()),
        awaits_answer=sample.kind == "prompt",
        options=details.get("options", {}),
        separate_texts=details.get("separate_texts", False),
    )


def videos_of(sample: Sample) -> dict[range, Clip]:
    """The sample's videos, by their range of `sample.images`."""
    videos = {}
    first = 0
    for turn in disassemble(sample).turns:
        for part in turn.parts:
            if isinstance(part, Slot):
                first += 1
            elif isinstance(part, Clip):
                videos[range(first, first + part.frames)] = part
                first += part.frames
    return videos


def own_videos(sample: Sample) -> dict[range, Clip]:
    """Those of its videos that are in the model's own form, with merged frames."""
    # A frame that is merged into the one before has no positions.
    merged = {index for index, image in enumerate(sample.images) if not image.positions}
    videos = videos_of(sample) if merged else {}
    return {frames: clip for frames, clip in videos.items() if not merged.isdisjoint(frames)}


def _turn_details(turn: SizedTurn) -> dict[str, Any]:
    if len(turn.parts) == 1 and isinstance(turn.parts[0], str) and not turn.fields:
        return {}
    forms, clips, masked, texts = [], [], [], []
    for place, part in enumerate(turn.parts):
        if isinstance(part, Masked):
            masked.append(place)
        said = unmasked(part)
        if isinstance(said, Thought):
            forms.append(said.form)
        elif isinstance(said, Clip):
            clips.append([said.frames, list(said.times)])
        elif said and isinstance(said, str | Tokens):
            texts.append(isinstance(said, Tokens))
    details = {"fields": dict(turn.fields), "thoughts": forms if any(forms) else [], "clips": clips}
    return _filled(details | {"masked": masked, "texts": texts if any(texts) else []})


def _filled(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _restored_parts(
    stored: list[Part], details: Mapping[str, Any], images: Iterator[PlacedImage], ids: list[int]
) -> Iterator[SizedPart]:
    forms = iter(details.get("thoughts", ()))
    clips = iter(details.get("clips", ()))
    came_as_ids = iter(details.get("texts", ()) if ids else ())
    for kind, group in groupby(stored, lambda part: part.kind):
        same = list(group)
        if kind == "frame":
            left = len(same)
            while left > 0:
                # Neighbouring frames that the details do not list are one video.
                count, times = next(clips, (left, ()))
                frames = list(islice(images, min(count, left)))
                yield Clip(frames[0].grid, len(frames), tuple(times[: len(frames)]))
                left -= count
        elif kind == "image":
            yield from (Slot(next(images).grid) for _ in same)
        elif kind == "thought":
            yield from (Thought(part.text, next(forms, "")) for part in same)
        elif kind == "call":
            yield from (ToolCall(**json.loads(part.text)) for part in same)
        else:
            for part in (part for part in same if part.text or part.span.length):
                own_ids = ids[part.span.start : part.span.end]
                yield Tokens(own_ids, part.text) if next(came_as_ids, False) else part.text
