"""What every template writes with. It notes where each part and image goes as that is written.

So spans come from the writing and never from a search of the ids. Within a turn that has loss, the
writing is also divided into the *pieces* from which `transitions` finds its sources and targets.
"""

import json
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from msgspec import Struct

from wds_load.format.record import TokenSequence
from wds_load.format.sample import Grid, Part, PlacedImage
from wds_load.format.spans import Span, merge_spans
from wds_load.layout.images.rule import ImageRule, Spelling, VideoRule
from wds_load.layout.runs import Encoded
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.tape import Finished, Mark, Tape
from wds_load.layout.transitions import Piece, find_transitions
from wds_load.layout.turns import (
    Clip,
    Markup,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    Tokens,
    ToolCall,
    unmasked,
)

#: A part's turn, and its place in that turn.
Place = tuple[int, int]


class _Piece(Struct, gc=False):
    source: list[Mark]
    target: list[Mark]
    image: int | None = None


class _Image(Struct, gc=False):
    place: Place
    grid: Grid
    runs: list[list[Mark]]
    extent: list[Mark]


@dataclass
class Writer:
    """Writes one chat to a tape. `images` is `None` only where the turns hold no image."""

    turns: Sequence[SizedTurn]
    tape: Tape
    settings: LayoutSettings
    images: ImageRule | None
    #: The parts that have no loss, whatever their turn has.
    masked: Collection[Place] = ()
    #: Whether what is written now has loss.
    loss: bool = False
    doubts: list[str] = field(default_factory=list)
    _texts: dict[Place, list[Mark]] = field(default_factory=dict)
    _images: list[_Image] = field(default_factory=list)
    _pieces: list[list[_Piece]] = field(default_factory=list)
    _lead: list[Mark] = field(default_factory=list)
    _masked_marks: list[Mark] = field(default_factory=list)
    _in_masked_thought: bool = False

    def set_loss(self, loss: bool) -> None:
        """Call where an assistant's turn begins and ends. No transition reaches across a call."""
        self.loss, self._lead = loss, []
        self._pieces.append([])

    def markup(self, text: str) -> list[Mark]:
        return self.tape.markup(text, self.loss)

    def lead(self, marks: list[Mark]) -> None:
        """Those marks open the next piece, as `<think>` does."""
        self._lead += marks

    def close(self, marks: list[Mark]) -> None:
        """Those marks end the text before them, as `</think>` does. An image has no such end."""
        if self._in_masked_thought:
            self._masked_marks += marks
            self._in_masked_thought = False
        elif self._after_text():
            self._pieces[-1][-1].target += marks
        else:
            self.lead(marks)

    def text(self, place: Place, text: str | Tokens) -> None:
        """Write the part at that place, as the template shows it."""
        loss = self.loss and place not in self.masked
        if isinstance(text, Tokens):
            marks = self.tape.ids(text.ids, loss)
        else:
            marks = self.tape.text(text, loss)
        self._texts[place] = marks
        if self.loss and not loss:
            parts = self.turns[place[0]].parts
            # The markup after a turn's last part holds the end token.
            tagged = isinstance(parts[place[1]], Thought) and place[1] + 1 < len(parts)
            self._masked_marks += self._lead + marks if tagged else marks
            self._in_masked_thought = tagged
        if loss and (self._lead or marks):
            self._pieces[-1].append(_Piece(marks, self._lead + marks))
        self._lead = []

    def marker(self, marks: list[Mark]) -> None:
        """Markup that is a target in itself: it joins the text before it, or has no source."""
        marks, self._lead = self._lead + marks, []
        if self.loss and marks:
            if not self._after_text():
                self._pieces[-1].append(_Piece([], []))
            self._pieces[-1][-1].target += marks

    def image(self, place: Place, slot: Slot) -> None:
        """Write an image. In an assistant's turn, the scaffold and opening marker have its loss."""
        assert self.images is not None
        spelling, extent = [*self.images.spell(slot.grid)], [*self._lead]
        announced = self.turns[place[0]].role == "assistant" and slot.scaffold
        scaffold = self.settings.scaffold_for(slot.grid.rows, slot.grid.cols) if announced else ""
        opening = self.markup(scaffold)
        if isinstance(spelling[0], str):
            opening += self.markup(str(spelling.pop(0)))
        self.marker(opening)
        extent += opening
        runs = self._spell(spelling, self.images.token, extent)
        if self.loss:
            payload = [*runs[0], *runs[-1]]
            self._pieces[-1].append(_Piece(payload, payload, len(self._images)))
        self._images.append(_Image(place, slot.grid, runs, extent))

    def clip(self, place: Place, clip: Clip, video: VideoRule) -> None:
        extent: list[Mark] = []
        runs = self._spell(video.spell(clip), video.token, extent)
        self._images += [_Image(place, clip.grid, [run], extent) for run in runs]

    def finish(self, encoded: list[Encoded]) -> TokenSequence:
        done = self.tape.finish(encoded)
        images: list[PlacedImage] = []
        for image in self._images:
            first, runs = images[-1].code_span.end if images else 0, map(done.span, image.runs)
            generated = self.turns[image.place[0]].trained
            images.append(PlacedImage.of(image.grid, [*runs], first, generated))
        # A token that holds any of a masked part has no loss, whatever else it holds.
        masked = done.covered(self._masked_marks)
        answering = [*done.loss_spans[:1], *masked[:1], *(i.span for i in images if i.generated)]
        mixed = [own for own in self._pieces if any(piece.image is not None for piece in own)]
        return TokenSequence(
            input_ids=done.input_ids,
            prefix_length=min((span.start for span in answering), default=len(done.input_ids)),
            loss_spans=_without(done.loss_spans, masked),
            images=tuple(images),
            parts=tuple(self._parts(done, images)),
            transitions=find_transitions(_resolved(own, done, images) for own in mixed),
            image_extents=tuple(done.span(image.extent) for image in self._images),
            doubts=tuple(self.doubts),
        )

    def _after_text(self) -> bool:
        return self.loss and bool(self._pieces[-1]) and self._pieces[-1][-1].image is None

    def _spell(self, spelling: Spelling, token: str, extent: list[Mark]) -> list[list[Mark]]:
        """Write a spelling, add all its marks to `extent`, and return those of each payload run."""
        # With codes in the vocabulary, a generated image is predicted as text is.
        in_labels = self.loss and self.settings.code_offset is not None
        ends_have_loss = self.loss and bool(self.settings.image_end_loss)
        runs = []
        for item in spelling:
            if isinstance(item, str):
                extent += self.tape.markup(item, ends_have_loss)
            else:
                runs.append(self.tape.token(token, in_labels, item))
                extent += runs[-1]
        return runs

    def _parts(self, done: Finished, images: list[PlacedImage]) -> Iterator[Part]:
        """The stored parts, in the row's order.

        One with no tokens is empty, at the end of its turn.
        """
        spans = {place: [done.span(marks)] for place, marks in self._texts.items() if marks}
        for written, image in zip(self._images, images, strict=True):
            spans.setdefault(written.place, []).append(image.span)
        end = 1
        for number, turn in enumerate(self.turns):
            own = [spans.get((number, place)) for place in range(len(turn.parts))]
            end = max((found[-1].end for found in own if found), default=end)
            if not turn.parts:
                yield Part(number, turn.role, "text", Span(end, end))
            for part, found in zip(turn.parts, own, strict=True):
                if not isinstance(part, Markup):
                    kind, text = describe_part(part, turn.role)
                    for span in found or [Span(end, end)]:
                        yield Part(number, turn.role, kind, span, text)


