"""Where a row becomes tokens: a `Trajectory` to a `Sample`, in three steps.

    draft         one row, with all that is known of it                    DraftSample
    prepare_all   many rows through the chat template and then one call
                  of the tokenizer; each is fitted to the length limit,
                  and its images are decoded                               PendingSample
    finish        one row, with the codes that the encoder has made        Sample

`wds_load.layout` decides the tokens, `answers` which of a chat's are learnt, and `fitting` what
happens to a row that is too long.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from wds_build.encoders import Pixels
from wds_build.media.images import StoredCodes
from wds_build.model import Model
from wds_build.notices import Notice
from wds_build.pipeline.answers import (
    DROPPED,
    TemplatedText,
    answers_with_loss,
    ending_on,
    refuse_dropped,
)
from wds_build.pipeline.fitting import Fitter, RowImage, checked_ids, texts_of
from wds_build.pipeline.identity import NO_RECEIPT, Receipt, answer_id
from wds_build.pipeline.pictures import (
    PreparedImage,
    check_boxes,
    prepare_picture,
    with_stored_hashes,
)
from wds_build.pipeline.splits import SPLIT_NAMES
from wds_build.trajectory import BadRow, Codes, Ids, RejectKind, Trajectory, images_of
from wds_load.format.record import Origin, TokenSequence, make_pair, make_sample, with_hashes
from wds_load.format.sample import Part, Sample
from wds_load.format.spans import Span
from wds_load.layout.assemble import Layout, Rendered, tokenise
from wds_load.layout.codes import inline_codes
from wds_load.layout.turns import TemplateWarning, ToolCall, changed, unmasked
from wds_load.layout.writer import describe_part

T = TypeVar("T")

_BLANK = Notice(
    "images that are nearly blank",
    "they are so in their files: look at one with wds-inspect report",
)
_LONG_DOCUMENT = Notice(
    "documents over --max-sequence-length",
    "a Loader hands such a one out whole, and a Mixture's text view cuts it into windows",
)


# From an image and the cap on its long edge.
_PrepareImage = Callable[[RowImage, int | None], PreparedImage]


@dataclass(frozen=True)
class PendingSample:
    """A sample that lacks only its images' codes."""

    origin: Origin
    kind: str
    notices: Sequence[Notice] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    receipt: Receipt = NO_RECEIPT
    #: One, or two for a preference pair.
    sequences: Sequence[TokenSequence] = ()
    #: For each sequence, the keys of its images in `pictures`.
    uses: Sequence[Sequence[int]] = ()
    pictures: Mapping[int, PreparedImage] = field(default_factory=dict)
    cap: int | None = None
    caption_tokens: int = 0
    #: A stored sample that a rewrite keeps as it is, in place of `sequences`.
    whole: Sample | None = None
    #: The samples of its row's earlier answers. They have no receipt and no notices.
    earlier: Sequence["PendingSample"] = ()

    @classmethod
    def unchanged(cls, sample: Sample, origin: Origin, **passed_on: Any) -> "PendingSample":
        """A stored sample whose tokens and codes stay as they are."""
        return cls(origin, sample.kind, whole=sample, **passed_on)

    @property
    def to_encode(self) -> list[Pixels]:
        return [picture.pixels for picture in self.pictures.values() if picture.pixels is not None]


class DraftSample(NamedTuple):
    """A row that waits for the template and the tokenizer."""

    #: What is known of its sample before any tokens.
    pending: PendingSample
    row: Trajectory
    before: Sample | None
    fallback: Callable[[], Trajectory] | None

    @property
    def has_new_images(self) -> bool:
        """Whether it has images that no dataset has stored yet. Those are slow and large."""
        images = images_of([*self.row.turns, *self.row.rejected])
        return not all(isinstance(image, StoredCodes) for image, _ in images)


class _RenderedRow(NamedTuple):
    """A row as text for the tokenizer."""

    draft: DraftSample
    fitter: Fitter
    sequences: list[Rendered]
    #: The whole row, and the turns that get a sample each. With none, the row is one sample.
    row: Trajectory
    answers: Sequence[int]


