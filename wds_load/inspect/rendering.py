"""A sample made readable: as JSON, as segments of decoded text, and as pictures."""

import io
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from wds_load.codecs.decoding import Decoder, open_decoder
from wds_load.errors import DatasetError
from wds_load.format.manifest import Manifest
from wds_load.format.sample import Sample, open_picture
from wds_load.format.spans import Span, span_mask
from wds_load.layout.codes import BUILTIN
from wds_load.layout.vocabulary import Vocabulary
from wds_load.terminal import Answer

# A thumbnail is not worth more than a few hundred MB of decoded pixels.
MAX_THUMBNAIL_PIXELS = 50_000_000
THUMBNAIL_SIDES = (1280, 896, 640, 384)
_REPLACEMENT = "\ufffd"


def identity_fields(sample: Sample) -> Answer:
    """What says which sample this is, as JSON: the same in `show --json` and in `export`."""
    return {
        "sample_id": sample.sample_id,
        "task": sample.task,
        "split": sample.split,
        "kind": sample.kind,
        "source": dict(sample.source),
        "columns": sample.columns,
    }


def sequence_fields(sample: Sample) -> Answer:
    """One sequence of a sample as JSON; a preference pair has two. A span is `[start, end]`."""
    return {
        "prefix_length": sample.prefix_length,
        "truncated_tokens": sample.truncated_tokens,
        "input_ids": sample.input_ids.tolist(),
        "labels": sample.labels.tolist(),
        "loss_spans": _pairs(sample.loss_spans),
        "image_grid_thw": sample.image_grid_thw.tolist(),
        "images": [
            {
                "generated": image.generated,
                "width": image.grid.size[0],
                "height": image.grid.size[1],
                "positions": image.positions,
                "span": _pair(image.span),
                "spans": _pairs(image.spans),
                "code_span": _pair(image.code_span),
            }
            for image in sample.images
        ],
        "parts": [vars(part) | {"span": _pair(part.span)} for part in sample.parts],
        "transitions": [
            {
                "index": event.index,
                "direction": event.direction,
                "source_sequence_spans": _pairs(event.source_sequence_spans),
                "target_sequence_spans": _pairs(event.target_sequence_spans),
                "target_visual_spans": _pairs(event.target_visual_spans),
                "target_steps": event.target_steps,
            }
            for event in sample.transitions
        ],
    }


def _pair(span: Span) -> list[int]:
    return [span.start, span.end]


def _pairs(spans: Iterable[Span]) -> list[list[int]]:
    return [_pair(span) for span in spans]


@dataclass(frozen=True)
class Segment:
    """A stretch of a sample's ids that are alike in loss, in kind and in their transitions.

    `kind` is `text`, `control` (one added token), `image`, or `ids` that have no text.
    """

    start: int
    end: int
    kind: str
    loss: bool
    text: str = ""
    image: int | None = None


def segments_of(sample: Sample, vocabulary: Vocabulary | None) -> Iterator[Segment]:
    """A sample's segments in order, which hold every token once. Each is decoded when it is taken.

    The text is decoded from the ids, so it is what the model sees and not what the source row
    said. Only where there is no tokenizer does the row's text stand in.
    """
    ids = sample.input_ids
    loss = span_mask(sample.loss_spans, len(ids))
    # For each token, the number of its image, or -1.
    images = np.full(len(ids), -1)
    # A segment ends at every edge of one of these.
    spans = [*sample.loss_spans]
    for number, image in enumerate(sample.images):
        spans += image.spans
        for span in image.spans:
            images[span.start : span.end] = number
    for event in sample.transitions:
        spans += (*event.source_sequence_spans, *event.target_sequence_spans)
    if vocabulary:
        is_control = np.isin(ids, list(vocabulary.added.values()))
        stands_alone = (is_control | (ids >= vocabulary.size)) & (images < 0)
        spans += (Span(at, at + 1) for at in np.flatnonzero(stands_alone).tolist())
    else:
        texts = {part.span: part.text for part in sample.parts if part.text and part.span.length}
        spans += texts
    edges = sorted({0, len(ids), *(edge for span in spans for edge in (span.start, span.end))})

    for start, end in pairwise(edges):
        has_loss = bool(loss[start])
        own_ids = ids[start:end].tolist()
        if images[start] >= 0:
            yield Segment(start, end, "image", has_loss, image=int(images[start]))
        elif vocabulary and own_ids[0] < vocabulary.size:
            kind = "control" if is_control[start] else "text"
            yield Segment(start, end, kind, has_loss, _decode(vocabulary, own_ids, start == 0))
        elif not vocabulary and Span(start, end) in texts:
            yield Segment(start, end, "text", has_loss, texts[Span(start, end)])
        else:
            yield Segment(start, end, "ids", has_loss, " ".join(map(str, own_ids)))


def within(segments: Sequence[Segment], span: Span) -> range:
    """The indices of the segments that make up one of a transition's spans."""
    first = bisect_left(segments, span.start, key=lambda segment: segment.start)
    last = bisect_left(segments, span.end, key=lambda segment: segment.start)
    return range(first, last)


def _decode(vocabulary: Vocabulary, ids: list[int], at_start: bool) -> str:
    # SentencePiece decoders drop a space that opens their input, so the input opens with a token.
    lead = [] if at_start or not 0 <= vocabulary.eos_id < vocabulary.size else [vocabulary.eos_id]
    skipped = len(vocabulary.decode(lead))
    text = vocabulary.decode(lead + ids)[skipped:]
    if not text.strip(_REPLACEMENT):
        # One character cut short by truncation makes a byte decoder give up on the whole run.
        for cut in (1, 2, 3):
            shorter = vocabulary.decode(lead + ids[:-cut])[skipped:]
            if shorter.strip(_REPLACEMENT):
                return shorter + _REPLACEMENT
    return text


def choose_decoder(name: str | None, manifest: Manifest | None) -> Decoder | None:
    """That of `--decoder`. Without it, built-in codes are decoded where no image was kept."""
    if name:
        return open_decoder(name, manifest.vision if manifest else None)
    if manifest is None or manifest.vision.encoder != BUILTIN.encoder:
        return None
    return None if manifest.settings.get("keep_images") else open_decoder(BUILTIN.encoder)


def thumbnail(image: bytes | Image.Image, room: int) -> bytes | None:
    """A WebP file, at the largest of the sides that fits in `room` bytes, or else at the least.

    It is made anew, so that no byte of a stored file reaches a browser.
    """
    picture = image if isinstance(image, Image.Image) else _from_file(image, THUMBNAIL_SIDES[0])
    if picture is None:
        return None
    picture.info.clear()
    data = b""
    for side in THUMBNAIL_SIDES:
        if not data or (len(data) > room and side < max(picture.size)):
            picture.thumbnail((side, side))
            data = encoded(picture, "WEBP", quality=80, lossless=picture.getcolors(256) is not None)
    return data


def _from_file(data: bytes, side: int) -> Image.Image | None:
    try:
        picture = open_picture(data)
        picture.draft("RGB", (side, side))
        if picture.width * picture.height > MAX_THUMBNAIL_PIXELS:
            return None
        return picture.convert("RGB")
    except (DatasetError, OSError, ValueError, SyntaxError):
        return None


def encoded(picture: Image.Image, form: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, form, **options)
    return buffer.getvalue()
