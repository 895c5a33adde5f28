"""A row's images and videos, put where its messages' markers say; `<think>` made a thought."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wds_build.media.cells import Media
from wds_build.rows.messages import Message, Placeholder
from wds_build.trajectory import BadRow, Image, MediaTurn, Video
from wds_load.layout.turns import Thought, ToolCall, Turn

_MARKER = re.compile(r"<(image|video)>")
_OPEN, _CLOSE = re.compile(r"\s*<think>"), "</think>"

_Part = str | Thought | ToolCall | Image | Video


class _Supply:
    """The row's cells of one kind, of which each is placed once."""

    def __init__(self, kind: str, cells: list[Any], messages: Sequence[Message], media: Media):
        self.kind, self.cells, self.media = kind, cells, media
        self.unplaced = deque(range(len(cells)))
        self.taken: set[int] = set()
        # A typed part is certainly a marker, so text that may only mention one comes second.
        self.spare = len(cells) - sum(
            isinstance(part, Placeholder) and part.kind == kind and part.cell is None
            for message in messages
            for part in message.parts
        )

    def next_place(self) -> int | None:
        while self.unplaced and self.unplaced[0] in self.taken:
            self.unplaced.popleft()
        return self.unplaced[0] if self.unplaced else None

    def take(self, place: int | None) -> Image | Video:
        if place is None or not 0 <= place < len(self.cells):
            raise BadRow(
                f"the messages place more {self.kind}s than the row's {len(self.cells)}",
                f"missing {self.kind}",
            )
        self.taken.add(place)
        return self._load(self.cells[place], f"{self.kind}s[{place}]")

    def fill(self, part: Placeholder) -> Image | Video:
        place = self.next_place()
        if part.cell is None:
            return self.take(place if part.index is None else part.index)
        # Some rows name a file in the message and list it, or hold its bytes, in the column too.
        listed = None if place is None else self.cells[place]
        path = listed.get("path") if isinstance(listed, dict) else None
        if part.cell in (listed, path) and self.spare > 0:
            self.spare -= 1
            return self.take(place)
        return self._load(part.cell, f"a message's {self.kind}")

    def _load(self, cell: Any, name: str) -> Image | Video:
        return (self.media.image if self.kind == "image" else self.media.video)(cell, name)


def place_media(
    messages: Sequence[Message],
    cells: Mapping[str, list[Any]],
    media: Media,
    *,
    user_only: bool = False,
    trim: bool = False,
) -> list[MediaTurn]:
    """Every cell gets a place, or the row is bad. `cells` has the keys `image` and `video`."""
    supplies = {kind: _Supply(kind, listed, messages, media) for kind, listed in cells.items()}
    turns: list[MediaTurn] = []
    for message in messages:
        parts: list[_Part] = []
        for part in message.parts:
            if isinstance(part, Placeholder):
                parts.append(supplies[part.kind].fill(part))
            elif isinstance(part, str) and (message.role == "user" or not user_only):
                parts += _split(part, supplies)
            else:
                parts.append(part)
        if message.role == "assistant":
            parts = [*_with_thoughts(parts)]
        turns.append(Turn(message.role, parts, message.loss, message.fields))

    leading: list[_Part] = []
    for kind, supply in supplies.items():
        count, placed = len(supply.cells), len(supply.taken)
        inline = any(
            isinstance(p, Placeholder) and p.kind == kind for m in messages for p in m.parts
        )
        if placed < count and (placed or inline):
            raise BadRow(
                f"the row has {count} {kind}s and its messages place {placed} of them",
                f"unplaced {kind}",
            )
        leading += [] if placed else map(supply.take, range(count))
    if leading:
        first = next((n for n, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise BadRow("the row has media, and neither a marker nor a user's turn for them")
        own = _trimmed(turns[first].parts) if trim else turns[first].parts
        turns[first] = replace(turns[first], parts=[*leading, *own])
    return turns


def _split(text: str, supplies: Mapping[str, _Supply]) -> Iterator[_Part]:
    done = 0
    for marker in _MARKER.finditer(text):
        supply = supplies[marker[1]]
        if supply.spare > 0:
            supply.spare -= 1
            yield text[done : marker.start()]
            yield supply.take(supply.next_place())
            done = marker.end()
    yield text[done:]


def _trimmed(parts: Sequence[_Part]) -> list[_Part]:
    """The turn's leading white space would be inner white space once media stand before it."""
    return [p.lstrip() if n == 0 and isinstance(p, str) else p for n, p in enumerate(parts)]


def _with_thoughts(parts: list[_Part]) -> Iterator[_Part]:
    """A text that starts with `<think>` opens a thought, if a `</think>` follows anywhere."""
    closing = [n for n, part in enumerate(parts) if isinstance(part, str) and _CLOSE in part]
    last, thinking = max(closing, default=-1), False
    for number, part in enumerate(parts):
        if not isinstance(part, str):
            yield part
            continue
        done = 0
        while thinking or (opening := _OPEN.match(part, done)):
            start = done if thinking or not opening else opening.end()
            end = part.find(_CLOSE, start)
            if end < 0 and number >= last:
                break
            # A thought that holds an image goes on after it.
            thinking = end < 0
            yield Thought(part[start:] if thinking else part[start:end], "inline")
            done = len(part) if thinking else end + len(_CLOSE)
            if thinking:
                break
        yield part[done:]
