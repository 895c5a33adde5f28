"""A rendered chat, written part by part."""

import re
from collections import deque

from wds_load.errors import DatasetError
from wds_load.format.manifest import ChatTemplate
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.settings import THINK_END, THINK_START, LayoutSettings
from wds_load.layout.tape import Mark
from wds_load.layout.templates.fixed import write_part
from wds_load.layout.templates.jinja.dialect import Dialect
from wds_load.layout.templates.jinja.marks import Found, Marks
from wds_load.layout.templates.jinja.messages import Messages
from wds_load.layout.templates.jinja.rendering import Rendering
from wds_load.layout.templates.jinja.sandbox import Message, Sandbox
from wds_load.layout.turns import Chat, Clip, Slot, Thought, ToolCall
from wds_load.layout.vocabulary import Vocabulary, any_of
from wds_load.layout.writer import Writer


class Jinja:
    seamless = True
    tokens: tuple[str, ...] = ()

    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        images: ImageRule | None,
        settings: LayoutSettings,
        bos_ids: tuple[int, ...],
    ) -> None:
        self._template, self._settings = template, settings
        self._bos_ids = bos_ids if template.of_processor else ()
        self.video = images.video if images else None
        sources = {False: template.source, True: template.source_with_tools or template.source}
        spelt = "".join([*sources.values(), *map(str, template.variables.values())])
        tokens = [token for token in vocabulary.added if token in spelt]
        dialects = {
            source: Dialect(
                Sandbox(source, template.variables),
                tokens,
                prefers_parts=template.of_processor,
                needs_tools=source != template.source,
            )
            for source in set(sources.values())
        }
        #: By whether a chat has tools.
        self.dialects = {tools: dialects[source] for tools, source in sources.items()}
        rules = {Slot: ("image", images), Clip: ("video", self.video)}
        self._placeholders = {part: rule.placeholder for part, (_, rule) in rules.items() if rule}
        if images and images.marked_placeholder:
            self._placeholders[Slot] = self._written_for_an_image(images, tokens)
        self._media: dict[type, str | Message] = {
            part: {"type": kind} if self.dialects[False].writes(kind, text) else text
            for part, (kind, _) in rules.items()
            if (text := self._placeholders.get(part))
        }
        ends = [end for own in dialects.values() for end in (*own.answer_ends, *own.call_ends)]
        control = {*vocabulary.added, THINK_START, THINK_END, *self._placeholders.values(), *ends}
        self._control: re.Pattern[str] = any_of(control - {*settings.allow_tokens})

    def _written_for_an_image(self, images: ImageRule, spelt: list[str]) -> str:
        """What the template writes for an image. It must write all its markers or none."""
        if self.dialects[False].writes("image", images.marked_placeholder):
            return images.marked_placeholder
        if doubled := [t for t in images.tokens if t in spelt and t != images.token]:
            raise DatasetError(
                f"the chat template writes {doubled[0]}, which every image brings with it: for an "
                f"image, let it write {images.token} alone, or {images.marked_placeholder}"
            )
        return images.placeholder

    def messages(self, chat: Chat) -> Messages:
        marks = Marks(repr(chat), self._control)
        return Messages(self.dialects[bool(chat.tools)], marks, self._settings, self._media)

    def write(self, chat: Chat, writer: Writer) -> None:
        messages = self.messages(chat)
        rendering = Rendering(chat, messages, self._placeholders, self._template.stop_tokens)
        text, marks = rendering.text, messages.marks
        writer.doubts += rendering.doubts
        if not text.startswith(self._template.variables.get("bos_token") or "\0"):
            writer.tape.open_with(self._bos_ids)
        # The loss switches at each of these edges, and never inside a part.
        edges = deque(edge for span in rendering.with_loss for edge in (span.start, span.end))
        reached = 0

        def write_until(end: int) -> None:
            nonlocal reached
            while edges and edges[0] <= end:
                edge = edges.popleft()
                writer.close(_write_markup(writer, marks, text[reached:edge]))
                writer.set_loss(not writer.loss)
                reached = edge
            writer.close(_write_markup(writer, marks, text[reached:end]))

        for found in rendering.found:
            write_until(found.start)
            self._write_part(chat, writer, found, marks, text)
            reached = found.end
        write_until(len(text))

    def _write_part(
        self, chat: Chat, writer: Writer, found: Found, marks: Marks, text: str
    ) -> None:
        part = chat.turns[found.place[0]].parts[found.place[1]]
        if isinstance(part, str | Thought | ToolCall):
            shown = "".join(piece for piece, _ in marks.revealed(text[found.start : found.end]))
            writer.text(found.place, shown)
        elif isinstance(part, Clip):
            assert self.video is not None
            writer.clip(found.place, part, self.video)
        else:
            write_part(writer, found.place, part)


def _write_markup(writer: Writer, marks: Marks, text: str) -> list[Mark]:
    written: list[Mark] = []
    for piece, stays_text in marks.revealed(text) if text else ():
        written += writer.tape.text(piece, writer.loss) if stays_text else writer.markup(piece)
    return written
