"""What templates write to, and how that becomes a `TokenSequence`.

A `SequenceWriter` keeps the buffer's references for each part and image of a chat. So loss spans,
parts and transitions come from the writing, and never from a search of the ids.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from wds_load.format.record import TokenSequence
from wds_load.format.sample import Grid, Part, PlacedImage
from wds_load.format.spans import (
    TEXT_TO_VISUAL,
    VISUAL_TO_TEXT,
    Span,
    Transition,
    span_mask,
)
from wds_load.layout.buffer import Ref, TokenBuffer
from wds_load.layout.images.rule import Expansion, ImageRule, VideoRule
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.turns import (
    Clip,
    Markup,
    PartIndex,
    SizedPart,
    SizedTurn,
    Slot,
    TemplateWarning,
    Thought,
    Tokens,
    ToolCall,
    changed,
    shared_length,
    unmasked,
)
from wds_load.layout.words import Encoded


class TransitionPiece(Struct, frozen=True, gc=False):
    """A text or an image of an answer: the tokens to blind (`source`) and to score (`target`)."""

    source: Span | None
    target: Span
    #: An image's rows of the codes. `None` for a text.
    codes: Span | None = None


class _WrittenPiece(Struct, gc=False):
    """A `TransitionPiece` before tokenising. `image` is the image's index in the sequence."""

    source: list[Ref]
    target: list[Ref]
    image: int | None = None


class _WrittenImage(Struct, gc=False):
    part: PartIndex
    grid: Grid
    #: Each run of its payload tokens.
    runs: list[Ref]
    #: The payload with its markers.
    extent: list[Ref]


