"""A sample that waits for its codes: all the work that needs no encoder is done."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wds_build.encoders import Pixels
from wds_build.media.images import centre_square, decode_image, on_canvas, png_bytes, resize
from wds_build.model.model import Model
from wds_build.notices import Notice
from wds_build.samples.sequences import Use, lay_out, media_of, template_notices, unspoken_parts
from wds_build.trajectory import BadRow, Trajectory
from wds_load.format.record import Laid, Origin, make_pair, make_sample
from wds_load.format.sample import Grid, Sample
from wds_load.layout.assemble import assemble_document
from wds_load.layout.images.grid import smaller_caps
from wds_load.layout.images.rule import Size
from wds_load.layout.inline_codes import inline_codes
from wds_load.layout.truncate import truncate
from wds_load.layout.turns import LayoutError


@dataclass(frozen=True)
class Picture:
    """One image at the size it is encoded. Its original size lets another cap be tried."""

    original: Size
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
    notices: tuple[Notice, ...] = ()

    @property
    def to_encode(self) -> list[Pixels]:
        return [picture.pixels for picture in self.pictures if picture.pixels is not None]


class Drafter:
    """Safe to call from many threads; decoding, resizing and tokenising release the GIL."""

    def __init__(self, model: Model) -> None:
        self.model, self.settings = model, model.settings

    def draft(self, trajectory: Trajectory, origin: Origin) -> Draft:
        """From a tidy trajectory. Raises `BadRow` for an image or a length that cannot be used."""
        if trajectory.kind == "text":
            text = "".join(str(part) for turn in trajectory.turns for part in turn.parts)
            return Draft(origin, "text", (assemble_document(text, self.model.layout),), ((),), ())
        try:
            return self._draft_turns(trajectory, origin)
        except LayoutError as error:
            raise BadRow(str(error), error.kind) from None

    def _draft_turns(self, trajectory: Trajectory, origin: Origin) -> Draft:
        images, uses = media_of(trajectory)
        cap = self.settings.cap
        # Most rows fit at once. One that does not is decoded again, rather than every row's
        # full-size pictures being held until its length is known.
        pictures = self._pictures(images, cap)
        sequences = self._lay_out(trajectory, images, pictures, cap)
        if not self._fits(sequences):
            if self.settings.overflow == "truncate":
                sequences = self._truncate(sequences)
            else:
                cap, sequences = self._shrink(trajectory, images, pictures, sequences)
                pictures = self._pictures(images, cap)

        uses = [used[: len(laid.images)] for used, laid in zip(uses, sequences, strict=True)]
        kept = {place for used in uses for place in used}
        pictures = [p if i in kept else replace(p, pixels=None) for i, p in enumerate(pictures)]
        first = replace(sequences[0], parts=sequences[0].parts + unspoken_parts(trajectory))
        encode = self.model.vocabulary.encode
        return Draft(
            origin,
            trajectory.kind,
            (first, *sequences[1:]),
            tuple(uses),
            tuple(pictures),
            cap,
            max((len(encode(caption)) for caption in trajectory.captions), default=0),
            template_notices(sequences),
        )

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

    def _grid(self, image: Use, size: Size, cap: int | None) -> Grid:
        layout, settings = self.model.layout, self.settings
        square = (image.generated and settings.canvas) or settings.crop
        if image.frames and (video := layout.video_rule(image.role)):
            size, cap = ((square, square), None) if square else (size, cap)
            return video.fit(size, image.frames, cap)
        rule = layout.image_rule()
        return rule.fit_square(square) if square else rule.fit(size, cap)

    def _pictures(self, images: list[Use], cap: int | None) -> list[Picture]:
        settings, pictures = self.settings, []
        encoded = self.model.vision.load is not None
        for image in images:
            rule = self.model.layout.image_rule()
            decoded = decode_image(image.file.data, image.file.name)
            picture = sized = decoded.picture
            resized = True
            if image.generated and settings.canvas:
                sized = on_canvas(picture, settings.canvas, settings.canvas_background)
            elif settings.crop:
                sized = centre_square(picture, settings.crop)
            elif cap and max(picture.size) > cap:
                sized = resize(picture, rule.stored_size(picture.size, cap))
            else:
                resized = False
                if encoded:
                    sized = resize(picture, self._grid(image, picture.size, cap).size)
            stored = None
            # An image within the cap is stored at its own size, so that it is resampled once.
            if settings.stores_pixels:
                unchanged = decoded.plain and not resized
                stored = image.file.data if unchanged else png_bytes(sized if resized else picture)
            pictures.append(Picture(picture.size, np.asarray(sized) if encoded else None, stored))
        return pictures

    def _lay_out(
        self, trajectory: Trajectory, images: list[Use], pictures: list[Picture], cap: int | None
    ) -> list[Laid]:
        grids = [self._grid(i, p.original, cap) for i, p in zip(images, pictures, strict=True)]
        return lay_out(trajectory, grids, self.model.layout)

    def _fits(self, sequences: list[Laid]) -> bool:
        return all(len(laid.input_ids) <= self.settings.max_sequence_length for laid in sequences)

    def _shrink(
        self,
        trajectory: Trajectory,
        images: list[Use],
        pictures: list[Picture],
        sequences: list[Laid],
    ) -> tuple[int, list[Laid]]:
        start = self.settings.cap or max((max(p.original) for p in pictures), default=0)
        for cap in smaller_caps(start if pictures else 0, self.model.vision.geometry.step):
            sequences = self._lay_out(trajectory, images, pictures, cap)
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
