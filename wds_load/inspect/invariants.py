"""What must hold in every sample, beyond the structure and ranges that `decode_sample` checks."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.codes import FLOAT_TYPES
from wds_load.format.image_files import extension_of
from wds_load.format.manifest import SPLITS, Manifest
from wds_load.format.sample import IMAGE_KINDS, Sample, payload_mask
from wds_load.format.spans import TEXT_TO_VISUAL, span_mask
from wds_load.layout.images import image_rule
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.settings import LayoutSettings


def check_identity(sample: Sample, name: str) -> Sample:
    """Refuse a sample whose id could not name a file, or whose values no sidecar can hold."""
    record = sample.record
    holds = {
        "id": re.fullmatch(r"[0-9a-f]{24}", sample.sample_id),
        "split": sample.split in SPLITS,
        "group": len(record["group"]) == 32,
        "split_score": 0 <= record["split_score"] < 1,
        "row": record["row"] < 1 << 48,
        **{key: record[key] < 1 << 31 for key in ("cap", "cut", "caption_tokens")},
    }
    for key, sound in holds.items():
        if not sound:
            raise DatasetError(f"{name} is damaged: its {key} is not one that a build writes")
    return sample


def rule_of(manifest: Manifest | None) -> ImageRule | None:
    """How a dataset's images are written. A damaged layout is reported once, by the caller."""
    if manifest is None:
        return None
    try:
        return image_rule(manifest.vision.geometry, LayoutSettings.of(manifest))
    except DatasetError:
        return None


def broken_invariants(
    sample: Sample, manifest: Manifest | None, rule: ImageRule | None
) -> Iterator[str]:
    """With no manifest, what depends on the tokenizer or the codebook goes unchecked."""
    if (sample.kind == "pair") != (sample.rejected is not None):
        yield f"it is of kind {sample.kind}, which does not agree with its rejected sequence"
    if manifest:
        if sample.record["pad_id"] != manifest.tokenizer.pad_id:
            yield "its padding id is not the dataset's"
        if sample.code_spec != manifest.vision.codes:
            yield "its codes are not of the dataset's type and shape"
            return
    for lead, sequence in zip(("", "in the rejected sequence, "), sample.sequences, strict=False):
        for check in (partial(_placeholders, rule=rule), _loss, _images, _transitions):
            yield from (lead + problem for problem in check(sequence, manifest))


def _placeholders(
    sample: Sample, manifest: Manifest | None, rule: ImageRule | None
) -> Iterator[str]:
    ids, payload = sample.input_ids, payload_mask(sample.images, len(sample))
    offset = _inline_offset(sample, manifest)
    if offset is not None and not np.array_equal(
        ids[payload] - offset, sample.visual_codes.ravel()
    ):
        yield "the ids in its images' places are not its codes plus the code offset"
    control = manifest.tokenizer.control_ids if manifest else {}
    rules = [rule, rule.video] if rule else []
    placeholders = [control.get(each.token, -1) for each in rules if each]
    for image in sample.images if offset is None else ():
        held = {token for span in image.spans for token in ids[span.start : span.end].tolist()}
        if len(held) > 1 or (rule and not held <= {*placeholders}):
            yield "its images' positions do not all hold the placeholder"
            break
    if manifest is None:
        return
    if stray := int(np.isin(ids[~payload], placeholders).sum()):
        yield f"it has placeholders outside its images, {stray} more than its positions"
    if (highest := int(ids[~payload].max(initial=0))) >= manifest.tokenizer.vocab_size:
        yield f"it has the id {highest}, and the vocabulary only {manifest.tokenizer.vocab_size}"
    if rule:
        yield from _markers(sample, rule, control)


