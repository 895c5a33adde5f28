"""For base models: the BOS, then prompt and completion as one string with nothing between."""

from dataclasses import dataclass

from wds_load.layout.templates.fixed import Fixed, write_part, write_response
from wds_load.layout.turns import Chat
from wds_load.layout.writer import Writer


@dataclass
class Plain(Fixed):
    seamless: bool = True

    def _write_turns(self, chat: Chat, writer: Writer) -> None:
        writer.tape.open_with(self.bos_ids)
        for number, turn in enumerate(chat.turns):
            if turn.role == "assistant":
                write_response(writer, number, turn, self.eos_id)
                continue
            for place, part in enumerate(turn.parts):
                write_part(writer, (number, place), part)
