"""A model's own chat template, or a user's: the ids that `apply_chat_template` gives, with spans.

The chat's `Rendering` is written out part by part, and tokenised as one string.
"""

import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache

from wds_load.errors import DatasetError
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import ChatTemplate
from wds_load.layout.buffer import TokenBuffer
from wds_load.layout.images.rule import ImageRule, VideoRule
from wds_load.layout.settings import THINK_END, THINK_START, LayoutSettings
from wds_load.layout.templates.capabilities import TemplateCapabilities, closing_of
from wds_load.layout.templates.forms import ChatForms
from wds_load.layout.templates.messages import TYPED_PARTS, MessageBuilder, Sentinels, text_breaks
from wds_load.layout.templates.renderer import Message, Renderer
from wds_load.layout.templates.rendering import Rendering, Switch
from wds_load.layout.turns import (
    Chat,
    Clip,
    LayoutError,
    PartIndex,
    Slot,
    Thought,
    ToolCall,
)
from wds_load.layout.vocabulary import Vocabulary, any_of
from wds_load.layout.writer import SequenceWriter

# For how many sets of rows' options what was learnt of the template is kept.
_OPTION_SETS = 64
#: A template's variable: true where a chat ends on an answer that begins with an image.
DRAWS_IMAGE = "draws_image"


