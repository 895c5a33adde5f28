"""A chat or a document to one token sequence, in three plain steps.

    rendered = render_chat(chat, layout)                      # the template's text; no tokens yet
    (encoded,) = vocabulary.encode_batch([rendered.request])  # may take many rows at once
    sequence = rendered.finish(encoded)                       # ids, loss spans, parts, transitions

`tokenise` does the last two for a list, and `assemble` all three for one chat.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import ChatTemplate, Geometry, Recipe
from wds_load.format.record import TokenSequence
from wds_load.format.sample import IGNORE_INDEX, Part
from wds_load.format.spans import Span
from wds_load.layout.buffer import TokenBuffer
from wds_load.layout.disassemble import details_of
from wds_load.layout.images import TEXT_ONLY, image_rule
from wds_load.layout.images.processors import ProcessorRule
from wds_load.layout.images.rule import ImageRule, VideoRule
from wds_load.layout.settings import LayoutSettings
from wds_load.layout.templates.fixed import FIXED_TEMPLATES, FixedTemplate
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
    is_blank,
    unmasked,
)
from wds_load.layout.vocabulary import WINDOW, EncodeRequest, Vocabulary
from wds_load.layout.words import Encoded
from wds_load.layout.writer import SequenceWriter, true_spans

if TYPE_CHECKING:
    from wds_load.layout.templates.jinja_template import JinjaTemplate

# With more chats half laid out, their objects grow old, and Python collects its whole heap.
_CHATS_AT_ONCE = 8


@dataclass(frozen=True)
class Layout:
    """All that decides a sequence, apart from its turns. Safe to share between threads."""

    vocabulary: Vocabulary
    settings: LayoutSettings = field(default_factory=LayoutSettings)
    geometry: Geometry = field(default_factory=Geometry)
    chat_template: ChatTemplate | None = None
    #: What the tokenizer puts before a plain text, if anything.
    bos_ids: tuple[int, ...] = ()
    #: What errors call the chat template.
    template_name: str = field(default="the chat template", compare=False)

    @classmethod
    def of(cls, recipe: Recipe, vocabulary: Vocabulary, location: str = "the dataset") -> "Layout":
        """The layout that the dataset at `location` was built with."""
        settings = LayoutSettings.of(recipe)
        geometry = recipe.vision.geometry
        bos_ids = recipe.tokenizer.bos_ids
        name = f"the chat template of {location}"
        return cls(vocabulary, settings, geometry, recipe.chat_template, bos_ids, name)

    def __reduce__(self) -> tuple[object, ...]:
        # A compiled template cannot be pickled.
        return Layout, tuple(getattr(self, own.name) for own in fields(self))

    @cached_property
    def images(self) -> ImageRule | None:
        """The model's image rule, or `None` if it can be given no image."""
        return image_rule(self.geometry, self.settings)

    @cached_property
    def template(self) -> "FixedTemplate | JinjaTemplate":
        name = self.settings.template
        if name in FIXED_TEMPLATES:
            return FIXED_TEMPLATES[name](self.bos_ids, self.vocabulary.eos_id)
        if self.chat_template is None:
            raise DatasetError(f"the template is {name!r}, and its text is missing")
        # Only these templates need jinja2.
        from wds_load.layout.templates.jinja_template import JinjaTemplate

        return JinjaTemplate(
            self.chat_template,
            self.vocabulary,
            self.images,
            self.settings,
            self.bos_ids,
            self.template_name,
        )

    def image_rule(self) -> ImageRule:
        """The model's image rule. Raises `LayoutError` if the model can be given no image."""
        if self.images is None:
            kind = self.geometry.family.removesuffix(TEXT_ONLY)
            raise LayoutError(
                f"the row has an image, and the model ({kind}) takes none in this build",
                "image for a text model",
            )
        return self.images

    def video_rule(self, role: str) -> VideoRule | None:
        """The rule for a video in that role's turn. `None` where each frame is an image."""
        return self.template.video if role != "assistant" else None


class Rendered(NamedTuple):
    """A chat or a document that waits for the tokenizer. `finish` takes the answer to `request`."""

    request: EncodeRequest
    finish: Callable[[Sequence[Encoded]], TokenSequence]
    #: Those of its sequence, which are known already.
    warnings: Sequence[str] = ()


def render_chat(
    chat: Chat, layout: Layout, vocabulary: Vocabulary | None = None, kept: int | None = None
) -> Rendered:
    """Put a chat through the template. Raises `LayoutError`. `vocabulary` beats the layout's.

    `kept` is how many of its images will be left, if the sequence is to be truncated.
    """
    chat, repeats_system_prompt = _with_system_prompt(chat, layout)
    forms = None if vocabulary else layout.template.forms
    writer = forms.fill(chat) if forms else None
    writer = writer or _written(chat, layout, vocabulary or layout.vocabulary, kept)
    finish = partial(writer.finish, details=details_of(chat, repeats_system_prompt))
    return Rendered(writer.buffer.request(), finish, writer.warnings)


