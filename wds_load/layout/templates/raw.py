"""For base models: the BOS, each turn of the prompt on its own line, then the completion.

A given image is `<image>\\n{image}\\n`, and a completion ends with the tokenizer's end token.
"""

from wds_load.layout.templates.fixed import Fixed, write_part, write_response
from wds_load.layout.turns import Chat, SizedTurn, Slot
from wds_load.layout.writer import Writer


class Raw(Fixed):
    def _write_turns(self, chat: Chat, writer: Writer) -> None:
        writer.tape.open_with(self.bos_ids)
        for number, turn in enumerate(chat.turns):
            if turn.role == "assistant":
                write_response(writer, number, turn, self.eos_id)
            else:
                _write_context(writer, number, turn)


def _write_context(writer: Writer, number: int, turn: SizedTurn) -> None:
    for place, part in enumerate(turn.parts):
        if isinstance(part, Slot):
            writer.tape.text("<image>\n", False)
        elif isinstance(part, str) and place and isinstance(turn.parts[place - 1], Slot):
            part = part.removeprefix("\n") or part
        write_part(writer, (number, place), part)
        # The turn's own newline follows an image that ends it.
        if isinstance(part, Slot) and place + 1 < len(turn.parts):
            writer.tape.text("\n", False)
    writer.markup("\n")
