"""A short cut for chats of plain texts, which are most chats.

Those with the same roles and losses, and the same white space round their texts, share a *form*:
what the long way (`Rendering`) makes of such a chat with a stand-in for each text. A chat fills in
its form only if the template, given that very chat and each answer's prompt, writes what it wrote
for the stand-ins. So a template that acts on what a text says sends that chat the long way.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from wds_load.layout.templates.capabilities import TemplateCapabilities
from wds_load.layout.templates.rendering import prompt_windows
from wds_load.layout.turns import Chat, LayoutError, SizedTurn, Turn
from wds_load.layout.writer import SequenceWriter

_MAX_FORMS = 512
# The form of a longer chat is large, and seldom recurs.
_MAX_TURNS = 64
_STAND_IN = re.compile(r"standin(\d+)x")

#: Of each turn: its role, whether it has loss, and the white space before and after its text.
_Shape = tuple[tuple[str, bool, str, str], ...]


class _Form(NamedTuple):
    writer: SequenceWriter
    #: The numbers of the turns from which each answer's prompt is rendered.
    windows: list[list[int]]
    #: The chat's text and then each prompt, for `str.format` with the turns' stripped texts.
    renderings: list[str]


class ChatForms:
    """The forms of one template. `write` is the long way, and takes any text with a `control`."""

    def __init__(
        self,
        capabilities: TemplateCapabilities,
        control: re.Pattern[str],
        write: Callable[[Chat], SequenceWriter],
    ) -> None:
        self._capabilities = capabilities
        self._control = control
        self._write = write
        self._form_of = lru_cache(_MAX_FORMS)(self._learn)

    def fill(self, chat: Chat) -> SequenceWriter | None:
        """The chat, written. `None` if it must go the long way."""
        if chat.tools or chat.options or len(chat.turns) > _MAX_TURNS:
            return None
        shape = []
        texts = []
        for turn in chat.turns:
            text = turn.parts[0] if len(turn.parts) == 1 and not turn.fields else None
            if not isinstance(text, str) or not text.strip() or self._control.search(text):
                return None
            before = text[: len(text) - len(text.lstrip())]
            shape.append((turn.role, turn.loss, before, text[len(text.rstrip()) :]))
            texts.append(text.strip())
        form = self._form_of(tuple(shape), chat.awaits_answer)
        if form is None:
            return None
        with suppress(LayoutError):
            expected = [rendering.format(*texts) for rendering in form.renderings]
            if list(self._render(chat, form.windows)) == expected:
                return form.writer.with_texts(chat.turns, texts)
        return None

    def _learn(self, shape: _Shape, awaits_answer: bool) -> _Form | None:
        stand_ins = [f"standin{number}x" for number in range(len(shape))]
        turns: list[SizedTurn] = [
            Turn(role, [before + stand_in + after], loss)
            for stand_in, (role, loss, before, after) in zip(stand_ins, shape, strict=True)
        ]
        chat = Chat(turns, awaits_answer=awaits_answer)
        windows = list(prompt_windows(turns).values())
        try:
            writer = self._write(chat)
            renderings = list(self._render(chat, windows))
        except LayoutError:
            return None
        # Each text must be written once, and as it is.
        count = len(_STAND_IN.findall(renderings[0]))
        if count != len(stand_ins) or writer.written_texts() != stand_ins:
            return None
        escaped = (text.replace("{", "{{").replace("}", "}}") for text in renderings)
        return _Form(writer, windows, [_STAND_IN.sub(r"{\1}", text) for text in escaped])

    def _render(self, chat: Chat, windows: Sequence[list[int]]) -> Iterator[str]:
        render = self._capabilities.renderer.render
        messages = [self._capabilities.message(t.role, str(t.parts[0])) for t in chat.turns]
        yield render(messages, prompt=chat.awaits_answer)
        for window in windows:
            yield render([messages[number] for number in window], prompt=True)