class SequenceWriter:
    """Writes one chat's parts to a buffer, and notes where each goes.

    Within a turn that has loss, it also divides the writing into the pieces between which
    transitions lie. Markup joins a piece through `add_opening`, `add_closing` or `add_marker`.
    """

    def __init__(
        self,
        turns: Sequence[SizedTurn],
        buffer: TokenBuffer,
        settings: LayoutSettings,
        image_rule: ImageRule | None,
        masked: Collection[PartIndex] = (),
    ) -> None:
        """`masked` are the parts that have no loss, whatever their turn has."""
        self.buffer = buffer
        self.settings = settings
        #: Whether what is written now has loss.
        self.loss = False
        self.masked = masked
        #: Whether the markup that is written now is a masked part's.
        self.masking = False
        self.warnings: list[TemplateWarning] = []
        self._turns = turns
        self._image_rule = image_rule
        self._texts: dict[PartIndex, list[Ref]] = {}
        self._images: list[_WrittenImage] = []
        # A list for each call of `set_loss`.
        self._pieces: list[list[_WrittenPiece]] = []
        # The markup that waits for the next piece.
        self._opening: list[Ref] = []
        self._masked_refs: list[Ref] = []

    def set_loss(self, loss: bool) -> None:
        """Call where an assistant's turn begins and ends. No transition reaches across a call."""
        self.loss = loss
        self._opening = []
        self._pieces.append([])

    def markup(self, text: str) -> list[Ref]:
        """Write the template's text. A masked part's belongs to no piece, so has no references."""
        refs = self.buffer.markup(text, self.loss)
        if self.masking and self.loss:
            self._masked_refs += refs
            return []
        return refs

    def add_opening(self, refs: list[Ref]) -> None:
        """That markup opens the next piece, as `<think>` does."""
        self._opening += refs

    def add_closing(self, refs: list[Ref]) -> None:
        """That markup ends the text before it, as `</think>` does. An image has no such end."""
        if self._follows_text():
            self._pieces[-1][-1].target += refs
        else:
            self._opening += refs

    def add_marker(self, refs: list[Ref]) -> None:
        """That markup is a target in itself: it joins the text before it, or has no source."""
        refs = self._opening + refs
        self._opening = []
        if self.loss and refs:
            if not self._follows_text():
                self._pieces[-1].append(_WrittenPiece([], []))
            self._pieces[-1][-1].target += refs

    def part(self, index: PartIndex, part: SizedPart) -> None:
        """Write a text, an image or markup: any part that needs no tags round it."""
        if isinstance(part, Markup):
            self.add_marker(self.markup(part.text))
        elif isinstance(part, Slot):
            self.image(index, part)
        else:
            assert isinstance(part, str | Tokens)
            self.text(index, part)

    def text(self, index: PartIndex, text: str | Tokens | list[str | int]) -> None:
        """Write the part at `index` as the template shows it: a text, or its pieces and ids."""
        loss = self.loss and index not in self.masked
        if isinstance(text, str):
            refs = self.buffer.text(text, loss)
        else:
            refs = self.buffer.write(text.ids if isinstance(text, Tokens) else text, loss)
        self._texts[index] = refs
        if loss and (self._opening or refs):
            self._pieces[-1].append(_WrittenPiece(refs, self._opening + refs))
        elif self.loss and not loss:
            self._masked_refs += refs
        self._opening = []

    def image(self, index: PartIndex, slot: Slot, marked: bool = True) -> None:
        """Write an image. In an assistant's turn, the scaffold and opening marker have its loss."""
        rule, grid = self._image_rule, slot.grid
        assert rule is not None
        whole = slot.expansion or rule.expand(grid)
        first, *rest = expansion = whole if marked else whole[1:-1]
        marker = []
        if self._turns[index[0]].role == "assistant" and slot.scaffold:
            marker += self.markup(self.settings.scaffold_for(grid.rows, grid.cols))
        if isinstance(first, str):
            marker += self.markup(first)
            expansion = rest
        before = self._opening + marker
        self.add_marker(marker)
        runs, written = self._expansion(expansion, rule.token)
        if self.loss:
            payload = [runs[0], runs[-1]]
            self._pieces[-1].append(_WrittenPiece(payload, payload, len(self._images)))
        self._images.append(_WrittenImage(index, grid, runs, before + written))

    def clip(self, index: PartIndex, clip: Clip, rule: VideoRule, marked: bool = True) -> None:
        """Write a video in its model's own form. Each frame counts as an image."""
        expansion = rule.expand(clip)
        if not marked and expansion[0] == rule.placeholder.partition(rule.token)[0]:
            expansion = expansion[1:-1]
        runs, written = self._expansion(expansion, rule.token)
        self._images += [_WrittenImage(index, clip.grid, [run], written) for run in runs]

    def written_texts(self) -> list[str | int]:
        """The pieces that the parts' texts were written as, in the parts' order."""
        return [self.buffer.pieces[ref] for _, refs in sorted(self._texts.items()) for ref in refs]

    def with_texts(self, turns: Sequence[SizedTurn], texts: Sequence[str]) -> "SequenceWriter":
        """A copy to finish for other turns of one text each, with those for its `written_texts`."""
        by_ref = {self._texts[number, 0][0]: text for number, text in enumerate(texts)}
        return changed(self, _turns=turns, buffer=self.buffer.with_texts(by_ref))

    def finish(self, encoded: Sequence[Encoded], details: dict[str, Any]) -> TokenSequence:
        """The sequence, given the tokenizer's answer to `buffer.request()`."""
        input_ids = self.buffer.finish(encoded)
        span_of, covered_by = self.buffer.span_of, self.buffer.covered_by
        images: list[PlacedImage] = []
        for image in self._images:
            first_code = images[-1].code_span.end if images else 0
            runs = [span_of([run]) for run in image.runs]
            generated = self._turns[image.part[0]].trained
            images.append(PlacedImage.of(image.grid, runs, first_code, generated))

        with_loss = covered_by(self.buffer.with_loss)
        # A token that holds any of a masked part has no loss, whatever else it holds.
        masked = covered_by(self._masked_refs)
        answers = [*with_loss[:1], *masked[:1], *(each.span for each in images if each.generated)]
        turns_that_draw = [
            _resolve_pieces(pieces, images, self.buffer)
            for pieces in self._pieces
            if any(piece.image is not None for piece in pieces)
        ]
        prefix_length = min((span.start for span in answers), default=len(input_ids))
        if prompt_end := self.buffer.prompt_end():
            start, ids = prompt_end
            details = with_prompt_end(details, start, input_ids[start:prefix_length].tolist(), ids)
        return TokenSequence(
            input_ids=input_ids,
            prefix_length=prefix_length,
            loss_spans=_without(with_loss, masked, len(input_ids)) if masked else with_loss,
            images=tuple(images),
            parts=tuple(self._stored_parts(images)),
            transitions=find_transitions(turns_that_draw),
            details=details,
            image_extents=tuple(span_of(image.extent) for image in self._images),
            warnings=tuple(self.warnings),
        )

    def _follows_text(self) -> bool:
        return self.loss and bool(self._pieces[-1]) and self._pieces[-1][-1].image is None

    def _expansion(self, expansion: Expansion, token: str) -> tuple[list[Ref], list[Ref]]:
        """Write an expansion. Returns its runs of payload tokens, and all that it wrote."""
        # With codes in the vocabulary, a generated image is predicted as text is.
        payload_loss = self.loss and self.settings.code_offset is not None
        marker_loss = self.loss and bool(self.settings.image_end_loss)
        runs, written = [], []
        for item in expansion:
            if isinstance(item, str):
                written += self.buffer.markup(item, marker_loss)
            else:
                runs.append(self.buffer.repeat(token, item, payload_loss))
                written.append(runs[-1])
        return runs, written

    def _stored_parts(self, images: list[PlacedImage]) -> Iterator[Part]:
        """The parts in the row's order. One with no tokens has an empty span at its turn's end."""
        spans = {index: [self.buffer.span_of(refs)] for index, refs in self._texts.items() if refs}
        for written, image in zip(self._images, images, strict=True):
            spans.setdefault(written.part, []).append(image.span)
        end = 1
        for number, turn in enumerate(self._turns):
            by_part = [spans.get((number, place)) for place in range(len(turn.parts))]
            end = max((found[-1].end for found in by_part if found), default=end)
            if not turn.parts:
                yield Part(number, turn.role, "text", Span(end, end))
            for part, found in zip(turn.parts, by_part, strict=True):
                if not isinstance(part, Markup):
                    kind, text = describe_part(part, turn.role)
                    for span in found or [Span(end, end)]:
                        yield Part(number, turn.role, kind, span, text)