class JinjaTemplate:
    seamless = True
    tokens: tuple[str, ...] = ()

    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        images: ImageRule | None,
        settings: LayoutSettings,
        bos_ids: tuple[int, ...],
        name: str,
    ) -> None:
        self.video = images.video if images else None
        self.chat_template = template
        self._settings = settings
        self._vocabulary = vocabulary
        self._with_options = lru_cache(_OPTION_SETS)(TemplateCapabilities.with_options)
        # A processor adds the tokenizer's BOS, and a tokenizer's `apply_chat_template` does not.
        self._bos_ids = bos_ids if template.of_processor else ()

        tools_source = template.source_with_tools or template.source
        all_text = "".join([template.source, tools_source, *map(str, template.variables.values())])
        mentioned = [token for token in vocabulary.added if token in all_text]

        def learn(source: str, needs_tools: bool) -> TemplateCapabilities:
            renderer = Renderer(source, template.variables, name)
            return TemplateCapabilities(renderer, mentioned, template.of_processor, needs_tools)

        self._usual = learn(template.source, needs_tools=False)
        self._with_tools = self._usual
        if tools_source != template.source:
            self._with_tools = learn(tools_source, needs_tools=True)

        #: By `Slot` and `Clip`: what the template writes for one.
        self.placeholders: dict[type, str] = {}
        # It is given a typed part if it takes one, and else that placeholder.
        self._media: dict[type, str | Message] = {}
        # Those whose token the template writes alone, to which a processor adds no markers.
        self._unmarked: set[type] = set()
        if images:
            self._learn_placeholder(Slot, images, self._image_placeholder(images, mentioned))
        if self.video:
            self._learn_placeholder(Clip, self.video, self.video.placeholder)

        control = {*vocabulary.added, THINK_START, THINK_END, *self.placeholders.values()}
        for capabilities in (self._usual, self._with_tools):
            control.update(capabilities.answer_ends, capabilities.call_ends)
        self._control = any_of(control.difference(settings.allow_tokens))
        self.forms = None
        # A form is checked against the bare texts, and a wrapper would be given with them.
        if settings.answer_wrapper == "{answer}":
            self.forms = ChatForms(self._usual, any_of(control), self._write_texts)

    def plain_messages(self, chat: Chat, typed: bool = False) -> list[Message]:
        """The chat's messages, as one would give them to `apply_chat_template`.

        With `typed`, images and videos are typed parts, whatever was learnt of the template.
        """
        builder = self.message_builder(chat)
        if typed:
            builder = replace(builder, media=TYPED_PARTS)
        return list(builder.sentinels.without_bounds(builder.messages(chat)))

    @cached_property
    def inner_tags(self) -> Sequence[str]:
        """The control tokens that a prompt's text yields where it spells them, as when served."""
        tags = self._with_tools.inner_tags
        allowed = self._vocabulary.added.keys() - {*self.chat_template.stop_tokens}
        return [tag for tag in tags if tag in allowed]

    def ends_that_do_not_stop(self) -> list[str]:
        """The control tokens on which it ends answers, if the checkpoint stops at none of them."""
        ends = [end for end in self._usual.answer_ends if end in self._vocabulary.added]
        return ends if set(ends).isdisjoint(self.chat_template.stop_tokens) else []

    def separates_texts(self, role: str) -> bool:
        """Whether it writes a message's text parts otherwise than their texts as one part."""
        return role in self._usual.separates_texts

    def write(self, chat: Chat, writer: SequenceWriter) -> None:
        builder = self.message_builder(chat, writer.masked)
        stop_tokens = self.chat_template.stop_tokens
        rendering = Rendering(chat, builder, self.placeholders, stop_tokens, writer.masked)
        text, sentinels = rendering.text, builder.sentinels
        writer.warnings += rendering.warnings
        bos_token = self.chat_template.variables.get("bos_token")
        if not text.startswith(bos_token or "\0"):
            writer.buffer.bos(self._bos_ids)
        switches = deque(rendering.switches)

        def write_between(start: int, end: int) -> None:
            while switches and switches[0].position <= end:
                switch = switches.popleft()
                _write_markup(writer, sentinels, text[start : switch.position])
                self._switch(writer, sentinels, switch)
                start = switch.position
            _write_markup(writer, sentinels, text[start:end])

        reached = 0
        for start, end, index in rendering.locations:
            write_between(reached, start)
            turn = chat.turns[index[0]]
            part = turn.parts[index[1]]
            if isinstance(part, str | Thought | ToolCall):
                shown = "".join(piece for piece, _ in sentinels.reveal(text[start:end]))
                # Only a text that spells a control token has a sentinel, and so another form.
                spells_token = isinstance(part, str) and shown != text[start:end]
                writer.text(index, self._with_tags(shown, turn.role) if spells_token else shown)
            elif isinstance(part, Clip):
                assert self.video is not None
                writer.clip(index, part, self.video, marked=Clip not in self._unmarked)
            elif isinstance(part, Slot) and turn.role != "assistant":
                writer.image(index, part, marked=Slot not in self._unmarked)
            else:
                writer.part(index, part)
            reached = end
        write_between(reached, len(text))

    def message_builder(
        self, chat: Chat, masked: Collection[PartIndex] = ()
    ) -> MessageBuilder[Sentinels]:
        capabilities = self._with_tools if chat.tools else self._usual
        sentinels = Sentinels(repr(chat), self._control)
        # As in transformers, an option that the template does not read changes nothing.
        read = capabilities.renderer.options
        options = {name: value for name, value in chat.options.items() if name in read}
        if DRAWS_IMAGE in read and _draws_image(chat):
            options[DRAWS_IMAGE] = True
        if options:
            if tokens := [name for name in options if name.endswith("_token")]:
                raise LayoutError(f"the row's template options set {tokens[0]}, the model's own")
            capabilities = self._with_options(capabilities, json.dumps(sentinels.shield(options)))
        breaks = text_breaks(chat, masked) if chat.separate_texts else ()
        return MessageBuilder(capabilities, sentinels, self._settings, self._media, breaks)

    def _write_texts(self, chat: Chat) -> SequenceWriter:
        buffer = TokenBuffer(self._vocabulary, self._settings.allow_tokens, self.seamless)
        writer = SequenceWriter(chat.turns, buffer, self._settings, image_rule=None)
        self.write(chat, writer)
        return writer

    def _switch(self, writer: SequenceWriter, sentinels: Sentinels, switch: Switch) -> None:
        vocabulary = self._vocabulary
        if switch.prompt_end is not None:
            pieces: list[str | int] = []
            for piece, stays_text in sentinels.reveal(switch.prompt_end):
                pieces += [piece] if stays_text else vocabulary.split_markup(piece)
            writer.buffer.end_prompt(pieces)
        if switch.stop is not None:
            stop_id = vocabulary.added.get(switch.stop, vocabulary.eos_id)
            writer.add_closing(writer.buffer.write([stop_id], loss=True))
        if switch.loss != writer.loss:
            writer.set_loss(switch.loss)
        writer.masking = switch.masked

    def _with_tags(self, text: str, role: str) -> str | list[str | int]:
        """A text in pieces, with an id for each tag that stands where the template writes it.

        That is anywhere in a prompt, and in the calls on which an answer ends.
        """
        vocabulary = self._vocabulary
        allowed = self._settings.allow_tokens
        if role in ("system", "user"):
            return vocabulary.split_text(text, [*allowed, *self.inner_tags])
        tags = [tag for tag in self._with_tools.call_tags if tag in vocabulary.added]
        opening = re.search(f"(?m)^{re.escape(tags[0])}", text) if tags else None
        if role != "assistant" or not opening:
            return text
        if closing_of(tags[0]) in tags and not text.endswith(closing_of(tags[0])):
            return text
        said, calls = text[: opening.start()], text[opening.start() :]
        pieces = vocabulary.split_text(said, allowed)
        return pieces + vocabulary.split_text(calls, [*allowed, *tags])

    def _learn_placeholder(self, kind: type, rule: ImageRule | VideoRule, usual: str) -> None:
        """Find what the template writes for a `Slot` or a `Clip`, and so what to give it."""
        typed = TYPED_PARTS[kind]
        self.placeholders[kind] = usual
        self._media[kind] = typed
        if self._usual.writes(typed["type"], usual):
            return
        if rule.token in usual and self._usual.writes(typed["type"], rule.token):
            self.placeholders[kind] = rule.token
            self._unmarked.add(kind)
        else:
            self._media[kind] = usual

    def _image_placeholder(self, images: ImageRule, mentioned: list[str]) -> str:
        """What stands for an image. With codes, a template must write all its markers or none."""
        marked = images.marked_placeholder or images.placeholder
        if self._usual.writes("image", marked):
            return marked
        takes_pixels = bool(images.geometry.family)
        if takes_pixels or not (
            images.marked_placeholder or self._usual.writes("image", images.token)
        ):
            return images.placeholder
        for token in images.tokens:
            if token in mentioned and token != images.token:
                raise DatasetError(
                    f"the chat template writes {token}, which every image brings with it: for an "
                    f"image, let it write {images.token} alone, or {marked}"
                )
        return images.token


def _draws_image(chat: Chat) -> bool:
    last = chat.turns[-1]
    return last.role == "assistant" and isinstance(next(iter(last.parts), None), Slot)


def _write_markup(writer: SequenceWriter, sentinels: Sentinels, text: str) -> None:
    """Write the template's text between two parts. It closes the part before."""
    refs = []
    for piece, stays_text in sentinels.reveal(text):
        refs += writer.buffer.text(piece, writer.loss) if stays_text else writer.markup(piece)
    writer.add_closing(refs)
