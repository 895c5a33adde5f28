"""Laying a trajectory out within `--max-sequence-length`: with smaller images, or cut short."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wds_build.model.model import Model
from wds_build.pipeline.cut_before import cut_as_before
from wds_build.pipeline.sequences import Use, lay_out
from wds_build.pipeline.shortening import shortened, tokens_lost
from wds_build.pipeline.sizing import grid_of
from wds_build.trajectory import BadRow, Codes, Trajectory
from wds_load.format.record import TokenSequence
from wds_load.format.sample import Sample
from wds_load.layout.images.grid import smaller_caps
from wds_load.layout.images.rule import Size
from wds_load.layout.runs import Tokenising
from wds_load.layout.truncate import truncate

#: A document has no limit of tokens, and its images wait for the encoder at 3 bytes a pixel.
MAX_DOCUMENT_PIXELS = 300_000_000
_NO_SHRINKING = ". Codes cannot be made smaller, but --overflow truncate cuts the completion"


@dataclass(frozen=True)
class Fit:
    """One sequence, or two for a pair, and the cap on the images' long edge that gave them."""

    sequences: list[TokenSequence]
    cap: int | None

    @property
    def length(self) -> int:
        return max(len(laid.input_ids) for laid in self.sequences)


def fit(
    trajectory: Trajectory,
    images: Sequence[Use],
    sizes: Sequence[Size],
    model: Model,
    before: Sample | None = None,
) -> Tokenising[Fit]:
    """Lay the row out within the length limit, or raise `BadRow`. A rewrite passes `before`."""
    settings, limit = model.settings, model.settings.max_sequence_length

    is_document = trajectory.kind == "document"
    row = trajectory if is_document else shortened(trajectory, limit, model.vocabulary)

    def at(cap: int | None) -> Tokenising[Fit]:
        nonlocal row
        grids = [grid_of(*sized, cap, model) for sized in zip(images, sizes, strict=True)]
        sequences = yield from lay_out(row, grids, model.layout)
        if before and row is trajectory and trajectory.kind != "prompt":
            sides = zip(sequences, before.sequences, strict=True)
            sequences = [cut_as_before(laid, side, model.vocabulary) for laid, side in sides]
        tried = Fit(sequences, cap)
        if tried.length <= limit and row is not trajectory:
            # The template has dropped what made the row so long.
            row = trajectory
            return (yield from at(cap))
        return tried

    tried = yield from at(settings.cap)
    if is_document:
        return _within_memory(tried, images)
    if tried.length > limit and settings.overflow == "truncate":
        return _truncated(tried, trajectory, row, model)
    largest = settings.cap or max(map(max, sizes), default=0)
    encoded = [isinstance(image.file, Codes) for image in images]
    for cap in smaller_caps(0 if all(encoded) else largest, model.vision.geometry.step):
        if tried.length <= limit:
            break
        tried = yield from at(cap)
    if tried.length > limit:
        raise BadRow(
            f"the sample is too long: {tried.length} tokens at the least, over "
            f"--max-sequence-length {limit}" + (_NO_SHRINKING if any(encoded) else ""),
            "too long",
        )
    return tried


def _truncated(tried: Fit, whole: Trajectory, short: Trajectory, model: Model) -> Fit:
    limit, words, kept = model.settings.max_sequence_length, model.vocabulary, []
    sides = (whole.turns, short.turns), (whole.rejected, short.rejected)
    for laid, side in zip(tried.sequences, sides, strict=False):
        if (cut := truncate(laid, limit, words)) is None:
            raise BadRow(
                f"the sample is too long: its prompt of {laid.prefix_length} tokens leaves no "
                f"room for the completion within --max-sequence-length {limit}",
                "too long",
            )
        lost = laid.cut + len(laid.input_ids) - len(cut.input_ids)
        kept.append(replace(cut, cut=lost + tokens_lost(*side, words)))
    return Fit(kept, tried.cap)


def _within_memory(document: Fit, images: Sequence[Use]) -> Fit:
    placed = zip(document.sequences[0].images, images, strict=True)
    sizes = (image.grid.size for image, use in placed if not isinstance(use.file, Codes))
    if sum(width * height for width, height in sizes) > MAX_DOCUMENT_PIXELS:
        raise BadRow(
            f"the document's images have more than {MAX_DOCUMENT_PIXELS:,} pixels in all: lower "
            "--max-long-edge",
            "too long",
        )
    return document
