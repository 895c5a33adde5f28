"""A template's dialect: the form of message that it takes, and how it opens and ends an answer.

No template declares any of this, so it is learnt once, by rendering a few tiny chats.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from wds_load.errors import DatasetError
from wds_load.format.lazy import cached_property
from wds_load.layout.settings import THINK_END, THINK_START
from wds_load.layout.templates.jinja.sandbox import Message, Sandbox
from wds_load.layout.turns import LayoutError
from wds_load.layout.vocabulary import any_of

# Words that no template has of its own.
_ASKED, _SAID, _NEXT, _THOUGHT, _NAME, _VALUE, _RESULT = (f"probe{n}x" for n in range(7))
_CALL_ID = "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A.", "parameters": _SCHEMA}}
]
#: A thought as a typed part of the content, and not under a key of the message.
AS_PART = "part"
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", AS_PART)
# How control tokens look, for those that the tokenizer spells out in pieces.
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


class Dialect:
    def __init__(
        self, sandbox: Sandbox, tokens: Iterable[str], prefers_parts: bool, needs_tools: bool
    ) -> None:
        """`tokens` are the added tokens that the template may write."""
        self.sandbox, self._tools = sandbox, _TOOLS if needs_tools else []
        self._forms = (True, False) if prefers_parts else (False, True)
        self._tag = re.compile(f"{any_of(tokens).pattern}|{_TAG}")
        self._atom = re.compile(f"{self._tag.pattern}|.", re.DOTALL)
        #: By role, whether content with no image is a list of typed parts, and not a string.
        self._typed: dict[str, bool] = {}
        self._learn_content()

    def message(self, role: str, *items: str | Message, **more: Any) -> Message:
        """A message of those texts and typed parts, in the form that the template takes."""
        texts = [item for item in items if isinstance(item, str)]
        if len(texts) == len(items) and not self._typed.get(role, self._typed["user"]):
            return {"role": role, "content": "".join(texts), **more}
        parts = [{"type": "text", "text": i} if isinstance(i, str) else i for i in items]
        return {"role": role, "content": parts, **more}

    def thinking(self, key: str, thought: str, *items: str | Message, **more: Any) -> Message:
        """An assistant's message whose thought is under that key."""
        if key == AS_PART:
            part = {"type": "thinking", "thinking": thought}
            return self.message("assistant", part, *items, **more)
        return self.message("assistant", *items, **{key: thought}, **more)

    def writes(self, kind: str, placeholder: str) -> bool:
        """Whether a part of the type `image` or `video` becomes that placeholder."""
        text = self._try([self.message("user", {"type": kind}, _ASKED)])
        return text.count(placeholder) == 1 and _shows(text, _ASKED)

    @cached_property
    def thought_key(self) -> str | None:
        """The message key from which the template writes a thought.

        Some templates keep a thought only where it leads to a call.
        """
        for key in _THOUGHT_KEYS:
            answering = self.thinking(key, _THOUGHT, _SAID)
            calling = self.thinking(key, _THOUGHT, tool_calls=_calls(self._arguments))
            if any(_shows(self._try([*self._asked, m]), _THOUGHT) for m in (answering, calling)):
                return key
        return None

    @cached_property
    def ignores_think_tags(self) -> bool:
        """Whether it has a form for thoughts, and does not give it to one between tags."""
        tagged = self.message("assistant", f"{THINK_START}{_THOUGHT}{THINK_END}{_SAID}")
        own = self.thinking(self.thought_key, _THOUGHT, _SAID) if self.thought_key else tagged
        first, second = ("".join(self._try([*self._asked, m]).split()) for m in (tagged, own))
        return first != second

    @cached_property
    def writes_tools(self) -> bool:
        with suppress(LayoutError):
            return _NAME in self.sandbox.render(self._exchange(), _TOOLS)
        return False

    @cached_property
    def takes_objects(self) -> bool:
        """Whether it takes a call's arguments as a dict.

        Printing Python's `repr` does not count.
        """
        text = self._try(self._calling({"key": _VALUE}))
        return _VALUE in text and "{'key'" not in text

    @cached_property
    def takes_strings(self) -> bool:
        """Whether it takes a call's arguments as JSON text. Quoting that again does not count."""
        spelt = f'{{"key":"{_VALUE}"}}'
        return spelt in self._try(self._calling(spelt))

    @cached_property
    def quotes_results(self) -> bool:
        """Whether it writes a tool's result as JSON, so that JSON text would be quoted again."""
        return f'"{_RESULT}"' in self._try(self._with_turn_of("tool"))

    @cached_property
    def prompt(self) -> str:
        """What the generation prompt adds to a user's turn."""
        bare, prompted = (self._try(self._asked, prompt=prompt) for prompt in (False, True))
        return prompted[len(self.common_start(bare, prompted)) :]

    @cached_property
    def header(self) -> str:
        """The start of the generation prompt that an earlier answer has as well."""
        bare, prompted = (self._try(self._asked, prompt=prompt) for prompt in (False, True))
        earlier = self.common_start(prompted, self._try(self._exchange(_NEXT)))
        return earlier[len(self.common_start(bare, prompted)) :]

    @cached_property
    def answer_ends(self) -> tuple[str, ...]:
        """The tokens that end an answer. Some templates end the last one differently."""
        last = self._after(self._try(self._exchange()), _SAID)
        between = self._after(self._try(self._exchange(_NEXT)), _SAID).partition(_NEXT)[0]
        if closing := self._closing(last, between):
            return (closing,)
        # A tag is no header of the next turn if it ends the user's turn too.
        user_ends = self._tags(self._after(self._try(self._asked), _ASKED))[:1]
        return (*self._tags(last)[:1], *(t for t in self._tags(between)[:1] if t in user_ends))

    @cached_property
    def call_ends(self) -> tuple[str, ...]:
        calling = self._calling(self._arguments)
        last = self._after(self._try(calling), _VALUE)
        between = self._after(self._try([*calling, self._result()]), _VALUE).partition(_RESULT)[0]
        return tuple(self._tags(self.common_start(last, between))[-1:])

    def common_start(self, first: str, second: str) -> str:
        """The common prefix of two texts. It never ends inside a tag."""
        if first == second:
            return first
        pairs = zip(self._atom.finditer(first), self._atom.finditer(second), strict=False)
        return "".join(a[0] for a, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))

    @property
    def _arguments(self) -> Any:
        return {"key": _VALUE} if self.takes_objects else f'{{"key": "{_VALUE}"}}'

    def _learn_content(self) -> None:
        refusal = "it leaves out the user's text or the answer"
        for typed in self._forms:
            self._typed["user"] = typed
            try:
                if _shows(self.sandbox.render(self._exchange(), self._tools), _ASKED, _SAID):
                    break
            except LayoutError as error:
                refusal = str(error).partition(": ")[2]
        else:
            raise DatasetError(f"the chat template cannot write a question and answer: {refusal}")
        self._asked = [self.message("user", _ASKED)]
        for role in ("system", "tool"):
            # The last form stands where none shows the text.
            for form in (typed, not typed, typed):
                self._typed[role] = form
                if _shows(self._try(self._with_turn_of(role)), _RESULT):
                    break

    def _with_turn_of(self, role: str) -> list[Message]:
        if role == "system":
            return [self.message("system", _RESULT), *self._exchange()]
        return [*self._calling(self._arguments), self._result()]

    def _exchange(self, *later: str) -> list[Message]:
        said = [self.message("user", _ASKED), self.message("assistant", _SAID)]
        return [*said, *(self.message("user", text) for text in later)]

    def _calling(self, arguments: Any) -> list[Message]:
        return [*self._asked, self.message("assistant", tool_calls=_calls(arguments))]

    def _result(self) -> Message:
        return self.message("tool", _RESULT, name=_NAME, tool_call_id=_CALL_ID)

    def _closing(self, last: str, between: str) -> str:
        """The last tag of what follows an answer wherever it stands or, with no tag, the text."""
        common = self.common_start(last, between)
        return (self._tags(common) or [common.strip()])[-1]

    def _after(self, text: str, word: str) -> str:
        """What follows the word, without a generation prompt that nobody asked for."""
        return text.rpartition(word)[2].removesuffix(self._unasked) if word in text else ""

    @cached_property
    def _unasked(self) -> str:
        """The generation prompt of one of the few templates that always end on it. Else empty."""
        if self.prompt:
            return ""
        opening = self._try(self._asked).rpartition(_ASKED)[2]
        return opening.partition((self._tags(opening) or [opening])[0] or " ")[2]

    def _tags(self, text: str) -> list[str]:
        return [match[0] for match in self._tag.finditer(text)]

    def _try(self, messages: Sequence[Message], prompt: bool = False) -> str:
        """The rendered messages, or an empty string if the template refuses them."""
        tools = _TOOLS if any("tool_calls" in message for message in messages) else self._tools
        with suppress(LayoutError):
            return self.sandbox.render(messages, tools, prompt)
        return ""


def _calls(arguments: Any) -> list[Message]:
    function = {"name": _NAME, "arguments": arguments}
    return [{"type": "function", "function": function, "id": _CALL_ID}]


def _shows(text: str, *words: str) -> bool:
    """Whether the words are there, and not merely inside a list of parts that was printed whole."""
    printed = re.search(r"""['"](text|thinking)['"]: ?['"]probe""", text)
    return all(word in text for word in words) and not printed
