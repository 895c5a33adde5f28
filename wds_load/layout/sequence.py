"""Turns to one token sequence. Spans come from the parts as they are written, never from a search.

ChatML:  <|im_start|>{role}\\n{parts}<|im_end|>, with \\n between turns
raw:     {system}\\n, each given image as <image>\\n{image}\\n, {user}\\n, {completion}{end token}
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from wds_load.format.record import Laid
from wds_load.format.sample import Part, PlacedImage
from wds_load.format.spans import Span
from wds_load.layout.settings import (
    IM_END,
    IM_START,
    IMAGE_PAD,
    THINK_END,
    THINK_START,
    VISION_END,
    VISION_START,
    LayoutSettings,
)
from wds_load.layout.tape import Finished, Mark, Tape
from wds_load.layout.transitions import Piece, find_transitions
from wds_load.layout.turns import Markup, SizedTurn, Slot, Thought, Turn
from wds_load.layout.vocabulary import Vocabulary


@dataclass
class _Piece:
    source: list[Mark]
    target: list[Mark]
    image: int | None = None


@dataclass
class _Writer:
    """Writes turns to a tape, and notes where their parts, images and pieces went."""

    tape: Tape
    settings: LayoutSettings
    end_token: int | str
    parts: list[tuple[int, str, str, list[Mark], str]] = field(default_factory=list)
    images: list[tuple[Slot, list[Mark], bool]] = field(default_factory=list)
    pieces: list[list[_Piece]] = field(default_factory=list)

    def turn(self, number: int, turn: SizedTurn) -> None:
        chatml = self.settings.template == "chatml"
        if chatml:
            self.tape.markup(f"{chr(10) if number else ''}{IM_START}{turn.role}\n", False)
        if turn.role == "assistant":
            self._response(number, turn)
        else:
            self._context(number, turn, chatml)

    def _context(self, number: int, turn: SizedTurn, chatml: bool) -> None:
        for place, part in enumerate(turn.parts):
            if isinstance(part, Markup):
                self.tape.markup(part.text, False)
            elif isinstance(part, Slot):
                self.tape.text("" if chatml else "<image>\n", False)
                self.tape.token(VISION_START, False)
                self._payload(number, turn, part)
                # The turn's own newline follows an image that ends it.
                self.tape.text("" if chatml or place + 1 == len(turn.parts) else "\n", False)
            elif isinstance(part, Thought):
                raise ValueError(f"a {turn.role} turn holds a thought: only an assistant's can")
            elif part:
                if not chatml and place and isinstance(turn.parts[place - 1], Slot):
                    part = part.removeprefix("\n") or part
                self.parts.append((number, turn.role, "text", self.tape.text(part, False), part))
        self.tape.markup(IM_END if chatml else "\n", False)

    def _response(self, number: int, turn: SizedTurn) -> None:
        tape, loss = self.tape, turn.trained
        pieces: list[_Piece] = []
        parts = [part for part in turn.parts if part not in ("", Thought(""))]

        def extend_text(marks: list[Mark]) -> None:
            """A scaffold belongs to the text before it, or else is a piece with no source."""
            if not pieces or pieces[-1].image is not None:
                pieces.append(_Piece([], []))
            pieces[-1].target += marks

        for place, part in enumerate(parts):
            lead = tape.markup(self.settings.separator if place else "", loss)
            if isinstance(part, Markup):
                extend_text(lead + tape.markup(part.text, loss))
            elif isinstance(part, Slot):
                marker = self.settings.scaffold_for(part.grid.rows, part.grid.cols)
                lead += tape.markup(marker if part.scaffold else "", loss)
                extend_text(lead + tape.token(VISION_START, loss))
                payload = self._payload(number, turn, part)
                pieces.append(_Piece(payload, payload, len(self.images) - 1))
            else:
                if isinstance(part, Thought):
                    kind, text = "thought", part.text
                    lead += tape.token(THINK_START, loss)
                    body = tape.text(text, loss)
                    close = tape.token(THINK_END, loss)
                else:
                    kind, text = "answer", part
                    wrapper = self.settings.answer_wrapper if place + 1 == len(parts) else ""
                    opening, _, closing = wrapper.partition("{answer}")
                    lead += tape.markup(opening, loss)
                    body = tape.text(text, loss)
                    close = tape.markup(closing, loss)
                self.parts.append((number, turn.role, kind, body, text))
                pieces.append(_Piece(body, lead + body + close))
        end = tape.token(self.end_token, loss)
        if pieces and pieces[-1].image is None:
            extend_text(end)
        if loss:
            self.pieces.append(pieces)

    def _payload(self, number: int, turn: SizedTurn, slot: Slot) -> list[Mark]:
        # With codes in the vocabulary, a generated image is predicted as text is.
        in_labels = turn.trained and self.settings.code_offset is not None
        payload = self.tape.token(IMAGE_PAD, in_labels, slot.grid.positions)
        self.tape.token(VISION_END, False)
        self.images.append((slot, payload, turn.trained))
        self.parts.append((number, turn.role, "frame" if slot.frame else "image", payload, ""))
        return payload


def lay_out(turns: Sequence[SizedTurn], vocabulary: Vocabulary, settings: LayoutSettings) -> Laid:
    """The prefix ends where loss first begins. A row's own system turn beats the setting's."""
    if settings.system_prompt and turns[0].role != "system":
        turns = [Turn("system", [settings.system_prompt]), *turns]
    end_token = IM_END if settings.template == "chatml" else vocabulary.eos_id
    writer = _Writer(Tape(vocabulary, settings.allow_tokens), settings, end_token)
    for number, turn in enumerate(turns):
        writer.turn(number, turn)
    return _resolve(writer, writer.tape.finish())


def lay_out_document(text: str, vocabulary: Vocabulary, settings: LayoutSettings) -> Laid:
    """Plain text and the tokenizer's end token, with no template and loss throughout."""
    tape = Tape(vocabulary, settings.allow_tokens)
    marks = tape.text(text, True)
    tape.token(vocabulary.eos_id, True)
    done = tape.finish()
    part = Part(0, "none", "text", done.span(marks), text)
    return Laid(done.input_ids, 0, done.loss_spans, parts=(part,))


def _resolve(writer: _Writer, done: Finished) -> Laid:
    images, first = [], 0
    for slot, marks, generated in writer.images:
        codes = Span(first, first + slot.grid.positions)
        images.append(PlacedImage(slot.grid, done.span(marks), codes, generated))
        first = codes.end

    def piece(written: _Piece) -> Piece:
        source = done.span(written.source) if written.source else None
        codes = None if written.image is None else images[written.image].code_span
        return Piece(source, done.span(written.target), codes)

    return Laid(
        input_ids=done.input_ids,
        prefix_length=done.loss_spans[0].start if done.loss_spans else len(done.input_ids),
        loss_spans=done.loss_spans,
        images=tuple(images),
        parts=tuple(
            Part(turn, role, kind, done.span(marks), text)
            for turn, role, kind, marks, text in writer.parts
        ),
        transitions=find_transitions([piece(p) for p in turn] for turn in writer.pieces),
    )
