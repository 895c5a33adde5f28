"""Turns to one token sequence. A pure function: the builder and the views both call it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from wds_load.format.lazy import cached_property
from wds_load.format.manifest import ChatTemplate, Geometry, Recipe
from wds_load.format.record import TokenSequence
from wds_load.format.sample import Part
from wds_load.format.spans import Span
from wds_load.layout.details import details_of
from wds_load.layout.images import FAMILIES, image_rule
from wds_load.layout.images.rule import ImageRule, VideoRule
from wds_load.layout.long_text import WINDOW, ids_in_pieces
from wds_load.layout.runs import Encoded, Runs
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.tape import Tape
from wds_load.layout.templates import Template, open_template
from wds_load.layout.templates.fixed import write_part
from wds_load.layout.turns import (
    Chat,
    Clip,
    LayoutError,
    Masked,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    Turn,
    unmasked,
)
from wds_load.layout.vocabulary import Vocabulary
from wds_load.layout.writer import Writer

# With more chats half laid out, their objects grow old, and Python collects its whole heap.
_TOGETHER = 8


@dataclass(frozen=True)
class Layout:
    """All that decides a sequence, apart from its turns. Safe to share between threads."""

    vocabulary: Vocabulary
    settings: LayoutSettings = field(default_factory=LayoutSettings)
    geometry: Geometry = field(default_factory=Geometry)
    chat_template: ChatTemplate | None = None
    #: What the tokenizer puts before a plain text, if anything.
    bos_ids: tuple[int, ...] = ()

    @classmethod
    def of(cls, recipe: Recipe, vocabulary: Vocabulary) -> "Layout":
        """The layout that a dataset was built with."""
        geometry, bos_ids = recipe.vision.geometry, recipe.tokenizer.bos_ids
        return cls(vocabulary, LayoutSettings.of(recipe), geometry, recipe.chat_template, bos_ids)

    def __reduce__(self) -> tuple[object, ...]:
        # A compiled template cannot be pickled.
        return Layout, tuple(getattr(self, own.name) for own in fields(self))

    @cached_property
    def images(self) -> ImageRule | None:
        return image_rule(self.geometry, self.settings)

    @cached_property
    def template(self) -> Template:
        return open_template(
            self.settings, self.vocabulary, self.images, self.chat_template, self.bos_ids
        )

    def image_rule(self) -> ImageRule:
        """The model's image rule. Raises `LayoutError` if the model can be given no image."""
        if self.images is None:
            known = ", ".join(filter(None, FAMILIES))
            raise LayoutError(
                f"the row has an image, and the model ({self.geometry.family}) takes none, or "
                f"none whose tokens are known. Those are known of {known}",
                "image for a text model",
            )
        return self.images

    def video_rule(self, role: str) -> VideoRule | None:
        """The video rule for that role's turns.

        `None` where a video is written as one image for each frame.
        """
        return self.template.video if role != "assistant" else None


@dataclass(frozen=True)
class RenderedChat:
    request: Runs
    writer: Writer
    details: dict[str, Any]
    is_document: bool = False

    def finish(self, encoded: list[Encoded]) -> TokenSequence:
        laid, details = self.writer.finish(encoded), self.details
        if self.is_document and laid.image_extents:
            details = {"extents": [[extent.start, extent.end] for extent in laid.image_extents]}
        return replace(laid, details=details) if details else laid


@dataclass(frozen=True)
class RenderedDocument:
    request: Runs
    text: str
    pieces: list[str | int]
    layout: Layout

    def finish(self, encoded: list[Encoded]) -> TokenSequence:
        layout, short = self.layout, iter(encoded)
        vocabulary, arrays = layout.vocabulary, [np.array(layout.bos_ids, np.int32)]
        for place, piece in enumerate(self.pieces):
            if isinstance(piece, int):
                arrays.append(np.array([piece], np.int32))
            elif len(piece) <= WINDOW:
                arrays.append(np.array(next(short).ids, np.int32))
            else:
                pieces = ids_in_pieces(vocabulary, piece, not place)
                arrays += [np.array(ids, np.int32) for ids, _ in pieces]
        input_ids = np.concatenate([*arrays, np.array([vocabulary.eos_id], np.int32)])
        first, length = len(layout.bos_ids), len(input_ids)
        part = Part(0, "none", "text", Span(first, length - 1), self.text)
        return TokenSequence(input_ids, first, (Span(first, length),), parts=(part,))


Rendered = RenderedChat | RenderedDocument


