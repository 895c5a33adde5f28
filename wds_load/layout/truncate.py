"""Cutting a completion's end to fit a length."""

from dataclasses import replace

from wds_load.format.record import TokenSequence
from wds_load.format.sample import Part
from wds_load.format.spans import Span
from wds_load.layout.vocabulary import Vocabulary


def truncate(laid: TokenSequence, limit: int, vocabulary: Vocabulary) -> TokenSequence | None:
    """At most `limit` tokens, or `None` if nothing with loss would remain.

    An image stays whole or goes with its marker, no end token is added, and the result ends on
    the last token that teaches anything.
    """
    if len(laid.input_ids) <= limit:
        return laid
    end = limit
    for extent in laid.image_extents:
        if extent.start < end < extent.end:
            end = extent.start
    images = [
        (image, extent)
        for image, extent in zip(laid.images, laid.image_extents, strict=True)
        if extent.end <= end
    ]
    taught = [min(span.end, end) for span in laid.loss_spans if span.start < end]
    taught += [extent.end for image, extent in images if image.generated]
    if not taught:
        return None
    end = max(taught)

    def clip(spans: tuple[Span, ...], to: int = end) -> tuple[Span, ...]:
        return tuple(Span(span.start, min(span.end, to)) for span in spans if span.start < to)

    def shorten(part: Part) -> Part:
        if part.span.end <= end:
            return part
        text = vocabulary.decode(laid.input_ids[part.span.start : end].tolist())
        # A call that is cut is no longer JSON.
        part = replace(part, kind="answer") if part.kind == "call" else part
        return replace(part, span=Span(part.span.start, end), text=text)

    kept = tuple(image for image, extent in images if extent.end <= end)
    positions = kept[-1].code_span.end if kept else 0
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
    return replace(
        laid,
        input_ids=laid.input_ids[:end],
        loss_spans=clip(laid.loss_spans),
        images=kept,
        parts=parts,
        transitions=transitions,
        cut=len(laid.input_ids) - end,
        image_extents=laid.image_extents[: len(kept)],
    )
