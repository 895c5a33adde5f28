"""Marks that go into a chat's texts before rendering, and show afterwards where each one went.

Rendering each prefix of a chat and taking differences does not work: many templates rewrite earlier
turns. A mark is letters and digits, which no escaping changes, and lies inside its text's white
space, so that a template which trims still does.

    open n ... close n    round the text of part n
    hole n                part n, which the template has no form for
    text n                a control token that a user's text spells, and which must stay text
    markup n              our own markup, which the template must not act on
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from wds_load.layout.prefix import shared_length
from wds_load.layout.turns import LayoutError
from wds_load.layout.writer import Place


@dataclass(frozen=True, order=True)
class Found:
    """The characters `[start, end)` of a rendering are the part at `place`."""

    start: int
    end: int
    place: Place


class Marks:
    """The marks of one chat, under a key that none of its texts holds."""

    def __init__(self, content: str, control: re.Pattern[str]) -> None:
        """`content` holds all of the chat's texts. `control` matches what must stay text."""
        self._key, self._control = "Zq", control
        while self._key in content:
            # Long enough at once, however long a run of these letters the text has.
            self._key += "q" * len(self._key)
        self._key += "W"
        self._bounds = re.compile(rf"{self._key}([oc])(\d+)z")
        self._holes = re.compile(rf"{self._key}h(\d+)z")
        self._hidden = re.compile(rf"{self._key}([tm])(\d+)z")
        self._values: list[Any] = []

    def text(self, place: Place, text: str) -> str:
        """A part's text between its marks. White space alone has none."""
        core = text.strip()
        if not core:
            return text
        before, _, after = text.partition(core)
        return f"{before}{self._mark('o', place)}{self.shield(core)}{self._mark('c', place)}{after}"

    def hole(self, place: Place) -> str:
        return self._mark("h", place)

    def markup(self, text: str) -> str:
        return text and self._mark("m", text)

    def shield(self, value: Any) -> Any:
        """A text or a JSON value, with each control token that it spells hidden."""
        if isinstance(value, str):
            return self._control.sub(lambda token: self._mark("t", token[0]), value)
        if isinstance(value, Mapping):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return [*map(self.shield, value)] if isinstance(value, list | tuple) else value

    def unbounded(self, value: Any) -> Any:
        """Messages without the marks round their texts, which a template may have noticed."""
        if isinstance(value, str):
            return self._bounds.sub("", value)
        if isinstance(value, dict):
            return {self.unbounded(key): self.unbounded(item) for key, item in value.items()}
        return [*map(self.unbounded, value)] if isinstance(value, list) else value

    def after_last(self, marked: str) -> str:
        """What follows the last part in a rendering."""
        ends = [
            match.end()
            for pattern in (self._bounds, self._holes)
            for match in pattern.finditer(marked)
        ]
        return marked[max(ends, default=0) :]

    def find(self, marked: str, plain: str) -> list[Found]:
        """Where the texts and holes are in `plain`, the rendering of the unbounded messages.

        Of a text that is written twice, the first counts.
        """
        edges: dict[Place, dict[str, int]] = {}
        removed = 0
        for match in self._bounds.finditer(marked):
            own = edges.setdefault(self._values[int(match[2])], {})
            own.setdefault(match[1], match.start() - removed)
            removed += len(match[0])
        if any([*own] != ["o", "c"] for own in edges.values()):
            raise LayoutError("the chat template writes only a piece of one of the row's texts")
        found = [Found(own["o"], own["c"], place) for place, own in edges.items()]
        if (stripped := self._bounds.sub("", marked)) != plain:
            found = _moved(found, stripped, plain)
        holes = self._holes.finditer(plain)
        return found + [Found(*hole.span(), self._values[int(hole[1])]) for hole in holes]

    def opening_markup(self, text: str) -> tuple[int, str]:
        """Where our own markup at a text's start ends, white space aside, and what it is."""
        match = self._hidden.match(text, len(text) - len(text.lstrip()))
        return (match.end(), self._values[int(match[2])]) if match else (0, "")

    def revealed(self, text: str) -> Iterator[tuple[str, bool]]:
        """A stretch of the plain rendering in pieces, and whether each must stay text."""
        pieces = self._hidden.split(text)
        yield pieces[0], False
        for kind, number, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            yield self._values[int(number)], kind == "t"
            yield after, False

    def _mark(self, kind: str, value: Any) -> str:
        self._values.append(value)
        return f"{self._key}{kind}{len(self._values) - 1}z"


def _moved(found: list[Found], stripped: str, plain: str) -> list[Found]:
    """Shift positions from the marked rendering, with its marks stripped, to the plain one.

    A template that edits a text may act otherwise for its marks, as by trimming it less. That is
    harmless if the two renderings differ only inside that one text.
    """
    head = shared_length(stripped, plain)
    tail = shared_length(stripped[head:][::-1], plain[head:][::-1])
    shift = len(plain) - len(stripped)
    # Equal white space on both sides of a mark leaves it open on which side the difference lies.
    last = len(stripped[: len(stripped) - tail].rstrip())
    if not any(own.start <= head and last <= own.end for own in found):
        raise LayoutError("the chat template rewrites the row, so that its answers cannot be found")

    def move(edge: int) -> int:
        return edge if edge <= head else max(head, edge + shift)

    return [Found(move(own.start), move(own.end), own.place) for own in found]
