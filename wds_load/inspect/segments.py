"""A sample's ids as stretches that are alike in loss, in kind and in the transitions they serve.

The text is decoded from the ids, so it is what the model sees and not what the source row said.
Only where there is no tokenizer does the row's text stand in.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from wds_load.format.sample import Sample
from wds_load.format.spans import Span, span_mask
from wds_load.layout.vocabulary import Vocabulary

_REPLACEMENT = "\ufffd"


@dataclass(frozen=True)
class Segment:
    """`kind` is `text`, `control` (one added token), `image`, or `ids` that have no text."""

    start: int
    end: int
    kind: str
    loss: bool
    text: str = ""
    image: int | None = None


def segments_of(sample: Sample, vocabulary: Vocabulary | None) -> Iterator[Segment]:
    """Every token is in exactly one. They are decoded as they are asked for."""
    ids = sample.input_ids
    loss = span_mask(sample.loss_spans, len(ids))
    images = np.full(len(ids), -1)
    for number, image in enumerate(sample.images):
        for span in image.spans:
            images[span.start : span.end] = number
    spans = [*sample.loss_spans, *(span for image in sample.images for span in image.spans)]
    for event in sample.transitions:
        spans += (*event.source_sequence_spans, *event.target_sequence_spans)
    if vocabulary:
        control = np.isin(ids, list(vocabulary.added.values()))
        alone = np.flatnonzero((control | (ids >= vocabulary.size)) & (images < 0))
        spans += (Span(place, place + 1) for place in alone.tolist())
    else:
        texts = {part.span: part.text for part in sample.parts if part.text and part.span.length}
        spans += texts
    edges = sorted({0, len(ids), *(edge for span in spans for edge in (span.start, span.end))})
    for start, end in pairwise(edges):
        taught, own = bool(loss[start]), ids[start:end].tolist()
        if images[start] >= 0:
            yield Segment(start, end, "image", taught, image=int(images[start]))
        elif vocabulary and own[0] < vocabulary.size:
            kind = "control" if control[start] else "text"
            yield Segment(start, end, kind, taught, _decode(vocabulary, own, not start))
        elif not vocabulary and Span(start, end) in texts:
            yield Segment(start, end, "text", taught, texts[Span(start, end)])
        else:
            yield Segment(start, end, "ids", taught, " ".join(map(str, own)))


def within(segments: Sequence[Segment], span: Span) -> range:
    """The places of the segments that make up one of a transition's spans."""
    first, last = (bisect_left(segments, e, key=lambda s: s.start) for e in (span.start, span.end))
    return range(first, last)


def _decode(vocabulary: Vocabulary, ids: list[int], at_start: bool) -> str:
    # SentencePiece decoders drop a space that opens their input, so the input opens with a token.
    lead = [] if at_start or not 0 <= vocabulary.eos_id < vocabulary.size else [vocabulary.eos_id]
    skipped = len(vocabulary.decode(lead))
    text = vocabulary.decode(lead + ids)[skipped:]
    if not text.strip(_REPLACEMENT):
        # One character cut short by truncation makes a byte decoder give up on the whole run.
        for cut in (1, 2, 3):
            if (whole := vocabulary.decode(lead + ids[:-cut])[skipped:]).strip(_REPLACEMENT):
                return whole + _REPLACEMENT
    return text