def _markers(sample: Sample, rule: ImageRule, control: Mapping[str, int]) -> Iterator[str]:
    """Each image has the runs that its model gives it, between the tokens that it puts there."""
    # One more id, so that the place before the first and the one after the last hold no marker.
    edged, video = np.append(sample.input_ids, -1), rule.video and control.get(rule.video.token)
    for image in sample.images:
        if not image.positions or edged[image.span.start] == video:
            continue
        spelling = rule.spell(image.grid)
        if [span.length for span in image.spans] != [n for n in spelling if isinstance(n, int)]:
            yield "an image does not have the number of tokens that its model gives its size"
            return
        before = [token for token in rule.tokens if str(spelling[0]).endswith(token)]
        after = [token for token in rule.tokens if str(spelling[-1]).startswith(token)]
        sides = (before, edged[image.span.start - 1]), (after, edged[image.span.end])
        if any(control.get(token) != found for tokens, found in sides for token in tokens):
            yield f"an image does not lie between {' and '.join(before + after)}"
            return
        between = [item for item in spelling[1:-1] if isinstance(item, str)]
        gaps = (edged[a.end : b.start].tolist() for a, b in pairwise(image.spans))
        if any(t in control and gap != [control[t]] for t, gap in zip(between, gaps, strict=False)):
            yield "an image lacks the token that its model puts between its rows or tiles"
            return


def _inline_offset(sample: Sample, manifest: Manifest | None) -> int | None:
    """What was added to codes that are written into the ids. A lone sample shows it by itself."""
    if manifest:
        offset = manifest.layout.get("code_offset")
        return offset if type(offset) is int and 0 <= offset < 1 << 31 else None
    if not sample.images or not sample.code_spec.type.startswith("uint"):
        return None
    ids, codes = sample.input_ids, sample.visual_codes.ravel()
    held = ids[payload_mask(sample.images, len(ids))]
    return int(held[0] - codes[0]) if len(codes) == len(held) and np.ptp(held) else None


def _loss(sample: Sample, manifest: Manifest | None) -> Iterator[str]:
    loss = span_mask(sample.loss_spans, len(sample))
    generated = sample.generated_sequence_mask
    taught = loss | generated
    uncaptioned = sample.kind in ("caption", "video") and not any(
        part.kind == "caption" for part in sample.parts
    )
    # Nothing predicts a sequence's first token.
    if not (taught[1:].any() or uncaptioned or sample.kind == "prompt"):
        yield "it has no loss"
    if taught[: sample.prefix_length].any():
        yield "it has loss within its prefix"
    given = payload_mask((image for image in sample.images if not image.generated), len(sample))
    if (loss & given).any():
        yield "it has loss on a given image"
    if manifest and (loss[generated] != (_inline_offset(sample, manifest) is not None)).any():
        yield "the text loss on its generated images does not agree with the dataset's code offset"


def _images(sample: Sample, manifest: Manifest | None) -> Iterator[str]:
    parts = [part.span for part in sample.parts if part.kind in IMAGE_KINDS]
    if parts != [image.span for image in sample.images]:
        yield "its parts and its images disagree on where the images are"
    if not all(map(extension_of, sample.image_bytes)):
        yield "a stored image is neither PNG nor JPEG"
    if sample.images and sample.code_spec.type == "none" and not sample.image_bytes:
        yield "its images have neither codes nor pixels"
    if sample.code_spec.type in FLOAT_TYPES and not np.isfinite(sample.visual_codes).all():
        yield "a code is infinite or not a number"
    size = manifest.vision.codebook_size if manifest else None
    if size is not None and sample.code_spec.type.startswith("uint"):
        highest = int(sample.visual_codes_packed.max(initial=0))
        if highest >= size:
            yield f"it has the code {highest}, and the codebook only {size}"


def _transitions(sample: Sample, manifest: Manifest | None) -> Iterator[str]:
    drawn = {image.code_span for image in sample.images if image.generated}
    for number, event in enumerate(sample.transitions):
        if not (
            event.index == number
            and event.source_sequence_spans
            and event.target_sequence_spans
            and bool(event.target_visual_spans) == (event.direction == TEXT_TO_VISUAL)
            and drawn.issuperset(event.target_visual_spans)
        ):
            yield f"its transition {number} lacks a source or a target, or aims at the wrong codes"
            return
