"""Learning what a chat template can write, and in which form, by rendering tiny probe chats."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from wds_load.errors import DatasetError
from wds_load.format.lazy import cached_property
from wds_load.layout.settings import THINK_END, THINK_START
from wds_load.layout.templates.renderer import Message, Renderer
from wds_load.layout.turns import LayoutError, joined_texts
from wds_load.layout.vocabulary import any_of

# The words of the probe chats, which no template has of its own.
_ASKED, _SAID, _NEXT, _THOUGHT, _NAME, _VALUE, _RESULT = (f"probe{n}x" for n in range(7))
_CALL_ID = "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A.", "parameters": _SCHEMA}}
]
# Stands for a thought that is a typed part of the content, and not under a key of the message.
_AS_PART = "part"
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", _AS_PART)
#: Stands between two texts that are to be typed parts of their own.
BREAK: Message = {"type": "break"}
# Tags that chats spell whether or not their model's template writes them.
_WELL_KNOWN_TAGS = (THINK_START, "<tool_call>", "<tool_response>")
# How control tokens look, for those that the tokenizer spells out in pieces.
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


class TemplateCapabilities:
    """The form of message that a template takes, and how it opens and ends an answer.

    No template declares any of this, so each fact is learnt once, by rendering a tiny probe chat.
    """

    def __init__(
        self, renderer: Renderer, tokens: Sequence[str], prefers_parts: bool, needs_tools: bool
    ) -> None:
        """`tokens` are the added tokens that the template may write."""
        self.renderer = renderer
        self._arguments_given = tokens, prefers_parts, needs_tools
        self._tools = _TOOLS if needs_tools else []
        self.tag = re.compile(f"{any_of(tokens).pattern}|{_TAG}")
        self._tag_or_character = re.compile(f"{self.tag.pattern}|.", re.DOTALL)
        # By role, whether content with no image is a list of typed parts, and not a string.
        self._takes_parts: dict[str, bool] = {}
        self._learn_user_content(prefers_parts)
        self._question = [self.message("user", _ASKED)]
        self._learn_content("system")
        self._learn_content("tool")

    def with_options(self, options: str) -> "TemplateCapabilities":
        """What it can write under those further variables, which are a JSON object."""
        renderer = self.renderer.with_options(json.loads(options))
        return TemplateCapabilities(renderer, *self._arguments_given)

    def message(self, role: str, *items: str | Message, **fields: Any) -> Message:
        """A message of those texts and typed parts, in the form that the template takes."""
        takes_parts = self._takes_parts.get(role, self._takes_parts["user"])
        if not takes_parts and all(isinstance(item, str) for item in items):
            return {"role": role, "content": "".join(map(str, items)), **fields}
        # Neighbouring texts are joined, since templates put white space between typed parts.
        items = tuple(item for item in joined_texts(filter(None, items)) if item is not BREAK)
        parts = [{"type": "text", "text": it} if isinstance(it, str) else it for it in items]
        return {"role": role, "content": parts, **fields}

    def message_with_thought(
        self, key: str, thought: str, *items: str | Message, **fields: Any
    ) -> Message:
        """An assistant's message whose thought is under that key."""
        if key == _AS_PART:
            part = {"type": "thinking", "thinking": thought}
            return self.message("assistant", part, *items, **fields)
        return self.message("assistant", *items, **{key: thought}, **fields)

    def writes(self, kind: str, placeholder: str) -> bool:
        """Whether a part of the type `image` or `video` becomes that placeholder."""
        text = self._probe([self.message("user", {"type": kind}, _ASKED)])
        return text.count(placeholder) == 1 and _shows(text, _ASKED)

    @cached_property
    def thought_key(self) -> str | None:
        """The key of a message from which the template writes a thought, if there is one."""
        for key in _THOUGHT_KEYS:
            answering = self.message_with_thought(key, _THOUGHT, _SAID)
            # Some templates keep a thought only where it leads to a call.
            calling = self.message_with_thought(key, _THOUGHT, tool_calls=_calls(self._arguments))
            for message in (answering, calling):
                if _shows(self._probe([*self._question, message]), _THOUGHT):
                    return key
        return None

    @cached_property
    def ignores_think_tags(self) -> bool:
        """Whether it has a form for thoughts, and does not give it to one between tags."""
        if not self.thought_key:
            return False
        tagged = self.message("assistant", f"{THINK_START}{_THOUGHT}{THINK_END}{_SAID}")
        keyed = self.message_with_thought(self.thought_key, _THOUGHT, _SAID)
        from_tags = self._probe([*self._question, tagged])
        from_key = self._probe([*self._question, keyed])
        return "".join(from_tags.split()) != "".join(from_key.split())

    @cached_property
    def separates_texts(self) -> set[str]:
        """The roles of which it writes two text parts otherwise than their texts as one part."""

        def text_for(role: str, *between: Message) -> str:
            chat = self._exchange() if role in ("user", "assistant") else self._chat_with(role)
            content = self.message(role, f"{_THOUGHT} ", *between, f" {_NEXT}", BREAK)["content"]
            changed = [m | {"content": content} if m["role"] == role else m for m in chat]
            return self._probe(changed)

        apart = {role: text_for(role, BREAK) for role in ("system", "user", "assistant", "tool")}
        return {
            role
            for role, text in apart.items()
            if _shows(text, _THOUGHT, _NEXT) and text != text_for(role)
        }

    @cached_property
    def inner_tags(self) -> list[str]:
        """The pairs of tags that stand inside turns, as `<think>` does. None begins or ends one."""
        after_call = self._tags(self._between_call_and_result)
        opens_result = [tag for tag in after_call if tag not in self._call_text][:1]
        thinking = self.message_with_thought(self.thought_key or _AS_PART, _THOUGHT, _SAID)
        chats = ([*self._question, thinking], self._chat_with("tool"))
        written = [tag for chat in chats for tag in self._tags(self._after(chat, _ASKED))]
        openings = {*_WELL_KNOWN_TAGS, *(tag for tag in written if closing_of(tag) in written)}
        openings -= {*self._turn_tags, *opens_result}
        return [tag for opening in sorted(openings) for tag in (opening, closing_of(opening))]

    @cached_property
    def call_tags(self) -> list[str]:
        """The tags with which it writes a call, in order, without those of the call's turn."""
        of_turn = {*self._turn_tags, THINK_START, THINK_END}
        if self.answer_ends:
            of_turn.update(self.call_ends)
        tags = self._tags(self._call_text) if _VALUE in self._call_text else []
        own = [tag for tag in tags if tag not in of_turn]
        return own or [tag for tag in self.inner_tags if "tool_call" in tag]

    @cached_property
    def next_tags(self) -> dict[bool, list[str]]:
        """By whether an answer ends on a call: the tags before the next turn's text."""
        after_text = self._after(self._exchange(_NEXT), _SAID).partition(_NEXT)[0]
        return {False: self._tags(after_text), True: self._tags(self._between_call_and_result)}

    @cached_property
    def writes_tools(self) -> bool:
        return _NAME in self._probe(self._exchange(), with_tools=True)

    @cached_property
    def takes_objects(self) -> bool:
        """Whether it takes a call's arguments as a dict. Printing its `repr` does not count."""
        text = self._probe(self._calling({"key": _VALUE}))
        return _VALUE in text and "{'key'" not in text

    @cached_property
    def takes_strings(self) -> bool:
        """Whether it takes a call's arguments as JSON text. Quoting that again does not count."""
        arguments = f'{{"key":"{_VALUE}"}}'
        return arguments in self._probe(self._calling(arguments))

    @cached_property
    def quotes_results(self) -> bool:
        """Whether it writes a tool's result as JSON, so that JSON text would be quoted again."""
        return f'"{_RESULT}"' in self._probe(self._chat_with("tool"))

    @cached_property
    def generation_prompt(self) -> str:
        """What `add_generation_prompt` adds after a user's turn."""
        prompted = self._probe(self._question, prompt=True)
        return prompted.removeprefix(self.common_start(self._probe(self._question), prompted))

    @cached_property
    def answer_header(self) -> str:
        """The start of the generation prompt that an earlier answer has as well."""
        prompted = self._probe(self._question, prompt=True)
        with_header = self.common_start(prompted, self._probe(self._exchange(_NEXT)))
        return with_header[len(prompted) - len(self.generation_prompt) :]

    @cached_property
    def answer_ends(self) -> tuple[str, ...]:
        """The tokens that end an answer. Some templates end the last one differently."""
        after_last = self._after(self._exchange(), _SAID)
        after_earlier = self._after(self._exchange(_NEXT), _SAID).partition(_NEXT)[0]
        common = self.common_start(after_last, after_earlier)
        if tags := self._tags(common):
            return (tags[-1],)
        if common.strip():
            return (common.strip(),)
        ends = self._tags(after_last)[:1]
        # A tag after an earlier answer may be the next turn's header, unless it ends a question.
        between = self._tags(after_earlier)[:1]
        if between == self._tags(self._after(self._question, _ASKED))[:1]:
            ends += between
        return tuple(ends)

    @cached_property
    def call_ends(self) -> tuple[str, ...]:
        """The token that ends a turn with a call, if there is one."""
        after_last = self._after(self._calling(self._arguments), _VALUE)
        return tuple(self._tags(self.common_start(after_last, self._between_call_and_result))[-1:])

    def common_start(self, first: str, second: str) -> str:
        """The common prefix of two texts. It never ends inside a tag."""
        if first == second:
            return first
        end = 0
        atoms = self._tag_or_character.finditer
        for ours, theirs in zip(atoms(first), atoms(second), strict=False):
            if ours[0] != theirs[0]:
                break
            end = ours.end()
        return first[:end]

    def _learn_user_content(self, prefers_parts: bool) -> None:
        refusal = "it leaves out the user's text or the answer"
        for takes_parts in (prefers_parts, not prefers_parts):
            self._takes_parts["user"] = takes_parts
            try:
                if _shows(self.renderer.render(self._exchange(), self._tools), _ASKED, _SAID):
                    return
            except LayoutError as error:
                refusal = str(error).partition(": ")[2]
        raise DatasetError(f"the chat template cannot write a question and answer: {refusal}")

    def _learn_content(self, role: str) -> None:
        """Give that role the user's form of content, unless only the other form shows its text."""
        usual = self._takes_parts["user"]
        for takes_parts in (usual, not usual):
            self._takes_parts[role] = takes_parts
            if _shows(self._probe(self._chat_with(role)), _RESULT):
                return
        self._takes_parts[role] = usual

    @property
    def _arguments(self) -> Any:
        return {"key": _VALUE} if self.takes_objects else f'{{"key": "{_VALUE}"}}'

    @cached_property
    def _call_text(self) -> str:
        """What follows the question in a chat that ends on a call."""
        return self._after(self._calling(self._arguments), _ASKED)

    @cached_property
    def _between_call_and_result(self) -> str:
        return self._after(self._chat_with("tool"), _VALUE).partition(_RESULT)[0]

    @cached_property
    def _turn_tags(self) -> set[str]:
        """The tags of a chat with no thought and no call, but for an empty thought's."""
        chats = (self._chat_with("system"), self._exchange(_NEXT))
        text = "".join(self._probe(chat, prompt=True) for chat in chats)
        return {*self._tags(text), *self.answer_ends} - {THINK_START, THINK_END}

    def _exchange(self, *later_questions: str) -> list[Message]:
        exchange = [self.message("user", _ASKED), self.message("assistant", _SAID)]
        return exchange + [self.message("user", text) for text in later_questions]

    def _calling(self, arguments: Any) -> list[Message]:
        return [*self._question, self.message("assistant", tool_calls=_calls(arguments))]

    def _chat_with(self, role: str) -> list[Message]:
        """A chat in which a `system` or a `tool` message says `_RESULT`."""
        if role == "system":
            return [self.message("system", _RESULT), *self._exchange()]
        result = self.message("tool", _RESULT, name=_NAME, tool_call_id=_CALL_ID)
        return [*self._calling(self._arguments), result]

    def _after(self, messages: list[Message], word: str) -> str:
        """What follows that word in the messages' text, without any generation prompt."""
        _, found, after = self._probe(messages).rpartition(word)
        return after.removesuffix(self._unasked_prompt) if found else ""

    @cached_property
    def _unasked_prompt(self) -> str:
        """The generation prompt of one of the few templates that always end on it. Else empty."""
        if self.generation_prompt:
            return ""
        after_question = self._probe(self._question).rpartition(_ASKED)[2]
        tags = self._tags(after_question)
        return after_question.partition(tags[0])[2] if tags else ""

    def _tags(self, text: str) -> list[str]:
        return [match[0] for match in self.tag.finditer(text)]

    def _probe(self, chat: list[Message], prompt: bool = False, with_tools: bool = False) -> str:
        """The chat's text, or an empty string if the template refuses it."""
        with_tools = with_tools or any("tool_calls" in message for message in chat)
        with suppress(LayoutError):
            return self.renderer.render(chat, _TOOLS if with_tools else self._tools, prompt)
        return ""


def closing_of(tag: str) -> str:
    return f"{tag[0]}/{tag[1:]}"


def _calls(arguments: Any) -> list[Message]:
    function = {"name": _NAME, "arguments": arguments}
    return [{"type": "function", "function": function, "id": _CALL_ID}]


def _shows(text: str, *words: str) -> bool:
    """Whether the words are there, and not merely inside a list of parts that was printed whole."""
    printed = re.search(r"""['"](text|thinking)['"]: ?['"]probe""", text)
    return all(word in text for word in words) and not printed