def _written(
    chat: Chat, layout: Layout, vocabulary: Vocabulary, kept: int | None
) -> SequenceWriter:
    settings, template = layout.settings, layout.template
    turns: list[SizedTurn] = []
    masked = set()
    for number, turn in enumerate(chat.turns):
        parts = _parts_to_write(turn.parts, turn.role, layout)
        for place, part in enumerate(parts):
            if isinstance(part, Masked):
                masked.add((number, place))
                parts[place] = part.part
        turns.append(Turn(turn.role, parts, turn.loss, turn.fields))
    turns = _with_settled_images(turns, layout, kept)
    buffer = TokenBuffer(vocabulary, settings.allow_tokens, template.seamless)
    writer = SequenceWriter(turns, buffer, settings, layout.images, masked)
    template.write(replace(chat, turns=turns), writer)
    return writer


def render_document(text: str, layout: Layout) -> Rendered:
    """The tokenizer's BOS, the text and the end token, with no template and loss after the BOS."""
    vocabulary, bos_ids = layout.vocabulary, layout.bos_ids
    pieces = vocabulary.split_text(text, layout.settings.allow_tokens)
    short = [piece for piece in pieces if isinstance(piece, str) and len(piece) <= WINDOW]

    def finish(encoded: Sequence[Encoded]) -> TokenSequence:
        short_pieces = iter(encoded)
        ids = array("i", bos_ids)
        for place, piece in enumerate(pieces):
            if isinstance(piece, int):
                ids.append(piece)
            elif len(piece) <= WINDOW:
                ids += next(short_pieces).ids
            else:
                for window, _ in vocabulary.encode_in_windows(piece, at_start=place == 0):
                    ids.fromlist(window)
        ids.append(vocabulary.eos_id)
        loss = Span(len(bos_ids), len(ids))
        part = Part(0, "none", "text", Span(loss.start, loss.end - 1), text)
        return TokenSequence(np.frombuffer(ids, np.int32), loss.start, (loss,), parts=(part,))

    at_start = short[:1] == pieces[:1]
    return Rendered(EncodeRequest(short, at_start, with_offsets=False), finish)


def render_ids(ids: list[int], labels: list[int] | None, layout: Layout) -> Rendered:
    """A document that is tokenised already, without the padding at its end.

    It gets any BOS and end token that it lacks, unless `labels` say which of its ids have loss.
    """
    vocabulary, bos_ids = layout.vocabulary, [*layout.bos_ids]
    end = len(ids)
    # The first of a run of padding may be the document's own end.
    last_kept = 2 if labels or vocabulary.pad_id == vocabulary.eos_id else 1
    while end > 1 and ids[end - last_kept : end] == [vocabulary.pad_id] * last_kept:
        end -= 1
    ids = ids[:end]
    start = len(bos_ids) if ids[: len(bos_ids)] == bos_ids else 0
    end = max(start, end - (ids[-1] == vocabulary.eos_id))
    text = vocabulary.decode(ids[start:end])
    if labels is None:
        ids = [*bos_ids, *ids[start:end], vocabulary.eos_id]
        start, end = len(bos_ids), len(ids) - 1
        loss: tuple[Span, ...] = (Span(start, len(ids)),)
    else:
        loss = true_spans(np.array(labels[: len(ids)]) != IGNORE_INDEX)
    sequence = TokenSequence(
        np.array(ids, np.int32),
        loss[0].start if loss else len(ids),
        loss,
        parts=(Part(0, "none", "text", Span(start, end), text),),
        details={"ids": "plain" if labels is None else "labelled"},
    )
    return Rendered(EncodeRequest([], False, with_offsets=False), lambda _: sequence)


def render_interleaved(turn: SizedTurn, layout: Layout) -> Rendered:
    """A document with images among its texts. They are generated if the turn is an assistant's."""
    # As in an assistant's turn, a video is an image for each frame.
    turn = replace(turn, parts=_parts_to_write(turn.parts, "assistant", layout))
    (turn,) = _with_settled_images([turn], layout)
    buffer = TokenBuffer(layout.vocabulary, layout.settings.allow_tokens)
    writer = SequenceWriter([turn], buffer, layout.settings, layout.images)
    buffer.bos(layout.bos_ids)
    writer.set_loss(True)
    for place, part in enumerate(turn.parts):
        if isinstance(part, Slot) and not turn.trained:
            writer.set_loss(False)
            writer.image((0, place), part)
            writer.set_loss(True)
        else:
            writer.part((0, place), part)
    writer.add_closing(buffer.write([layout.vocabulary.eos_id], loss=True))

    def finish(encoded: Sequence[Encoded]) -> TokenSequence:
        sequence = writer.finish(encoded, details={})
        extents = [[span.start, span.end] for span in sequence.image_extents]
        return replace(sequence, details={"extents": extents}) if extents else sequence

    return Rendered(buffer.request(), finish)


