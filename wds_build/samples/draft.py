"""A sample that waits for its codes: all the work that needs no encoder is done."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wds_build.encoders import Pixels
from wds_build.media.images import centre_square, decode_image, on_canvas, png_bytes, resize
from wds_build.model.model import Model
from wds_build.rows.tidy import images_of
from wds_build.settings import SampleSettings
from wds_build.trajectory import BadRow, Image, MediaTurn, Trajectory, Video
from wds_load.format.record import Laid, Origin, make_pair, make_sample
from wds_load.format.sample import Grid, Part, Sample
from wds_load.format.spans import Span
from wds_load.layout.geometry import fit_grid, smaller_caps
from wds_load.layout.inline_codes import inline_codes
from wds_load.layout.sequence import lay_out, lay_out_document
from wds_load.layout.truncate import truncate
from wds_load.layout.turns import SizedTurn, Slot, Thought, Turn
from wds_load.layout.vocabulary import Vocabulary


@dataclass(frozen=True)
class Picture:
    """One image at the size it is encoded. Its original size lets another cap be tried."""

    original: tuple[int, int]
    generated: bool
    pixels: Pixels | None
    stored: bytes | None


@dataclass(frozen=True)
class Draft:
    """`sequences` has two entries for a pair. `uses` gives each one's places in `pictures`."""

    origin: Origin
    kind: str
    sequences: tuple[Laid, ...]
    uses: tuple[tuple[int, ...], ...]
    pictures: tuple[Picture, ...]
    cap: int | None = None
    caption_tokens: int = 0

    @property
    def to_encode(self) -> list[Pixels]:
        return [picture.pixels for picture in self.pictures if picture.pixels is not None]


class Drafter:
    """Safe to call from many threads; decoding, resizing and tokenising release the GIL."""

    def __init__(self, model: Model, settings: SampleSettings) -> None:
        self.model, self.settings = model, settings

    def draft(self, trajectory: Trajectory, origin: Origin) -> Draft:
        """From a tidy trajectory. Raises `BadRow` for an image or a length that cannot be used."""
        vocabulary, settings = self.model.vocabulary, self.settings
        if trajectory.kind == "text":
            text = "".join(str(part) for turn in trajectory.turns for part in turn.parts)
            laid = lay_out_document(text, vocabulary, settings.layout)
            return Draft(origin, "text", (laid,), ((),), ())

        branches = _branches(trajectory)
        images = [*images_of(trajectory.turns), *images_of(trajectory.rejected)]
        uses = _uses(branches)
        cap = settings.cap
        # Most rows fit at once. One that does not is decoded again, rather than every row's
        # full-size pictures being held until its length is known.
        pictures = self._pictures(images, cap)
        sequences = self._lay_out(branches, uses, pictures, cap)
        if not self._fits(sequences):
            if settings.overflow == "truncate":
                sequences = self._truncate(sequences)
            else:
                cap, sequences = self._shrink(branches, uses, pictures, sequences)
                pictures = self._pictures(images, cap)

        uses = [used[: len(laid.images)] for used, laid in zip(uses, sequences, strict=True)]
        kept = {place for used in uses for place in used}
        pictures = [p if i in kept else replace(p, pixels=None) for i, p in enumerate(pictures)]
        first, caption_tokens = _with_captions(sequences[0], trajectory.captions, vocabulary)
        laids = (first, *sequences[1:])
        return Draft(origin, trajectory.kind, laids, (*uses,), (*pictures,), cap, caption_tokens)

    def finish(self, draft: Draft, codes: Sequence[bytes]) -> Sample:
        """The sample, given the stored codes of each of `draft.to_encode`."""
        remaining, spec = iter(codes), self.model.vision.codes
        by_picture = [b"" if p.pixels is None else next(remaining) for p in draft.pictures]
        samples = []
        for laid, used in zip(draft.sequences, draft.uses, strict=True):
            joined = b"".join(by_picture[place] for place in used)
            sample = make_sample(
                draft.origin,
                inline_codes(laid, joined, spec, self.settings.layout.code_offset),
                pad_id=self.model.vocabulary.pad_id,
                code_spec=spec,
                codes=joined,
                pixels=[data for place in used if (data := draft.pictures[place].stored)],
                kind=draft.kind,
                cap=draft.cap,
                caption_tokens=draft.caption_tokens,
            )
            samples.append(sample)
        return make_pair(*samples) if len(samples) == 2 else samples[0]

    def _grid(self, size: tuple[int, int], generated: bool, cap: int | None) -> Grid:
        geometry, settings = self.model.vision.geometry, self.settings
        if square := (generated and settings.canvas) or settings.crop:
            side = square // geometry.step
            return Grid(side, side, geometry.merge, geometry.patch)
        return fit_grid(*size, cap, geometry)

    def _pictures(self, images: list[tuple[Image, bool]], cap: int | None) -> list[Picture]:
        settings, pictures = self.settings, []
        encoded = self.model.vision.load is not None
        for image, generated in images:
            decoded = decode_image(image.data, image.name)
            picture = sized = decoded.picture
            resized = cap is not None and max(picture.size) > cap
            if generated and settings.canvas:
                sized = on_canvas(picture, settings.canvas, settings.canvas_background)
                resized = True
            elif settings.crop:
                sized, resized = centre_square(picture, settings.crop), True
            elif encoded or resized:
                sized = resize(picture, self._grid(picture.size, generated, cap).size)
            stored = None
            # An image within the cap is stored at its own size, so that it is resampled once.
            if settings.stores_pixels:
                unchanged = decoded.plain and not resized
                stored = image.data if unchanged else png_bytes(sized if resized else picture)
            pixels = np.asarray(sized) if encoded else None
            pictures.append(Picture(picture.size, generated, pixels, stored))
        return pictures

    def _lay_out(
        self,
        branches: list[Sequence[MediaTurn]],
        uses: list[tuple[int, ...]],
        pictures: list[Picture],
        cap: int | None,
    ) -> list[Laid]:
        grids = [self._grid(picture.original, picture.generated, cap) for picture in pictures]
        sized = [
            _sized(turns, (grids[place] for place in used))
            for turns, used in zip(branches, uses, strict=True)
        ]
        return [lay_out(turns, self.model.vocabulary, self.settings.layout) for turns in sized]

    def _fits(self, sequences: list[Laid]) -> bool:
        return all(len(laid.input_ids) <= self.settings.max_sequence_length for laid in sequences)

    def _shrink(
        self,
        branches: list[Sequence[MediaTurn]],
        uses: list[tuple[int, ...]],
        pictures: list[Picture],
        sequences: list[Laid],
    ) -> tuple[int, list[Laid]]:
        start = self.settings.cap or max((max(p.original) for p in pictures), default=0)
        for cap in smaller_caps(start if pictures else 0, self.model.vision.geometry.step):
            sequences = self._lay_out(branches, uses, pictures, cap)
            if self._fits(sequences):
                return cap, sequences
        raise BadRow(
            f"the sample is too long: {max(len(laid.input_ids) for laid in sequences)} tokens at "
            f"the least, over --max-sequence-length {self.settings.max_sequence_length}",
            "too long",
        )

    def _truncate(self, sequences: list[Laid]) -> list[Laid]:
        limit = self.settings.max_sequence_length
        kept = [cut for laid in sequences if (cut := truncate(laid, limit, self.model.vocabulary))]
        if len(kept) < len(sequences):
            raise BadRow(
                f"the sample is too long: its prompt of {sequences[0].prefix_length} tokens leaves "
                f"no room for the completion within --max-sequence-length {limit}",
                "too long",
            )
        return kept


