"""Laying a trajectory out within `--max-sequence-length`.

A trajectory gives one token sequence, or two for a preference pair. One that is too long is tried
again with smaller images or, under `--overflow truncate`, cut short. Nothing here decodes an image:
the sizes in their headers are enough.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from wds_build.media.images import StoredCodes, grid_size, header_size
from wds_build.model import Model
from wds_build.trajectory import (
    BadRow,
    Codes,
    Ids,
    Image,
    MediaTurn,
    RejectKind,
    Still,
    Trajectory,
    Video,
    first_trained,
)
from wds_load.errors import DatasetError
from wds_load.format.record import TokenSequence
from wds_load.format.sample import Grid, Part, Sample
from wds_load.layout.assemble import (
    Layout,
    Rendered,
    render_chat,
    render_document,
    render_ids,
    render_interleaved,
    tokenise,
)
from wds_load.layout.cutting import truncate
from wds_load.layout.images.grids import smaller_caps
from wds_load.layout.images.processors import ProcessorRule
from wds_load.layout.images.rule import Size
from wds_load.layout.turns import (
    Chat,
    Clip,
    LayoutError,
    Masked,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    Tokens,
    Turn,
    joined_texts,
    text_of,
)
from wds_load.layout.vocabulary import WINDOW, Vocabulary
from wds_load.layout.writer import with_prompt_end

#: A document has no limit of tokens, and its images wait for the encoder at 3 bytes a pixel.
MAX_DOCUMENT_PIXELS = 300_000_000
# How far back from its end a prompt's tokens may depend on the text that follows it.
_MERGED_TOKENS = 8
# Texts that are laid out together may take fewer tokens than each does alone.
_SPARE_TOKENS = 1000
# Enough of a text past the limit to keep its turn's form.
_KEPT_CHARACTERS = 16


@dataclass(frozen=True)
class RowImage:
    """One image of a row, as a file or as codes, and how the row uses it."""

    file: Still
    role: str
    generated: bool
    #: The number of frames in its video, or 0 for an image that is no frame.
    frames: int = 0


class Fitter:
    """Fits one row to the length limit. Its methods raise `BadRow`.

    Most rows fit at the first attempt, so that attempt comes in two halves: the caller tokenises
    what `render` gives, along with other rows, and passes the sequences to `fit`.
    """

    def __init__(
        self, row: Trajectory, model: Model, before: Sample | None, sizes: list[Size] | None = None
    ) -> None:
        """`before` is the stored sample, in a rewrite. `sizes` beat the images' headers."""
        self.trajectory = row
        self.before = before
        self.images, self.by_sequence = _distinct_images(row)
        self.sizes = sizes or [size_of(image, model) for image in self.images]
        #: The cap on the images' long edge. `fit` may lower it.
        self.cap = None if row.kind == "text" else model.settings.cap
        self._model = model
        #: For each sequence, how many of its images truncation leaves.
        self._kept = [len(indices) for indices in self.by_sequence]
        self._limit = model.settings.max_sequence_length
        self._has_limit = row.kind not in ("text", "document")
        #: What is laid out: the row, with its texts shortened if they are far too long.
        self._shown = _shortened(row, self._limit, model.vocabulary) if self._has_limit else row

    def render(self) -> list[Rendered]:
        """The row's sequences under the present cap, not yet tokenised."""
        row, layout = self._shown, self._model.layout
        if row.kind == "text" and isinstance(part := row.turns[0].parts[0], Ids):
            return [render_ids(checked_ids(part, layout), part.labels, layout)]
        if row.kind == "text":
            return [render_document("".join(texts_of(row.turns)), layout)]
        if self.images and self._model.vision.refusal:
            # The fault is not the row's, so `--on-error skip` must not drop every image.
            raise DatasetError(
                f"{self._model.vision.refusal}\n"
                "To keep only the rows of text, add --vision none --on-error skip."
            )
        try:
            with_sizes = zip(self.images, self.sizes, strict=True)
            grids = [grid_of(image, size, self.cap, self._model) for image, size in with_sizes]
            rendered = []
            sides = zip(_turns_by_sequence(row), self.by_sequence, self._kept, strict=True)
            for turns, indices, kept in sides:
                sized = _with_grids(turns, (grids[index] for index in indices), layout)
                if row.kind == "document":
                    return [render_interleaved(sized[0], layout)]
                rendered.append(render_chat(_chat_of(row, sized, layout), layout, kept=kept))
        except LayoutError as error:
            raise BadRow(str(error), error.kind) from None
        return rendered

    def fit(self, sequences: list[TokenSequence] | None = None) -> list[TokenSequence]:
        """The row's sequences within the limit. The argument is `render`'s result, tokenised."""
        sequences = self._attempt(sequences)
        if not self._has_limit:
            _check_pixels(sequences[0], self.images)
        elif _longest(sequences) > self._limit:
            truncates = self._model.settings.overflow == "truncate"
            return self._truncated(sequences) if truncates else self._with_smaller_images(sequences)
        return sequences

    def _attempt(self, sequences: list[TokenSequence] | None = None) -> list[TokenSequence]:
        vocabulary = self._model.vocabulary
        sequences = sequences or list(tokenise(self.render(), vocabulary))
        if len(sequences) == 2:
            sequences = _with_one_prefix(*sequences)
        if self._shown is not self.trajectory:
            if _longest(sequences) <= self._limit:
                # The template has dropped what made the row so long.
                self._shown = self.trajectory
                return self._attempt()
        elif self.before and self.trajectory.kind != "prompt":
            with_stored = zip(sequences, self.before.sequences, strict=True)
            return [_cut_as_before(new, stored, vocabulary) for new, stored in with_stored]
        return sequences

    def _with_smaller_images(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        are_codes = [isinstance(image.file, Codes) for image in self.images]
        if not all(are_codes):
            largest = self.cap or max(map(max, self.sizes))
            for cap in smaller_caps(largest, self._model.vision.geometry.step):
                self.cap = cap
                sequences = self._attempt()
                if _longest(sequences) <= self._limit:
                    return sequences
        cause = (
            f"the sample is too long: {_longest(sequences)} tokens at the least, over "
            f"--max-sequence-length {self._limit}"
        )
        if any(are_codes):
            cause += ". Codes cannot be made smaller, but --overflow truncate cuts the completion"
        raise BadRow(cause, RejectKind.TOO_LONG)

    def _truncated(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        vocabulary = self._model.vocabulary
        whole, shown = self.trajectory, self._shown
        sides = [(whole.turns, shown.turns), (whole.rejected, shown.rejected)]
        results = []
        for sequence, kept, (whole_turns, shown_turns) in zip(
            sequences, self._kept, sides, strict=False
        ):
            dropped = [extent.start for extent in sequence.image_extents[kept:]]
            truncated = truncate(sequence, min([self._limit, *dropped]), vocabulary)
            if truncated is None:
                raise BadRow(
                    f"the sample is too long: its prompt of {sequence.prefix_length} tokens leaves "
                    f"no room for the completion within --max-sequence-length {self._limit}",
                    RejectKind.TOO_LONG,
                )
            lost_now = len(sequence.input_ids) - len(truncated.input_ids)
            never_shown = _tokens_left_out(whole_turns, shown_turns, vocabulary)
            results.append(replace(truncated, cut=sequence.cut + lost_now + never_shown))
        left = [len(sequence.images) for sequence in results]
        if left != self._kept and isinstance(self._model.layout.images, ProcessorRule):
            # The images that are left may take other tokens, now that the rest are gone.
            self._kept = left
            return self._truncated(self._attempt())
        return results


def grid_of(image: RowImage, size: Size, cap: int | None, model: Model) -> Grid:
    """The positions that the model gives an image of that size, under that cap."""
    if isinstance(image.file, Codes):
        return _grid_of_codes(image.file, model)
    fixed = fixed_size(image, size, model)
    video = model.layout.video_rule(image.role) if image.frames else None
    if video and fixed:
        return video.fit(fixed, image.frames, None)
    if video:
        return video.fit(size, image.frames, cap)
    rule = model.layout.image_rule()
    return rule.fit_exactly(fixed) if fixed else rule.fit(size, cap)


def fixed_size(image: RowImage, size: Size, model: Model) -> Size | None:
    """The size of the image's canvas or crop. `None` if an image of that size keeps its shape."""
    settings = model.settings
    if image.generated and settings.canvas:
        return settings.canvas, settings.canvas
    if crops := settings.crop_sizes:
        # The one that cuts off the least.
        return min(crops, key=lambda crop: abs(math.log(crop[0] * size[1] / (crop[1] * size[0]))))
    side = model.vision.geometry.processor.get("side")
    return (side, side) if side else None


def size_of(image: RowImage, model: Model) -> Size:
    """The image's size in pixels, without decoding it."""
    if isinstance(image.file, Codes):
        return _grid_of_codes(image.file, model).size
    return header_size(image.file.data, image.file.name)


def texts_of(turns: Sequence[MediaTurn]) -> list[str]:
    """The turns' texts and thoughts, in order."""
    return [text for turn in turns for part in turn.parts if (text := text_of(part)) is not None]


def _grid_of_codes(codes: Codes, model: Model) -> Grid:
    if isinstance(codes, StoredCodes):
        rule, file = model.layout.images, codes.image
        return (
            rule.fit_stored(codes.grid, file.data)
            if rule and isinstance(file, Image)
            else codes.grid
        )
    if model.vision.load is None:
        raise BadRow(
            f"the row has Codes, and the build stores none (--vision {model.settings.vision}): "
            "name the --encoder that made them",
            RejectKind.WRONG_CODES,
        )
    geometry = model.vision.geometry
    grid = Grid(*grid_size(codes), geometry.merge, geometry.patch)
    if (side := geometry.processor.get("side")) and grid.size != (side, side):
        cause = f"the row's Codes are not of {side}x{side} pixels, which alone this model draws"
        raise BadRow(cause, RejectKind.WRONG_CODES)
    return grid


def _longest(sequences: list[TokenSequence]) -> int:
    return max(len(sequence.input_ids) for sequence in sequences)


def _check_pixels(document: TokenSequence, images: list[RowImage]) -> None:
    placed = zip(document.images, images, strict=True)
    sizes = [each.grid.size for each, image in placed if not isinstance(image.file, Codes)]
    if sum(width * height for width, height in sizes) > MAX_DOCUMENT_PIXELS:
        raise BadRow(
            f"the document's images have more than {MAX_DOCUMENT_PIXELS:,} pixels in all: "
            "lower --max-long-edge",
            RejectKind.TOO_LONG,
        )


def _turns_by_sequence(trajectory: Trajectory) -> list[Sequence[MediaTurn]]:
    turns = trajectory.turns
    if trajectory.kind == "prompt":
        asked = turns[:-1] if turns[-1].role == "assistant" else turns
        return [[replace(turn, loss=turn.role != "assistant") for turn in asked]]
    if trajectory.rejected:
        return [turns, [*turns[: first_trained(turns)], *trajectory.rejected]]
    return [turns]


def _distinct_images(trajectory: Trajectory) -> tuple[list[RowImage], list[Sequence[int]]]:
    """The row's images, and each sequence's indices into them. A pair shares its prompt's."""
    chosen, *other = map(_images_in, _turns_by_sequence(trajectory))
    if not other:
        return chosen, [range(len(chosen))]
    rejected = _images_in(trajectory.rejected)
    images = chosen + rejected
    shared = len(other[0]) - len(rejected)
    return images, [range(len(chosen)), [*range(shared), *range(len(chosen), len(images))]]


def _images_in(turns: Sequence[MediaTurn]) -> list[RowImage]:
    images = []
    for turn in turns:
        for part in turn.parts:
            if isinstance(part, Still):
                images.append(RowImage(part, turn.role, turn.trained))
            elif isinstance(part, Video):
                count = len(part.frames)
                images += [RowImage(frame, turn.role, turn.trained, count) for frame in part.frames]
    return images


def _with_grids(
    turns: Sequence[MediaTurn], grids: Iterator[Grid], layout: Layout
) -> list[SizedTurn]:
    """The turns with a `Slot` for each image, a `Clip` for each video, and `Tokens` for `Ids`."""
    sized: list[SizedTurn] = []
    for turn in turns:
        if len(turn.parts) == 1 and isinstance(turn.parts[0], str):
            sized.append(cast("SizedTurn", turn))  # only for speed
            continue
        parts: list[SizedPart] = []
        for part in turn.parts:
            if isinstance(part, Video):
                frames = [next(grids) for _ in part.frames]
                if isinstance(part.frames[0], Codes) and len(set(frames)) > 1:
                    raise BadRow("the frames of a video differ in size", RejectKind.WRONG_CODES)
                # Of the models with a form for videos, only Qwen2-VL is told no times.
                is_timed = layout.template.video and layout.geometry.family != "qwen2_vl"
                if is_timed and len(frames) > 1 and not part.times:
                    cause = "the frames have no times, and this model is told them"
                    remedy = "build the rows with --fps F, or with a column fps"
                    raise BadRow(f"{cause}: {remedy}", "frames with no rate")
                parts.append(Clip(frames[0], len(frames), tuple(part.times)))
            elif isinstance(part, Still):
                parts.append(Slot(next(grids)))
            elif isinstance(part, Ids):
                ids = checked_ids(part, layout)
                parts.append(Tokens(ids, layout.vocabulary.decode(ids)))
            else:
                parts.append(part)
        sized.append(Turn(turn.role, parts, turn.loss, turn.fields))
    return sized


def checked_ids(part: Ids, layout: Layout) -> list[int]:
    ids: list[int] = part.array
    vocabulary = layout.vocabulary
    for extreme in (min(ids), max(ids)):
        if not 0 <= extreme < vocabulary.size:
            raise BadRow(
                f"the id {extreme} is not among the tokenizer's {vocabulary.size}: give the "
                "--model whose tokenizer made the ids",
                RejectKind.WRONG_IDS,
            )
    if layout.images and vocabulary.added.get(layout.images.token) in ids:
        cause = (
            f"the ids hold {layout.images.token}, with no image for it: give the image as a part"
        )
        raise BadRow(cause, RejectKind.WRONG_IDS)
    return ids


def _chat_of(row: Trajectory, turns: list[SizedTurn], layout: Layout) -> Chat:
    """The row's chat. Neighbouring texts are joined, unless the template tells them apart."""
    settings = layout.settings
    separate_texts = False
    for number, turn in enumerate(turns):
        joined = joined_texts(turn.parts) if len(turn.parts) > 1 else turn.parts
        if len(joined) == len(turn.parts):
            continue
        has_markup = settings.separator or settings.answer_wrapper != "{answer}"
        is_wrapped = has_markup and turn.role == "assistant"
        if layout.template.separates_texts(turn.role) and not is_wrapped:
            separate_texts = True
        else:
            turns[number] = replace(turn, parts=joined)
    return Chat(turns, row.tools, row.kind == "prompt", row.template_options, separate_texts)


def _with_one_prefix(chosen: TokenSequence, rejected: TokenSequence) -> list[TokenSequence]:
    """Give a pair one prefix length. The prompt's last token may merge with only one answer."""
    prompt_length = min(chosen.prefix_length, rejected.prefix_length)
    end = _shared_ids(chosen.input_ids[:prompt_length], rejected.input_ids[:prompt_length])

    def parts_before(sequence: TokenSequence, end: int) -> list[Part]:
        return list(takewhile(lambda part: part.span.end <= end, sequence.parts))

    while parts_before(chosen, end) != parts_before(rejected, end):
        end -= 1
    if end < prompt_length - _MERGED_TOKENS:
        cause = "the chat template writes the pair's prompt differently before its two answers"
        raise BadRow(cause, "refused by the template")
    sides = []
    for side in (chosen, rejected):
        own = side.details.get("prompt_end", {"start": side.prefix_length, "ids": []})
        start = min(end, own["start"])
        served = side.input_ids[start : own["start"]].tolist() + own["ids"]
        details = with_prompt_end(side.details, start, side.input_ids[start:end].tolist(), served)
        sides.append(replace(side, prefix_length=end, details=details))
    return sides


def _cut_as_before(
    sequence: TokenSequence, stored: Sample, vocabulary: Vocabulary
) -> TokenSequence:
    """Cut a rewritten sample where it was cut: the template's end token would teach a stop."""
    if not stored.truncated_tokens:
        return sequence
    end = _end_of_parts(sequence.parts)
    # It keeps any closing tokens that it had, such as the tag after a whole thought.
    end += _shared_ids(sequence.input_ids[end:], stored.stored_ids[_end_of_parts(stored.parts) :])
    end = max([end, *(extent.end for extent in sequence.image_extents)])
    truncated = truncate(sequence, end, vocabulary)
    if truncated is None:
        raise BadRow("nothing is left of the sample's answer to learn from", RejectKind.NO_RESPONSE)
    return replace(truncated, cut=stored.truncated_tokens)


def _end_of_parts(parts: Sequence[Part]) -> int:
    return max((part.span.end for part in parts if part.span.length), default=0)


def _shared_ids(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The length of the two arrays' common prefix."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _shortened(trajectory: Trajectory, limit: int, vocabulary: Vocabulary) -> Trajectory:
    """A huge row with its texts cut a little after `limit` tokens. Any other row is itself.

    Tokenising it whole would take 400 bytes a character.
    """
    if sum(map(len, texts_of([*trajectory.turns, *trajectory.rejected]))) <= 2 * WINDOW:
        return trajectory
    short = replace(
        trajectory,
        turns=_first_tokens(trajectory.turns, limit + _SPARE_TOKENS, vocabulary),
        rejected=_first_tokens(trajectory.rejected, limit + _SPARE_TOKENS, vocabulary),
    )
    return trajectory if short == trajectory else short


def _first_tokens(
    turns: Sequence[MediaTurn], room: int, vocabulary: Vocabulary
) -> tuple[MediaTurn, ...]:
    """The turns with all their parts, and a little over `room` tokens of text in all."""

    def shorten(part: Any) -> Any:
        nonlocal room
        if isinstance(part, Masked):
            return Masked(shorten(part.part))
        if isinstance(part, Thought):
            return replace(part, text=shorten(part.text))
        if not isinstance(part, str):
            return part
        if room < 0:
            leading_space = len(part) - len(part.lstrip())
            return part[: leading_space + _KEPT_CHARACTERS]
        for ids, characters in vocabulary.encode_in_windows(part, at_start=False):
            room -= len(ids)
            if room < 0:
                return part[:characters]
        return part

    return tuple(replace(turn, parts=tuple(map(shorten, turn.parts))) for turn in turns)


def _tokens_left_out(
    whole: Sequence[MediaTurn], short: Sequence[MediaTurn], vocabulary: Vocabulary
) -> int:
    """The tokens of the texts' ends that `_shortened` took off."""
    count = 0
    for text, kept in zip(texts_of(whole), texts_of(short), strict=True):
        if rest := text[len(kept) :]:
            count += sum(len(ids) for ids, _ in vocabulary.encode_in_windows(rest, at_start=False))
    return count