def describe_part(part: SizedPart, role: str) -> tuple[str, str]:
    """The kind and the text under which a sample stores a part."""
    part = unmasked(part)
    if isinstance(part, Slot | Clip):
        return "frame" if isinstance(part, Clip) or part.frame else "image", ""
    if isinstance(part, ToolCall):
        return "call", json.dumps(asdict(part), ensure_ascii=False)
    if isinstance(part, Thought):
        return "thought", part.text
    return "answer" if role == "assistant" else "text", part if isinstance(part, str) else part.text


def _without(spans: Sequence[Span], holes: Sequence[Span]) -> tuple[Span, ...]:
    """`spans` minus `holes`. Both are in order, and `spans` are merged."""
    if not holes:
        return tuple(spans)
    kept, left = [], deque(holes)
    for span in spans:
        start = span.start
        while left and left[0].start < span.end:
            kept.append(Span(start, max(start, left[0].start)))
            start = max(start, min(left[0].end, span.end))
            if left[0].end > span.end:
                break
            left.popleft()
        kept.append(Span(start, span.end))
    return merge_spans(kept)


def _resolved(pieces: list[_Piece], done: Finished, images: list[PlacedImage]) -> list[Piece]:
    resolved: list[Piece] = []
    for piece in pieces:
        target = done.span(piece.target)
        # A token that holds characters of two pieces is a target only once.
        start = max(target.start, resolved[-1].target.end) if resolved else target.start
        source = done.span(piece.source) if piece.source else None
        codes = None if piece.image is None else images[piece.image].code_span
        resolved.append(Piece(source, Span(min(start, target.end), target.end), codes))
    return resolved