def _branches(trajectory: Trajectory) -> list[Sequence[MediaTurn]]:
    turns = trajectory.turns
    if not trajectory.rejected:
        return [turns]
    fork = next(place for place, turn in enumerate(turns) if turn.trained)
    return [turns, [*turns[:fork], *trajectory.rejected]]


def _uses(branches: list[Sequence[MediaTurn]]) -> list[tuple[int, ...]]:
    """Pictures are numbered through the chosen branch, then through the rejected one's own."""
    counts = [sum(1 for _ in images_of(turns)) for turns in branches]
    uses = [tuple(range(counts[0]))]
    if len(branches) == 2:
        fork = next(place for place, turn in enumerate(branches[0]) if turn.trained)
        shared = sum(1 for _ in images_of(branches[0][:fork]))
        uses.append((*range(shared), *range(counts[0], counts[0] + counts[1] - shared)))
    return uses


def _sized(turns: Sequence[MediaTurn], grids: Iterator[Grid]) -> list[SizedTurn]:
    sized: list[SizedTurn] = []
    for turn in turns:
        parts: list[str | Thought | Slot] = []
        for part in turn.parts:
            if isinstance(part, Video):
                parts += [Slot(next(grids), frame=True) for _ in part.frames]
            else:
                parts.append(Slot(next(grids)) if isinstance(part, Image) else part)
        sized.append(Turn(turn.role, parts, turn.loss))
    return sized


def _with_captions(laid: Laid, captions: Sequence[str], vocabulary: Vocabulary) -> tuple[Laid, int]:
    """The sequence with its captions as parts, and the most tokens that one has alone."""
    parts = tuple(Part(0, "none", "caption", Span(0, 0), caption) for caption in captions)
    longest = max((len(vocabulary.encode(caption)) for caption in captions), default=0)
    return replace(laid, parts=laid.parts + parts), longest
