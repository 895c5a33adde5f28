"""A turn as the message that a template takes, with marks round its texts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wds_load.layout.settings import THINK_END, THINK_START, LayoutSettings
from wds_load.layout.templates.fixed import wrapping
from wds_load.layout.templates.jinja.dialect import Dialect
from wds_load.layout.templates.jinja.marks import Marks
from wds_load.layout.templates.jinja.sandbox import Message
from wds_load.layout.turns import (
    CONTENT_TYPE,
    JSON_OBJECT,
    Clip,
    LayoutError,
    Markup,
    SizedPart,
    SizedTurn,
    Slot,
    Thought,
    ToolCall,
    joined_texts,
)
from wds_load.layout.writer import Place


@dataclass(frozen=True)
class Messages:
    """`media` has what stands for a given `Slot` or `Clip`: a typed part, or its placeholder."""

    dialect: Dialect
    marks: Marks
    settings: LayoutSettings
    media: Mapping[type, str | Message]

    def of(self, number: int, turn: SizedTurn) -> Message:
        more = self.marks.shield(turn.fields)
        if turn.role == "assistant":
            return self._response(number, turn, more)
        if turn.fields.get(CONTENT_TYPE) == JSON_OBJECT and self.dialect.quotes_results:
            return {"role": turn.role, "content": self._object(number, turn), **more}
        items = [self._item((number, place), part, True) for place, part in enumerate(turn.parts)]
        return self.dialect.message(turn.role, *_joined(items), **more)

    def _object(self, number: int, turn: SizedTurn) -> dict[str, Any]:
        """A result that its row had as an object. Its first key shows where it is written."""
        (key, value), *others = json.loads(str(turn.parts[0])).items()
        shield = self.marks.shield
        return {self.marks.text((number, 0), key): shield(value), **shield(dict(others))}

    def _item(self, place: Place, part: SizedPart, given: bool) -> str | Message:
        if isinstance(part, str):
            return self.marks.text(place, part)
        if isinstance(part, Markup):
            return self.marks.markup(part.text)
        if given and isinstance(part, Slot | Clip):
            return self.media[type(part)]
        return self.marks.hole(place)

    def _response(self, number: int, turn: SizedTurn, more: dict[str, Any]) -> Message:
        marks, key = self.marks, self.dialect.thought_key
        items: list[str | Message] = []
        calls, thought = [], None
        for place, part in enumerate(turn.parts):
            before, after = wrapping(turn, place, self.settings)
            if isinstance(part, ToolCall):
                calls.append(self._call((number, place), part))
            elif not isinstance(part, Thought):
                # The template has its own separator after a thought that it writes.
                before = before if items else before.removeprefix(self.settings.separator)
                items += [marks.markup(before), self._item((number, place), part, False)]
                items.append(marks.markup(after))
            elif key and not place and part.form != "inline":
                thought = marks.text((number, place), part.text)
            elif key or part.form != "field":
                # Templates that look for the tags keep only what follows the last of them.
                tags = (THINK_START, THINK_END)
                opening, closing = map(marks.markup, tags) if place else tags
                text = marks.text((number, place), part.text)
                items += [marks.markup(before), opening, text, closing]
        more |= {"tool_calls": calls} if calls else {}
        if key and thought is not None:
            return self.dialect.thinking(key, thought, *_joined(items), **more)
        return self.dialect.message("assistant", *_joined(items), **more)

    def _call(self, place: Place, call: ToolCall) -> Message:
        dialect, arguments = self.dialect, call.arguments
        if isinstance(arguments, str) and dialect.takes_objects and not dialect.takes_strings:
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                raise LayoutError(
                    f"the arguments of {call.name} are not JSON", "tool call"
                ) from None
        elif not isinstance(arguments, str) and dialect.takes_strings and not dialect.takes_objects:
            arguments = json.dumps(arguments, ensure_ascii=False)
        name, shield = self.marks.text(place, call.name), self.marks.shield
        function = {"name": name, "arguments": shield(arguments)}
        return {"type": "function", "function": function} | (
            {"id": shield(call.id)} if call.id else {}
        )


def _joined(items: list[str | Message]) -> list[str | Message]:
    """Neighbouring texts as one, since templates put white space between typed parts."""
    return joined_texts(filter(None, items))
