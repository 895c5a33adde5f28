"""A row's images and videos, put where its messages' markers say."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wds_build.media.locating import Media
from wds_build.rows.chat.inline_media import (
    at_own_markers,
    with_numbered_markers,
    with_tagged_files,
)
from wds_build.rows.chat.masks import masked
from wds_build.rows.chat.messages import Message, Placeholder
from wds_build.rows.chat.placeholders import MARKERS
from wds_build.rows.chat.thoughts import with_thoughts
from wds_build.rows.tracking import peek
from wds_build.trajectory import BadRow, Codes, Image, MediaTurn, Video
from wds_load.layout.turns import Masked, Thought, ToolCall, Turn

_Part = str | Thought | Masked | ToolCall | Image | Codes | Video


class _Supply:
    """The row's cells of one kind, of which each is placed once."""

    def __init__(self, kind: str, cells: list[Any], messages: Sequence[Message], media: Media):
        self.kind, self.cells, self.media = kind, cells, media
        self.unplaced = deque(range(len(cells)))
        self.taken: set[int] = set()
        # A typed part is certainly a marker, so text that may only mention one comes second.
        self.spare = len(cells) - sum(part.cell is None for part in _placeholders(messages, kind))
        # Other spellings than the first are looked for only in what users say.
        usual, *others = MARKERS[kind]
        texts = [(m.role, part) for m in messages for part in m.parts if isinstance(part, str)]
        found = (other for other in others for role, t in texts if role == "user" and other in t)
        has_usual = not cells or any(usual in text for _, text in texts)
        self.marker = usual if has_usual else next(found, usual)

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
        if _names(part, listed) and self.spare > 0:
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
    """The messages as turns with their media loaded. A cell that gets no place makes a bad row.

    `cells` has the keys `image` and `video`.
    """
    messages = _with_own_media_placed(messages, cells)
    supplies = {kind: _Supply(kind, listed, messages, media) for kind, listed in cells.items()}
    turns: list[MediaTurn] = []
    for message in messages:
        parts: list[_Part] = []
        for part in message.parts:
            if isinstance(part, Placeholder):
                parts.append(supplies[part.kind].fill(part))
            elif isinstance(part, str) and (message.role == "user" or not user_only):
                parts += _split(part, supplies)
            elif isinstance(part, Masked) and isinstance(part.part, str) and not user_only:
                parts += map(masked, _split(part.part, supplies))
            else:
                parts.append(part)
        if message.role == "assistant":
            parts = [*with_thoughts(parts)]
        turns.append(Turn(message.role, parts, message.loss, message.fields))

    leading: list[_Part] = []
    for kind, supply in supplies.items():
        count, placed = len(supply.cells), len(supply.taken)
        if placed < count and (placed or _placeholders(messages, kind)):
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


def _with_own_media_placed(
    messages: Sequence[Message], cells: Mapping[str, list[Any]]
) -> Sequence[Message]:
    """Markers go to the row's media first, and to a message's own only if none of those is left."""
    messages = [with_tagged_files(message) for message in messages]
    for kind, listed in cells.items():
        own = _placeholders(messages, kind)
        taken = sum(p.cell is None or any(_names(p, cell) for cell in listed) for p in own)
        if own and taken >= len(listed):
            messages = [at_own_markers(message, kind) for message in messages]
        elif listed and not own and kind == "image":
            texts = (part for m in messages for part in m.parts if isinstance(part, str))
            if not any(MARKERS[kind][0] in text for text in texts):
                messages = with_numbered_markers(messages, len(listed))
    return messages


def _placeholders(messages: Sequence[Message], kind: str) -> list[Placeholder]:
    return [p for m in messages for p in m.parts if isinstance(p, Placeholder) and p.kind == kind]


def _names(part: Placeholder, cell: Any) -> bool:
    """Whether a message's own file is that cell of the row's."""
    return part.cell in (cell, peek(cell, "path") if isinstance(cell, dict) else None)


def _split(text: str, supplies: Mapping[str, _Supply]) -> Iterator[_Part]:
    done, by_marker = 0, {s.marker: s for s in supplies.values() if s.spare > 0}
    for marker in re.finditer("|".join(map(re.escape, by_marker)), text) if by_marker else ():
        supply = by_marker[marker[0]]
        if supply.spare > 0:
            supply.spare -= 1
            yield text[done : marker.start()]
            yield supply.take(supply.next_place())
            done = marker.end()
    yield text[done:]


def _trimmed(parts: Sequence[_Part]) -> list[_Part]:
    """Strip the turn's leading white space, which would be inner once media stand before it."""
    return [p.lstrip() if n == 0 and isinstance(p, str) else p for n, p in enumerate(parts)]
