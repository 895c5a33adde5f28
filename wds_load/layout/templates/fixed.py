"""This project's own templates: `chatml`, `raw` and `plain`. They write an answer alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from wds_load.layout.settings import IM_END, IM_START, THINK_END, THINK_START, LayoutSettings
from wds_load.layout.turns import Chat, LayoutError, SizedTurn, Slot, Thought, Tokens, ToolCall
from wds_load.layout.writer import SequenceWriter


@dataclass(frozen=True)
class FixedTemplate(ABC):
    """What the layout asks of a template. A `JinjaTemplate` has the same attributes and `write`."""

    bos_ids: tuple[int, ...]
    eos_id: int
    #: Whether its text is tokenised as one string, also across the edges of the loss.
    seamless = False
    #: The added tokens without which it can write no chat.
    tokens: ClassVar[tuple[str, ...]] = ()
    #: The `VideoRule` for a video that is given to the model. With none, each frame is an image.
    video = None
    #: The `ChatForms` that lay out plain chats faster. Only Jinja is slow enough to need them.
    forms = None
    #: The control tokens that a prompt's text yields where it spells them.
    inner_tags: ClassVar[Sequence[str]] = ()

    def separates_texts(self, role: str) -> bool:
        """Whether it writes a message's text parts otherwise than their texts as one part."""
        return False

    def write(self, chat: Chat, writer: SequenceWriter) -> None:
        calls = (isinstance(part, ToolCall) for turn in chat.turns for part in turn.parts)
        if chat.tools or any(calls) or any(turn.role == "tool" for turn in chat.turns):
            raise LayoutError(
                f"the row has tools or tool calls, for which --template {writer.settings.template} "
                "has no form: use --template model with a model that calls tools",
                "tool call",
            )
        self._write_turns(chat, writer)

    @abstractmethod
    def _write_turns(self, chat: Chat, writer: SequenceWriter) -> None: ...


class ChatML(FixedTemplate):
    """For models that draw: `<|im_start|>{role}\\n{parts}<|im_end|>`, a turn a line."""

    tokens = (IM_START, IM_END, THINK_START, THINK_END)

    def _write_turns(self, chat: Chat, writer: SequenceWriter) -> None:
        newline = ""
        for number, turn in enumerate(chat.turns):
            writer.markup(f"{newline}{IM_START}{turn.role}\n")
            newline = "\n"
            if turn.role == "assistant":
                _write_answer(writer, number, turn, IM_END)
            else:
                _write_parts(writer, number, turn)
                writer.markup(IM_END)
        if chat.awaits_answer:
            writer.markup(f"{newline}{IM_START}assistant\n")


class Plain(FixedTemplate):
    """For base models: the BOS, then prompt and completion as one string, and the end token."""

    seamless = True

    def _write_turns(self, chat: Chat, writer: SequenceWriter) -> None:
        writer.buffer.bos(self.bos_ids)
        for number, turn in enumerate(chat.turns):
            if turn.role == "assistant":
                _write_answer(writer, number, turn, self.eos_id)
            else:
                self._write_prompt(writer, number, turn)

    def _write_prompt(self, writer: SequenceWriter, number: int, turn: SizedTurn) -> None:
        _write_parts(writer, number, turn)


class Raw(Plain):
    """As `Plain`, with each turn of the prompt on its own line, and `<image>\\n{image}\\n`."""

    seamless = False

    def _write_prompt(self, writer: SequenceWriter, number: int, turn: SizedTurn) -> None:
        for place, part in enumerate(turn.parts):
            if isinstance(part, Slot):
                writer.buffer.text("<image>\n", loss=False)
            elif isinstance(part, str) and place and isinstance(turn.parts[place - 1], Slot):
                part = part.removeprefix("\n") or part
            writer.part((number, place), part)
            # The turn's own newline follows an image that ends it.
            if isinstance(part, Slot) and place + 1 < len(turn.parts):
                writer.buffer.text("\n", loss=False)
        writer.markup("\n")


FIXED_TEMPLATES: dict[str, type[FixedTemplate]] = {"chatml": ChatML, "raw": Raw, "plain": Plain}


def wrapping(turn: SizedTurn, place: int, settings: LayoutSettings) -> tuple[str, str]:
    """What `--separator` and `--answer-wrapper` put before and after a part of an answer."""
    separator = settings.separator if place else ""
    if place + 1 == len(turn.parts) and isinstance(turn.parts[place], str | Tokens):
        opening, _, closing = settings.answer_wrapper.partition("{answer}")
        return separator + opening, closing
    return separator, ""


def _write_parts(writer: SequenceWriter, number: int, turn: SizedTurn) -> None:
    for place, part in enumerate(turn.parts):
        writer.part((number, place), part)


def _write_answer(writer: SequenceWriter, number: int, turn: SizedTurn, end: int | str) -> None:
    """Write an assistant's turn, through its `end` token, which is an id or a token's text."""
    writer.set_loss(turn.trained)
    for place, part in enumerate(turn.parts):
        before, after = wrapping(turn, place, writer.settings)
        # A masked thought's tags go with it.
        writer.masking = isinstance(part, Thought) and (number, place) in writer.masked
        writer.add_opening(writer.markup(before))
        if isinstance(part, Thought):
            writer.add_opening(writer.markup(THINK_START))
            writer.text((number, place), part.text)
            writer.add_closing(writer.markup(THINK_END))
            writer.masking = False
        else:
            writer.part((number, place), part)
            writer.add_closing(writer.markup(after))
    refs = writer.markup(end) if isinstance(end, str) else writer.buffer.write([end], writer.loss)
    writer.add_closing(refs)
    writer.set_loss(False)
