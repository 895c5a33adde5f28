"""A sample that waits for its codes: all the work that needs no encoder is done."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from wds_build.encoders import Pixels
from wds_build.media.codes import StoredCodes
from wds_build.model.model import Model
from wds_build.notices import Notice
from wds_build.pipeline.fitting import Fit, fit
from wds_build.pipeline.sequences import media_of, template_notices, unspoken_parts
from wds_build.pipeline.shortening import texts_of
from wds_build.pipeline.sizing import Picture, prepare, size_of
from wds_build.pipeline.split_names import SPLIT_NAMES
from wds_build.trajectory import BadRow, Codes, Trajectory
from wds_load.format.record import Origin, TokenSequence, make_pair, make_sample
from wds_load.format.sample import Sample
from wds_load.layout.assemble import assembling_document
from wds_load.layout.inline_codes import inline_codes
from wds_load.layout.runs import Tokenising
from wds_load.layout.turns import LayoutError

_BLANK = Notice(
    "images that are nearly blank",
    "look at one with wds-inspect report. A scan of 10 or 12 bits needs scaling to 8 first",
)
_LONG_DOCUMENT = Notice(
    "documents over --max-sequence-length",
    "a Loader hands such a one out whole, and a Mixture's text view cuts it into windows",
)


@dataclass(frozen=True)
class Draft:
    """A laid-out sample.

    `sequences` has two entries for a pair; `uses` gives each one's indices in `pictures`.
    """

    origin: Origin
    kind: str
    sequences: tuple[TokenSequence, ...]
    uses: tuple[tuple[int, ...], ...]
    pictures: tuple[Picture, ...]
    cap: int | None = None
    caption_tokens: int = 0
    notices: tuple[Notice, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    #: Its row's number in the unit's file, and that row's hash.
    receipt: tuple[int, bytes] = (0, b"")
    #: A stored sample whose tokens stay as they are, in place of `sequences`.
    whole: Sample | None = None

    @property
    def to_encode(self) -> list[Pixels]:
        return [picture.pixels for picture in self.pictures if picture.pixels is not None]


class Drafter:
    """Makes drafts. Thread-safe: decoding, resizing and tokenising release the GIL."""

    def __init__(self, model: Model) -> None:
        self.model, self.settings = model, model.settings

    def drafting(
        self, trajectory: Trajectory, origin: Origin, before: Sample | None = None
    ) -> Tokenising[Draft]:
        """Draft a tidy trajectory. Raises `BadRow` for an image or a length that cannot be used.

        A generator, so that rows are tokenised in batches; one with new images tokenises at once.
        `before` is the stored sample that the trajectory was taken from, in a rewrite.
        """
        try:
            draft = yield from self._draft(trajectory, origin, before)
        except LayoutError as error:
            raise BadRow(str(error), error.kind) from None
        if SPLIT_NAMES.get(str(trajectory.split).lower()) == origin.split != "train":
            # Nothing else would tell a rewrite that other fractions must not move this sample.
            first, *others = draft.sequences
            marked = replace(first, details={**first.details, "held_out": True})
            draft = replace(draft, sequences=(marked, *others))
        notices = tuple(self._notices(trajectory, draft))
        return replace(draft, notices=notices) if notices else draft

    def _draft(
        self, trajectory: Trajectory, origin: Origin, before: Sample | None
    ) -> Tokenising[Draft]:
        model = self.model
        if trajectory.kind == "text":
            laid = yield from assembling_document("".join(texts_of(trajectory.turns)), model.layout)
            return Draft(origin, "text", (laid,), ((),), ())

        images, uses = media_of(trajectory)
        # Headers give the sizes, so a row that cannot fit is refused with no image decoded.
        pictures = [Picture(size_of(image, model)) for image in images]
        sizes, is_heavy = None, not all(isinstance(image.file, StoredCodes) for image in images)
        # An image that its EXIF turns on its side has another size than its header gave.
        while sizes != (sizes := [picture.original for picture in pictures]):
            fitting = fit(trajectory, images, sizes, model, before)
            fitted = model.vocabulary.serve(fitting) if is_heavy else (yield from fitting)
            kept = [
                used[: len(laid.images)] for used, laid in zip(uses, fitted.sequences, strict=True)
            ]
            needed = {place for used in kept for place in used}
            pictures = [
                prepare(image, fitted.cap, model) if place in needed else Picture(sizes[place])
                for place, image in enumerate(images)
            ]
        first, *others = fitted.sequences
        if unspoken := unspoken_parts(trajectory):
            first = replace(first, parts=first.parts + unspoken)
        sequences = (first, *others)
        longest = self._longest_piece(trajectory, fitted)
        cap = fitted.cap
        if images and all(isinstance(image.file, Codes) for image in images):
            cap = before.long_edge_cap if before else None
        return Draft(origin, trajectory.kind, sequences, (*kept,), (*pictures,), cap, longest)

    def _longest_piece(self, trajectory: Trajectory, fitted: Fit) -> int:
        """The most tokens that a view must find room for in one piece."""
        if trajectory.kind == "document":
            return max((extent.length for extent in fitted.sequences[0].image_extents), default=0)
        return max((len(self.model.vocabulary.encode(c)) for c in trajectory.captions), default=0)

    def _notices(self, trajectory: Trajectory, draft: Draft) -> Iterator[Notice]:
        yield from template_notices(draft.sequences)
        yield from (_BLANK for picture in draft.pictures if picture.is_blank)
        if len(draft.sequences[0].input_ids) > self.settings.max_sequence_length:
            yield _LONG_DOCUMENT
        texts = [*texts_of([*trajectory.turns, *trajectory.rejected]), *trajectory.captions]
        spelt = {token for text in texts for token in self.model.vocabulary.spelt_in(text)}
        for token in sorted(spelt - {*self.settings.layout.allow_tokens}):
            yield Notice(
                f"rows that spell the control token {token}",
                f"it stays text. If they mean the token, add --allow-token '{token}'",
            )

    def finish(self, draft: Draft, codes: Sequence[bytes]) -> Sample:
        """The sample, given the stored codes of each of `draft.to_encode`."""
        if draft.whole is not None:
            return draft.whole
        remaining, spec = iter(codes), self.model.vision.codes
        by_picture = [p.codes if p.pixels is None else next(remaining) for p in draft.pictures]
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
                columns=draft.columns,
            )
            samples.append(sample)
        return make_pair(*samples) if len(samples) == 2 else samples[0]