def with_prompt_end(
    details: Mapping[str, Any], start: int, stored: list[int], served: list[int]
) -> dict[str, Any]:
    """The details of a sample whose prefix ends on `stored`, and its prompt on `served`."""
    if stored == served:
        return {**details}
    shared = shared_length(stored, served)
    return {**details, "prompt_end": {"start": start + shared, "ids": served[shared:]}}


def describe_part(part: SizedPart, role: str) -> tuple[str, str]:
    """The kind and the text under which a sample stores a part."""
    part = unmasked(part)
    kind = "answer" if role == "assistant" else "text"
    if isinstance(part, str):
        return kind, part
    if isinstance(part, Slot | Clip):
        return "frame" if isinstance(part, Clip) or part.frame else "image", ""
    if isinstance(part, ToolCall):
        return "call", json.dumps(asdict(part), ensure_ascii=False)
    return "thought" if isinstance(part, Thought) else kind, part.text


def find_transitions(turns: Iterable[Sequence[TransitionPiece]]) -> tuple[Transition, ...]:
    """Within each turn, a transition for each change between text and image that has a source."""
    transitions: list[Transition] = []
    for pieces in turns:
        blocks = [list(block) for _, block in groupby(pieces, lambda piece: piece.codes is None)]
        for before, after in pairwise(blocks):
            if sources := tuple(piece.source for piece in before if piece.source):
                targets = tuple(piece.target for piece in after)
                codes = tuple(piece.codes for piece in after if piece.codes)
                direction = TEXT_TO_VISUAL if codes else VISUAL_TO_TEXT
                transitions.append(Transition(len(transitions), direction, sources, targets, codes))
    return tuple(transitions)


def _resolve_pieces(
    pieces: list[_WrittenPiece], images: list[PlacedImage], buffer: TokenBuffer
) -> list[TransitionPiece]:
    resolved: list[TransitionPiece] = []
    for piece in pieces:
        source = buffer.span_of(piece.source) if piece.source else None
        target = buffer.span_of(piece.target)
        # A token that holds characters of two pieces is a target only once.
        start = max(target.start, resolved[-1].target.end) if resolved else target.start
        codes = None if piece.image is None else images[piece.image].code_span
        resolved.append(TransitionPiece(source, Span(min(start, target.end), target.end), codes))
    return resolved


def _without(spans: Sequence[Span], holes: Sequence[Span], length: int) -> tuple[Span, ...]:
    """`spans` minus `holes`, in a sequence of that length."""
    return true_spans(span_mask(spans, length) & ~span_mask(holes, length))


def true_spans(mask: NDArray[np.bool_]) -> tuple[Span, ...]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return tuple(map(Span, edges[::2], edges[1::2]))