def tokenise(
    rendered: Sequence[Rendered], vocabulary: Vocabulary, threads: bool = True
) -> list[TokenSequence]:
    encoded = vocabulary.encode_batch([each.request for each in rendered], threads)
    return [each.finish(own) for each, own in zip(rendered, encoded, strict=True)]


def assemble(chat: Chat, layout: Layout, vocabulary: Vocabulary | None = None) -> TokenSequence:
    """A chat as one token sequence. Raises `LayoutError`. `vocabulary` overrides the layout's."""
    return tokenise([render_chat(chat, layout, vocabulary)], vocabulary or layout.vocabulary)[0]


def assemble_all(chats: Sequence[Chat], layout: Layout) -> Iterator[TokenSequence]:
    for first in range(0, len(chats), _TOGETHER):
        rendered = [render_chat(chat, layout) for chat in chats[first : first + _TOGETHER]]
        yield from tokenise(rendered, layout.vocabulary, threads=False)


def render_chat(chat: Chat, layout: Layout, vocabulary: Vocabulary | None = None) -> RenderedChat:
    """The prefix ends where loss first begins. A row's own system turn beats the setting's."""
    settings, template = layout.settings, layout.template
    # An empty system turn is how a row turns off the default prompt of a model's own template.
    is_empty = chat.turns[0].role == "system" and not chat.turns[0].parts
    if is_empty and (settings.system_prompt or not layout.chat_template):
        chat = replace(chat, turns=chat.turns[1:])
    system: SizedTurn = Turn("system", [settings.system_prompt])
    own_system = chat.turns[0].role == "system" and [*chat.turns[0].parts] == system.parts
    if settings.system_prompt and chat.turns[0].role != "system":
        chat = replace(chat, turns=[system, *chat.turns])
    turns = [Turn(t.role, [*_written(t, layout)], t.loss, t.fields) for t in chat.turns]
    masked = {
        (number, place)
        for number, turn in enumerate(turns)
        for place, part in enumerate(turn.parts)
        if isinstance(part, Masked)
    }
    if masked:
        turns = [replace(turn, parts=[*map(unmasked, turn.parts)]) for turn in turns]
    tape = Tape(vocabulary or layout.vocabulary, settings.allow_tokens, template.seamless)
    writer = Writer(turns, tape, settings, layout.images, masked)
    template.write(Chat(turns, chat.tools, chat.awaits_answer), writer)
    return RenderedChat(tape.request(), writer, details_of(chat, own_system))


def assemble_document(text: str, layout: Layout) -> TokenSequence:
    return tokenise([render_document(text, layout)], layout.vocabulary)[0]


def render_document(text: str, layout: Layout) -> RenderedDocument:
    """The tokenizer's BOS, the text and the end token, with no template and loss throughout."""
    pieces = layout.vocabulary.split(text, layout.settings.allow_tokens)
    short = [piece for piece in pieces if isinstance(piece, str) and len(piece) <= WINDOW]
    return RenderedDocument(Runs(short, short[:1] == pieces[:1], False), text, pieces, layout)


def render_interleaved(turn: SizedTurn, layout: Layout) -> RenderedChat:
    """A document with images among its texts. They are generated if the turn is an assistant's."""
    turn = replace(turn, parts=[*_written(replace(turn, role="assistant"), layout)])
    tape = Tape(layout.vocabulary, layout.settings.allow_tokens)
    writer = Writer([turn], tape, layout.settings, layout.images)
    tape.open_with(layout.bos_ids)
    writer.set_loss(True)
    for place, part in enumerate(turn.parts):
        given = isinstance(part, Slot) and not turn.trained
        if given:
            writer.set_loss(False)
        write_part(writer, (0, place), part)
        if given:
            writer.set_loss(True)
    writer.close(tape.token(layout.vocabulary.eos_id, True))
    return RenderedChat(tape.request(), writer, {}, is_document=True)


def _written(turn: SizedTurn, layout: Layout) -> Iterator[SizedPart]:
    """The parts that a template is given: none empty, and no video that it has no form for."""
    for part in turn.parts:
        if isinstance(part, str):
            yield from [part] if part else ()
            continue
        if isinstance(part, Slot | Clip):
            layout.image_rule()
        if isinstance(unmasked(part), Thought) and turn.role != "assistant":
            raise LayoutError(f"a {turn.role} turn holds a thought: only an assistant's can")
        if isinstance(part, Clip) and not layout.video_rule(turn.role):
            yield from [Slot(part.grid, frame=True)] * part.frames
        elif unmasked(part) not in ("", Thought("")):
            yield part
