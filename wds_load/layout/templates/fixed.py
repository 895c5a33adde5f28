"""What the templates of this project's own have in common: how they write a turn's parts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from wds_load.layout.images.rule import VideoRule
from wds_load.layout.settings import THINK_END, THINK_START, LayoutSettings
from wds_load.layout.turns import (
    Chat,
    LayoutError,
    Markup,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    Tokens,
    ToolCall,
)
from wds_load.layout.writer import Place, Writer


@dataclass
class Fixed(ABC):
    bos_ids: tuple[int, ...]
    eos_id: int
    seamless: bool = False
    tokens: tuple[str, ...] = ()
    video: VideoRule | None = None

    def write(self, chat: Chat, writer: Writer) -> None:
        calls = (isinstance(part, ToolCall) for turn in chat.turns for part in turn.parts)
        if chat.tools or any(calls) or any(turn.role == "tool" for turn in chat.turns):
            raise LayoutError(
                f"the row has tools or tool calls, for which --template {writer.settings.template} "
                "has no form: use --template model with a model that calls tools",
                "tool call",
            )
        self._write_turns(chat, writer)

    @abstractmethod
    def _write_turns(self, chat: Chat, writer: Writer) -> None: ...


def write_part(writer: Writer, place: Place, part: SizedPart) -> None:
    """Write a text, an image or markup: any part that needs no tags round it."""
    if isinstance(part, Markup):
        writer.marker(writer.markup(part.text))
    elif isinstance(part, Slot):
        writer.image(place, part)
    else:
        assert isinstance(part, str | Tokens)
        writer.text(place, part)


def wrapping(turn: SizedTurn, place: int, settings: LayoutSettings) -> tuple[str, str]:
    """What the settings put before and after a part of an assistant's turn."""
    ends_turn = place + 1 == len(turn.parts) and isinstance(turn.parts[place], str | Tokens)
    opening, _, closing = (settings.answer_wrapper if ends_turn else "").partition("{answer}")
    return (settings.separator if place else "") + opening, closing


def write_response(writer: Writer, number: int, turn: SizedTurn, end_token: int | str) -> None:
    writer.set_loss(turn.trained)
    for place, part in enumerate(turn.parts):
        before, after = wrapping(turn, place, writer.settings)
        writer.lead(writer.markup(before))
        if isinstance(part, Thought):
            writer.lead(writer.markup(THINK_START))
            write_part(writer, (number, place), part.text)
            writer.close(writer.markup(THINK_END))
        else:
            write_part(writer, (number, place), part)
            writer.close(writer.markup(after))
    writer.close(writer.tape.token(end_token, writer.loss))
    writer.set_loss(False)
