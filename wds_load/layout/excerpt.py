"""A stretch of a document as a sample of its own, with the images that lie inside it."""

from collections.abc import Iterable
from dataclasses import replace

from wds_load.format.record import TokenSequence, make_sample, origin_of
from wds_load.format.sample import Part, PlacedImage, Sample
from wds_load.format.spans import Span, Transition
from wds_load.layout.vocabulary import Vocabulary


def excerpt(record: Sample, window: Span, vocabulary: Vocabulary) -> Sample:
    """The window's tokens as a sample.

    No edge of the window may lie inside an image. Transitions that cross an edge are left out.
    """
    ids = record.stored_ids[window.start : window.end]

    def clipped(spans: Iterable[Span]) -> tuple[Span, ...]:
        edges = ((max(span.start, window.start), min(span.end, window.end)) for span in spans)
        return tuple(Span(start, end).moved(-window.start) for start, end in edges if start < end)

    kept = [number for number, image in enumerate(record.images) if clipped([image.span])]
    inside = [record.images[number] for number in kept]
    codes = Span(inside[0].code_span.start, inside[-1].code_span.end) if inside else Span(0, 0)
    images = tuple(
        PlacedImage.of(i.grid, clipped(i.spans), i.code_span.start - codes.start, i.generated)
        for i in inside
    )
    parts: list[Part] = []
    for part in record.parts:
        for span in clipped([part.span]):
            whole = span.length == part.span.length
            text = part.text if whole else vocabulary.decode(ids[span.start : span.end].tolist())
            parts.append(replace(part, span=span, text=text))
    transitions: list[Transition] = []
    for event in record.transitions:
        source, target = event.source_sequence_spans, event.target_sequence_spans
        if window.start <= source[0].start and target[-1].end <= window.end:
            visual = tuple(span.moved(-codes.start) for span in event.target_visual_spans)
            spans = clipped(source), clipped(target), visual
            transitions.append(Transition(len(transitions), event.direction, *spans))
    loss, width = clipped(record.loss_spans), record.code_spec.position_bytes
    prefix = loss[0].start if loss else len(ids)
    return make_sample(
        origin_of(record),
        TokenSequence(ids, prefix, loss, images, tuple(parts), tuple(transitions)),
        pad_id=record.record["pad_id"],
        code_spec=record.code_spec,
        codes=record.record["codes"][codes.start * width : codes.end * width],
        pixels=record.image_bytes[kept[0] : kept[-1] + 1] if kept else (),
        kind=record.kind,
        cap=record.long_edge_cap,
        columns=record.columns,
    )