class SampleBuilder:
    """Makes one model's samples. Thread-safe: decoding, resizing and tokenising release the GIL."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.settings = model.settings
        self._templated = TemplatedText(model)

    def draft(
        self,
        trajectory: Trajectory,
        origin: Origin,
        *,
        notices: Sequence[Notice] = (),
        columns: Mapping[str, Any] | None = None,
        receipt: Receipt = NO_RECEIPT,
        before: Sample | None = None,
        fallback: Callable[[], Trajectory] | None = None,
    ) -> DraftSample:
        """A normalised trajectory, for `prepare_all`.

        `notices`, `columns` and `receipt` pass on to the `PendingSample`. A rewrite gives the
        stored sample as `before`, and may give a `fallback` that is tried if the row is too long.
        """
        pending = PendingSample(origin, trajectory.kind, notices, columns or {}, receipt)
        return DraftSample(pending, trajectory, before, fallback)

    def prepare(self, draft: DraftSample) -> PendingSample:
        """`prepare_all` for one row. Raises `BadRow`."""
        row = self._render(draft)
        return self._prepare(row, list(tokenise(row.sequences, self.model.vocabulary)))

    def prepare_all(self, items: Sequence[DraftSample | T]) -> list[PendingSample | Exception | T]:
        """Render and tokenise the rows, then fit each and decode its images.

        Each step takes all the rows, so that its code stays in the core's cache. A row that fails
        gives its exception, in its place, so that the caller can name the first bad row. Items of
        other types pass through.
        """
        results: list[Any] = list(items)
        rows: dict[int, _RenderedRow] = {}
        for place, item in enumerate(items):
            if isinstance(item, DraftSample):
                try:
                    rows[place] = self._render(item)
                except Exception as error:
                    results[place] = error
        rendered = [each for row in rows.values() for each in row.sequences]
        sequences = iter(list(tokenise(rendered, self.model.vocabulary)))
        for place, row in rows.items():
            own = [next(sequences) for _ in row.sequences]
            try:
                results[place] = self._prepare(row, own)
            except Exception as error:
                results[place] = error
        return results

    def finish(self, pending: PendingSample, codes: Sequence[bytes]) -> Sample:
        """The sample, given the stored codes of each of `pending.to_encode`."""
        if pending.whole is not None:
            return pending.whole
        spec = self.model.vision.codes
        new_codes = iter(codes)
        all_codes = {
            index: picture.codes if picture.pixels is None else next(new_codes)
            for index, picture in pending.pictures.items()
        }
        samples = []
        for sequence, indices in zip(pending.sequences, pending.uses, strict=True):
            joined = b"".join(all_codes[index] for index in indices)
            files = [pending.pictures[index].stored for index in indices]
            sample = make_sample(
                pending.origin,
                inline_codes(sequence, joined, spec, self.settings.layout.code_offset),
                pad_id=self.model.vocabulary.pad_id,
                code_spec=spec,
                codes=joined,
                pixels=[file for file in files if file],
                kind=pending.kind,
                cap=pending.cap,
                caption_tokens=pending.caption_tokens,
                columns=pending.columns,
            )
            samples.append(sample)
        whole = make_pair(*samples) if len(samples) == 2 else samples[0]
        if not pending.pictures:
            return whole
        used = [pending.pictures[index] for indices in pending.uses for index in indices]
        return with_hashes(
            whole,
            image_hashes=[picture.image_hash for picture in used],
            code_keys=[picture.code_key for picture in used],
        )

    def _render(self, draft: DraftSample) -> _RenderedRow:
        row = self._templated.remove_from(draft.row)
        loss_on = self.settings.loss_on
        answers = answers_with_loss(row, loss_on == "last") if loss_on in ("last", "each") else []
        if not answers:
            fitter = Fitter(row, self.model, draft.before)
            rendered = fitter.render()
            if loss_on is None and TemplateWarning.EARLIER_THOUGHT in rendered[0].warnings:
                answers = answers_with_loss(row, only_last=False)
        if answers:
            # The earlier answers wait for the last, which shows whether the row is too long.
            fitter = Fitter(ending_on(row, answers[-1]), self.model, draft.before)
            rendered = fitter.render()
        return _RenderedRow(draft, fitter, rendered, row, answers)

    def _prepare(self, row: _RenderedRow, sequences: list[TokenSequence]) -> PendingSample:
        before = row.fitter.before
        prepare_image: _PrepareImage = partial(prepare_picture, model=self.model)
        if len(row.answers) > 1:
            # The samples of one row have the same images, which are decoded and held only once.
            prepare_image = cache(prepare_image)
        last = self._fit(row, row.fitter, prepare_image, sequences)
        if before and "answer" in before.details:
            last = _with_details(last, answer=before.details["answer"])
        if len(row.answers) < 2:
            return last
        # An earlier build can have cut short only the last answer.
        uncut = before and Sample(before.record | {"cut": 0})
        earlier = []
        notices = list(last.notices)
        for number in row.answers[:-1]:
            fitter = Fitter(ending_on(row.row, number), self.model, uncut)
            own = self._fit(row, fitter, prepare_image)
            answer = sum(turn.role == "assistant" for turn in row.row.turns[: number + 1])
            origin = replace(own.origin, sample_id=answer_id(own.origin.sample_id, answer))
            notices += own.notices
            own = replace(own, origin=origin, receipt=NO_RECEIPT, notices=())
            earlier.append(_with_details(own, answer=answer))
        return replace(last, earlier=earlier, notices=notices)

    def _fit(
        self,
        row: _RenderedRow,
        fitter: Fitter,
        prepare_image: _PrepareImage,
        sequences: list[TokenSequence] | None = None,
    ) -> PendingSample:
        pending, fallback = row.draft.pending, row.draft.fallback
        try:
            return self._complete(pending, fitter, fitter.fit(sequences), prepare_image)
        except BadRow as error:
            if error.kind != RejectKind.TOO_LONG or fallback is None:
                raise
        other = self._templated.remove_from(fallback())
        if row.answers:
            other = ending_on(other, len(fitter.trajectory.turns) - 1)
        fitter = Fitter(other, self.model, fitter.before)
        return self._complete(pending, fitter, fitter.fit(), prepare_image)

    def _complete(
        self,
        pending: PendingSample,
        fitter: Fitter,
        sequences: list[TokenSequence],
        prepare_image: _PrepareImage,
    ) -> PendingSample:
        """`pending` with the fitter's sequences, and with their images decoded."""
        trajectory, images, before = fitter.trajectory, fitter.images, fitter.before
        dropped = sorted({warning for sequence in sequences for warning in sequence.warnings})
        accepted = set(before.details.get("dropped", ())) if before and dropped else set()
        if self.settings.loss_on == "all":
            accepted.add(TemplateWarning.EARLIER_THOUGHT)
        refuse_dropped(dropped, self.settings.ignore, accepted)
        # Truncation may have cut off a sequence's last images.
        with_indices = zip(sequences, fitter.by_sequence, strict=True)
        uses = [indices[: len(sequence.images)] for sequence, indices in with_indices]
        pictures = {
            index: prepare_image(images[index], fitter.cap) for index in sorted(set().union(*uses))
        }
        upright_sizes = list(fitter.sizes)
        for index, picture in pictures.items():
            upright_sizes[index] = picture.original
        if upright_sizes != fitter.sizes:
            # An image that its EXIF turns on its side has another size than its header gave.
            fitter = Fitter(trajectory, self.model, before, upright_sizes)
            return self._complete(pending, fitter, fitter.fit(), prepare_image)

        if before and pictures:
            pictures = with_stored_hashes(pictures, uses, before)
        cap = fitter.cap
        if images and all(isinstance(image.file, Codes) for image in images):
            # This build's cap has touched no image.
            cap = before.long_edge_cap if before else None
        # A rewrite under the same cap resizes nothing.
        if pictures and (before is None or before.long_edge_cap != cap):
            check_boxes(fitter, self.model)
        first, *others = sequences
        if text_only := _parts_without_tokens(trajectory, self.model.layout):
            first = replace(first, parts=first.parts + text_only)
        if dropped:
            first = replace(first, details={**first.details, "dropped": dropped})
        split = pending.origin.split
        if split != "train" and SPLIT_NAMES.get(str(trajectory.split).lower()) == split:
            # Nothing else would tell a rewrite that other fractions must not move this sample.
            first = replace(first, details={**first.details, "held_out": True})
        return changed(
            pending,
            notices=(*pending.notices, *self._notices(trajectory, sequences, pictures)),
            sequences=(first, *others),
            uses=uses,
            pictures=pictures,
            cap=cap,
            caption_tokens=self._longest_piece(trajectory, first),
        )

    def _longest_piece(self, trajectory: Trajectory, sequence: TokenSequence) -> int:
        """The most tokens that a view must keep together: a caption, or a document's image."""
        if trajectory.kind in ("text", "document"):
            return max((extent.length for extent in sequence.image_extents), default=0)
        encode = self.model.vocabulary.encode
        return max((len(encode(caption)) for caption in trajectory.captions), default=0)

    def _notices(
        self,
        trajectory: Trajectory,
        sequences: list[TokenSequence],
        pictures: dict[int, PreparedImage],
    ) -> list[Notice]:
        notices = [DROPPED[name] for sequence in sequences for name in sequence.warnings]
        notices += [_BLANK for picture in pictures.values() if picture.is_blank]
        if len(sequences[0].input_ids) > self.settings.max_sequence_length:
            notices.append(_LONG_DOCUMENT)
        texts = [*texts_of([*trajectory.turns, *trajectory.rejected]), *trajectory.captions]
        spelt = {token for text in texts for token in self.model.vocabulary.control_tokens_in(text)}
        meant = {*self.settings.allow_tokens, *self.model.layout.template.inner_tags}
        for token in sorted(spelt - meant):
            remedy = f"it stays text. If they mean the token, add --allow-token '{token}'"
            notices.append(Notice(f"rows that spell the control token {token}", remedy))
        return notices


def _with_details(pending: PendingSample, **details: Any) -> PendingSample:
    first, *others = pending.sequences
    first = replace(first, details={**first.details, **details})
    return replace(pending, sequences=(first, *others))


def _parts_without_tokens(trajectory: Trajectory, layout: Layout) -> tuple[Part, ...]:
    """What a sample keeps only as text: its captions, and the reference answer to a prompt."""
    if trajectory.kind == "text":
        return ()
    texts = [("caption", caption) for caption in trajectory.captions]
    if trajectory.kind == "prompt" and trajectory.turns[-1].role == "assistant":
        follows_text = False
        for part in map(unmasked, trajectory.turns[-1].parts):
            if isinstance(part, Ids):
                part = layout.vocabulary.decode(checked_ids(part, layout))
            if isinstance(part, str | ToolCall):
                _, text = describe_part(part, "assistant")
                texts.append(("reference", text if follows_text else text.lstrip("\n")))
            follows_text = isinstance(part, str)
    return tuple(Part(0, "none", kind, Span(0, 0), text) for kind, text in texts)
