"""The inverse of `assemble`: a sample's turns and images, so that it can be laid out anew."""

import json
from collections.abc import Iterator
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
    ToolCall,
    Turn,
)


def disassemble(sample: Sample, system_prompt: str = "") -> Chat:
    """The sample's chat, without the `system_prompt` that its build added, up to any truncation.

    The slots and frames are in the order of `sample.images`.
    """
    details, images = sample.details, iter(sample.images)
    taught = span_mask(sample.loss_spans, len(sample)) | sample.generated_sequence_mask
    said = (part for part in sample.parts if part.kind not in ("caption", "reference"))
    turns: list[SizedTurn] = []
    for number, group in groupby(said, lambda part: part.turn):
        parts, own = [*group], details.get("turns", {}).get(str(number), {})
        role = parts[0].role
        loss = role != "assistant" or any(taught[p.span.start : p.span.end].any() for p in parts)
        masked = set(own.get("masked", ()))
        content = [
            Masked(part) if place in masked and isinstance(part, str | Thought) else part
            for place, part in enumerate(_parts(parts, own, images))
        ]
        turns.append(Turn(role, content, loss or bool(masked), own.get("fields", {})))
    if turns[:1] == [Turn("system", [system_prompt])] and not details.get("own_system"):
        del turns[0]
    return Chat(turns, details.get("tools", ()), sample.kind == "prompt")


def _parts(
    parts: list[Part], details: dict[str, Any], images: Iterator[PlacedImage]
) -> Iterator[SizedPart]:
    forms, clips = iter(details.get("thoughts", ())), iter(details.get("clips", ()))
    for kind, group in groupby(parts, lambda part: part.kind):
        same = [*group]
        if kind == "frame":
            # A sample of format version 1 lists no videos, so neighbouring frames are one.
            left = len(same)
            while left > 0:
                count, times = next(clips, (left, ()))
                frames = [*islice(images, min(count, left))]
                yield Clip(frames[0].grid, len(frames), tuple(times[: len(frames)]))
                left -= count
        elif kind == "image":
            yield from (Slot(next(images).grid) for _ in same)
        elif kind == "thought":
            yield from (Thought(part.text, next(forms, "")) for part in same)
        elif kind == "call":
            yield from (ToolCall(**json.loads(part.text)) for part in same)
        else:
            yield from (part.text for part in same if part.text)
