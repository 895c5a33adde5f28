"""Cutting a completion's end to fit a length."""

from dataclasses import replace

from wds_load.format.record import Laid
from wds_load.format.sample import Part
from wds_load.format.spans import Span
from wds_load.layout.vocabulary import Vocabulary


def truncate(laid: Laid, limit: int, vocabulary: Vocabulary) -> Laid | None:
    """At most `limit` tokens, or `None` if nothing with loss would remain.

    An image stays whole or goes with its marker, no end token is added, and the result ends on
    the last token that teaches anything.
    """
    if len(laid.input_ids) <= limit:
        return laid
    end = limit
    before = laid.prefix_length
    for part in laid.parts:
        is_image = part.kind in ("image", "frame")
        if is_image and before <= end <= part.span.end:
            end = before
        if part.span.start >= laid.prefix_length:
            # `</think>` and `<|vision_end|>` close their parts.
            before = part.span.end + (is_image or part.kind == "thought")
    taught = [min(span.end, end) for span in laid.loss_spans if span.start < end]
    taught += [i.span.end + 1 for i in laid.images if i.generated and i.span.end < end]
    if not taught:
        return None
    end = max(taught)

    def clip(spans: tuple[Span, ...], to: int = end) -> tuple[Span, ...]:
        return tuple(Span(span.start, min(span.end, to)) for span in spans if span.start < to)

    def shorten(part: Part) -> Part:
        if part.span.end <= end:
            return part
        text = vocabulary.decode(laid.input_ids[part.span.start : end].tolist())
        return replace(part, span=Span(part.span.start, end), text=text)

    images = tuple(image for image in laid.images if image.span.end < end)
    positions = images[-1].code_span.end if images else 0
    transitions = tuple(
        replace(
            event,
            target_sequence_spans=clip(event.target_sequence_spans),
            target_visual_spans=clip(event.target_visual_spans, positions),
        )
        for event in laid.transitions
        if clip(event.target_sequence_spans)
    )
    parts = tuple(shorten(part) for part in laid.parts if part.span.start < end)
    cut = len(laid.input_ids) - end
    loss = clip(laid.loss_spans)
    return Laid(laid.input_ids[:end], laid.prefix_length, loss, images, parts, transitions, cut)