def tokenise(
    rendered: Sequence[Rendered], vocabulary: Vocabulary, threads: bool = True
) -> Iterator[TokenSequence]:
    """Finish them in order, with as few calls of the tokenizer as its memory allows."""
    start = characters = 0
    for end, last in enumerate(rendered, 1):
        characters += sum(map(len, last.request.texts))
        if characters > WINDOW or end == len(rendered):
            batch = rendered[start:end]
            encoded = vocabulary.encode_batch([each.request for each in batch], threads)
            yield from (each.finish(own) for each, own in zip(batch, encoded, strict=True))
            start = end
            characters = 0


def assemble(chat: Chat, layout: Layout, vocabulary: Vocabulary | None = None) -> TokenSequence:
    """One chat's sequence. Raises `LayoutError`. `vocabulary` beats the layout's."""
    return next(tokenise([render_chat(chat, layout, vocabulary)], vocabulary or layout.vocabulary))


def assemble_all(chats: Sequence[Chat], layout: Layout) -> Iterator[TokenSequence]:
    """`assemble` for many chats while loading, where the process may fork later: no threads."""
    for first in range(0, len(chats), _CHATS_AT_ONCE):
        rendered = [render_chat(chat, layout) for chat in chats[first : first + _CHATS_AT_ONCE]]
        yield from tokenise(rendered, layout.vocabulary, threads=False)


def assemble_document(text: str, layout: Layout) -> TokenSequence:
    return next(tokenise([render_document(text, layout)], layout.vocabulary))


def joined_tokens(pieces: Sequence[str | Tokens], layout: Layout) -> Tokens:
    """Texts and tokens as one part, which an answer wrapper needs. Each text is tokenised alone."""
    vocabulary = layout.vocabulary
    ids: list[int] = []
    for piece in pieces:
        if isinstance(piece, Tokens):
            ids += piece.ids
            continue
        for each in vocabulary.split_text(piece, layout.settings.allow_tokens):
            ids += [each] if isinstance(each, int) else vocabulary.encode(each, at_start=False)
    return Tokens(ids, "".join(p if isinstance(p, str) else p.text for p in pieces))


def _with_system_prompt(chat: Chat, layout: Layout) -> tuple[Chat, bool]:
    """The chat with the build's system prompt, unless it has a system turn of its own.

    Also says whether that turn of its own equals the build's prompt.
    """
    prompt = layout.settings.system_prompt
    first = chat.turns[0]
    # A blank system turn stays only to turn off the default prompt of a model's own template.
    is_blank_system = first.role == "system" and all(map(is_blank, first.parts))
    if is_blank_system and (prompt or not layout.chat_template):
        chat = replace(chat, turns=chat.turns[1:])
        first = chat.turns[0]
    if first.role == "system":
        return chat, list(first.parts) == [prompt]
    if prompt:
        chat = replace(chat, turns=[Turn("system", [prompt]), *chat.turns])
    return chat, False


def _with_settled_images(
    turns: list[SizedTurn], layout: Layout, kept: int | None = None
) -> list[SizedTurn]:
    """The turns with the tokens that a processor gives their images, the first `kept` apart."""
    rule = layout.images
    if not isinstance(rule, ProcessorRule):
        return turns
    slots = [part for turn in turns for part in turn.parts if isinstance(part, Slot)]
    kept = len(slots) if kept is None else kept
    settled = iter(rule.settle(slots[:kept]) + rule.settle(slots[kept:]))
    return [
        replace(turn, parts=[next(settled) if isinstance(p, Slot) else p for p in turn.parts])
        for turn in turns
    ]


def _parts_to_write(parts: Sequence[SizedPart], role: str, layout: Layout) -> list[SizedPart]:
    """The parts that a template is given: none empty, and no video that it has no form for."""
    kept: list[SizedPart] = []
    for part in parts:
        if isinstance(part, str):
            if part:
                kept.append(part)
        elif isinstance(part, Slot | Clip):
            layout.image_rule()  # Refuses a model that takes no images.
            if isinstance(part, Clip) and not layout.video_rule(role):
                kept += [Slot(part.grid, frame=True)] * part.frames
            else:
                kept.append(part)
        elif isinstance(unmasked(part), Thought) and role != "assistant":
            raise LayoutError(f"a {role} turn holds a thought: only an assistant's can")
        elif unmasked(part) not in ("", Thought("")):
            kept.append(part)
    return kept
