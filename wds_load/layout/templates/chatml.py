"""ChatML, for models that draw: `<|im_start|>{role}\\n{parts}<|im_end|>`, a turn a line."""

from dataclasses import dataclass

from wds_load.layout.settings import IM_END, IM_START, THINK_END, THINK_START
from wds_load.layout.templates.fixed import Fixed, write_part, write_response
from wds_load.layout.turns import Chat
from wds_load.layout.writer import Writer


@dataclass
class ChatML(Fixed):
    tokens: tuple[str, ...] = (IM_START, IM_END, THINK_START, THINK_END)

    def _write_turns(self, chat: Chat, writer: Writer) -> None:
        for number, turn in enumerate(chat.turns):
            writer.markup(_header(number, turn.role))
            if turn.role == "assistant":
                write_response(writer, number, turn, IM_END)
                continue
            for place, part in enumerate(turn.parts):
                write_part(writer, (number, place), part)
            writer.markup(IM_END)
        if chat.awaits_answer:
            writer.markup(_header(len(chat.turns), "assistant"))


def _header(number: int, role: str) -> str:
    newline = "\n" if number else ""
    return f"{newline}{IM_START}{role}\n"
