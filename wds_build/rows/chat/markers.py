"""Messages to turns, by the tags in their text: images and videos are placed at markers such as
`<image>`, and what stands between `<think>` and `</think>` becomes a thought.

Media come from the row's `images` and `videos` columns, or are a message's own. Markers go to the
row's first, and to a message's own only if the row has none left.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from wds_build.rows.chat.messages import MediaRef, Message, masked, texts_of
from wds_build.rows.columns import Columns, load_media
from wds_build.rows.tracking import peek
from wds_build.trajectory import BadRow, Image, MediaTurn, Part, Video
from wds_load.layout.turns import Masked, Thought, Turn, unmasked

# Markers that take the row's media in order. A row uses one spelling: the first here that it has.
# A lone `<|image_pad|>` is not among them, since a text that spells a token stays text.
_MARKERS = {
    "image": (
        "<image>",
        "<|vision_start|><|image_pad|><|vision_end|>",
        *("<img><IMG_CONTEXT></img>", "<IMG_CONTEXT>", "<img></img>"),
        *("<image_placeholder>", "<ImageHere>", "<|image|>", "<start_of_image>"),
    ),
    "video": ("<video>", "<|vision_start|><|video_pad|><|vision_end|>", "<|video|>"),
}
#: A marker that says which of the row's images it is.
NUMBERED = re.compile(r"<\|?image[ _]?(?P<number>\d{1,4})\|?>")
_FILE = (
    r"(https?://[^\s<>]{1,2000}|data:[^\s<>]+"
    r"|[^<>\n]{1,1000}\.(?i:png|jpe?g|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi))"
)
# Tags round the name of a file.
_FILE_TAGS = (
    ("image", re.compile(f"<img>{_FILE}</img>")),
    ("image", re.compile(f"<image>{_FILE}</image>")),
    ("image", re.compile(rf"<\|vision_start\|>{_FILE}<\|vision_end\|>")),
    ("video", re.compile(f"<video>{_FILE}</video>")),
)
#: Any of those, and others whose content no format fills in.
ANY_MARKER = re.compile(
    "|".join(re.escape(marker) for markers in _MARKERS.values() for marker in markers)
    + r"|<\|?image[ _]?\d{1,4}\|?>|<img>[^<>\n]{1,1000}</img>"
    + r"|<audio>|<bbox>|<ref-object>|<image_start>"
)


def to_turns(
    messages: list[Message], cells: dict[str, list[Any]], numbers: list[int], row: Columns
) -> list[MediaTurn]:
    """The messages with their media loaded. Raises `BadRow` if only some cells are placed.

    `cells` has the row's media under `image` and `video`, and `numbers` its images' own.
    """
    is_plain = (type(p) is str and "<" not in p for message in messages for p in message.parts)
    if not any(cells.values()) and all(is_plain):
        return cast("list[MediaTurn]", messages)  # only for speed
    # In Cauldron's rows, which have `texts`, no image is generated.
    users_only = row.has("texts")
    messages = _place_own_media(messages, cells, numbers)
    row_media = {kind: _RowMedia(kind, cells[kind], messages, row) for kind in cells}
    video = row_media["video"]
    if cells["video"] and not cells["image"] and not _mentions(messages, video.marker):
        # LLaVA-Video marks a video as it does an image.
        video.marker = row_media["image"].marker
    turns: list[MediaTurn] = []
    for message in messages:
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, MediaRef):
                parts.append(row_media[part.kind].resolve(part))
            elif isinstance(part, str) and (message.role == "user" or not users_only):
                parts += _split_at_markers(part, row_media)
            elif isinstance(part, Masked) and isinstance(part.part, str) and not users_only:
                parts += map(masked, _split_at_markers(part.part, row_media))
            else:
                parts.append(part)
        if message.role == "assistant":
            parts = _with_thoughts(parts)
            if message.loss and not row.context.prompts_only:
                _check_thoughts_end(parts)
        turns.append(Turn(message.role, parts, message.loss, message.fields))
    unmarked = [loaded for each in row_media.values() for loaded in each.take_unmarked()]
    if unmarked:
        _put_before_the_prompt(unmarked, turns)
    return turns


def _split_at(
    pattern: re.Pattern[str], parts: Sequence[Any], part_for: Callable[[re.Match[str]], Any]
) -> list[Any]:
    """The parts, with `part_for(match)` for each match in their texts. `None` leaves it as text."""
    split = []
    for part in parts:
        done = 0
        for match in pattern.finditer(part) if isinstance(part, str) else ():
            if found := part_for(match):
                split += [part[done : match.start()], found]
                done = match.end()
        split.append(part[done:] if done else part)
    return split


# The row's media


class _RowMedia:
    """The row's cells of one kind, each of which is placed once."""

    def __init__(
        self, kind: str, cells: list[Any], messages: Sequence[Message], row: Columns
    ) -> None:
        self._kind = kind
        self._cells = cells
        self._load = partial(load_media, row, kind)
        self._placed: set[int] = set()
        self._next = 0
        refs = _refs_in(messages, kind)
        self._has_refs = bool(refs)
        #: How many cells are left for markers in text. A typed part is certainly a marker, so
        #: text, which may only mention one, comes second.
        self.spare = len(cells) - sum(ref.cell is None for ref in refs)
        self.marker = _marker_used(messages, kind) if cells else _MARKERS[kind][0]

    def resolve(self, ref: MediaRef) -> Image | Video:
        index = self._next_unplaced()
        if ref.cell is None:
            return self._take(index if ref.index is None else ref.index, ref.settings)
        # Some rows name a file in the message and list it, or hold its bytes, in the column too.
        is_listed = index < len(self._cells) and _is_same_file(ref, self._cells[index])
        listed = self.take_spare(ref.settings) if is_listed else None
        return listed or self._load(ref.cell, f"a message's {self._kind}", ref.settings)

    def take_spare(self, settings: Mapping[str, Any]) -> Image | Video | None:
        if self.spare <= 0:
            return None
        self.spare -= 1
        return self._take(self._next_unplaced(), settings)

    def take_unmarked(self) -> list[Image | Video]:
        """All the cells if the messages place none, or none if they place all."""
        count = len(self._cells)
        placed = len(self._placed)
        if placed == count:
            return []
        if placed or self._has_refs:
            cause = f"the row has {count} {self._kind}s and its messages place {placed} of them"
            raise BadRow(cause, f"unplaced {self._kind}")
        return [self._take(index, {}) for index in range(count)]

    def _next_unplaced(self) -> int:
        while self._next in self._placed:
            self._next += 1
        return self._next

    def _take(self, index: int, settings: Mapping[str, Any]) -> Image | Video:
        if not 0 <= index < len(self._cells):
            cause = f"the messages place more {self._kind}s than the row's {len(self._cells)}"
            raise BadRow(cause, f"missing {self._kind}")
        self._placed.add(index)
        return self._load(self._cells[index], f"{self._kind}s[{index}]", settings)


def _marker_used(messages: Sequence[Message], kind: str) -> str:
    """The row's spelling of the marker. Any but the usual one counts only in a user's message."""
    usual, *others = _MARKERS[kind]
    if _mentions(messages, usual):
        return usual
    of_users = [message for message in messages if message.role == "user"]
    return next((marker for marker in others if _mentions(of_users, marker)), usual)


def _mentions(messages: Sequence[Message], marker: str) -> bool:
    return any(marker in text for message in messages for text in texts_of(message))


def _refs_in(messages: Sequence[Message], kind: str) -> list[MediaRef]:
    return [
        part
        for message in messages
        for part in message.parts
        if isinstance(part, MediaRef) and part.kind == kind
    ]


def _is_same_file(ref: MediaRef, cell: Any) -> bool:
    return bool(ref.cell == cell or (isinstance(cell, dict) and ref.cell == peek(cell, "path")))


def _split_at_markers(text: str, row_media: Mapping[str, _RowMedia]) -> list[Part]:
    """The text's pieces with media between them. `check_texts` judges a marker that is left."""
    by_marker = {each.marker: each for each in row_media.values() if each.spare > 0}
    if not by_marker:
        return [text]
    pattern = re.compile("|".join(map(re.escape, by_marker)))
    return _split_at(pattern, [text], lambda match: by_marker[match[0]].take_spare({}))


def _put_before_the_prompt(media: Sequence[Part], turns: list[MediaTurn]) -> None:
    index = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
    if index is None:
        raise BadRow("the row has media, and neither a marker nor a user's turn for them")
    turns[index] = replace(turns[index], parts=[*media, *turns[index].parts])


# Media that a message itself names or carries


def _place_own_media(
    messages: list[Message], cells: Mapping[str, list[Any]], numbers: list[int]
) -> list[Message]:
    """The messages with a `MediaRef` wherever their text says which file stands there."""
    messages = [_with_tagged_files(message) for message in messages]
    for kind, row_cells in cells.items():
        if refs := _refs_in(messages, kind):
            taken_from_row = sum(
                ref.cell is None or any(_is_same_file(ref, cell) for cell in row_cells)
                for ref in refs
            )
            if taken_from_row >= len(row_cells):
                messages = [_move_to_markers(message, kind) for message in messages]
        elif kind == "image" and row_cells and not _mentions(messages, _MARKERS[kind][0]):
            messages = _with_numbered_markers(messages, len(row_cells), numbers)
    return messages


def _with_tagged_files(message: Message) -> Message:
    """`<img>a.png</img>` and its kin, made refs. In an answer they may be just text."""
    if message.role == "assistant" or "<" not in "".join(texts_of(message)):
        return message
    parts = message.parts
    for kind, tag in _FILE_TAGS:
        parts = _split_at(tag, parts, partial(_tagged_file, kind))
    return replace(message, parts=parts)


def _tagged_file(kind: str, match: re.Match[str]) -> MediaRef:
    return MediaRef(kind, match[1])


def _with_numbered_markers(
    messages: list[Message], image_count: int, given_numbers: list[int]
) -> list[Message]:
    """`<image 2>` and its kin in users' messages, made refs. Raises `BadRow` if one has no image.

    An image stands where it is first named. Later mentions refer to it, and stay text. One with a
    number of its own that nothing names goes first.
    """
    texts = (text for message in messages if message.role == "user" for text in texts_of(message))
    unplaced = {int(number) for text in texts for number in NUMBERED.findall(text)}
    if not unplaced:
        return messages
    first_number = 0 if 0 in unplaced else 1
    numbers = given_numbers or range(first_number, first_number + image_count)
    indices = {number: index for index, number in enumerate(numbers)}
    if missing := unplaced - indices.keys():
        raise BadRow(f"the row has no image {min(missing)}, which its text names", "missing image")
    unnamed = [MediaRef("image", index=indices[n]) for n in given_numbers if n not in unplaced]

    def first_mention(match: re.Match[str]) -> MediaRef | None:
        number = int(match["number"])
        if number not in unplaced:
            return None
        unplaced.remove(number)
        return MediaRef("image", index=indices[number])

    def with_refs(message: Message) -> Message:
        parts = [*unnamed, *_split_at(NUMBERED, message.parts, first_mention)]
        unnamed.clear()
        return replace(message, parts=parts)

    return [with_refs(message) if message.role == "user" else message for message in messages]


def _move_to_markers(message: Message, kind: str) -> Message:
    """Move the message's own media to the markers in its content."""
    refs = _refs_in([message], kind)
    if not refs:
        return message
    attached = [ref for ref in refs if ref.attached]
    typed = [ref for ref in refs if not ref.attached]
    if len(attached) == len(typed) and all(ref.cell is None for ref in typed):
        # The typed parts have no file, so they are the markers.
        files = iter(attached)
        content = (part for part in message.parts if part not in attached)
        return replace(message, parts=[next(files) if part in typed else part for part in content])

    marker = next((each for each in _MARKERS[kind] if _mentions([message], each)), None)
    if marker is None:
        return message
    # Typed parts stand somewhere already, and a sentence about the marker does not move them.
    pattern = re.compile(re.escape(marker) + ("" if attached else "(?! is )"))
    marker_count = sum(len(pattern.findall(text)) for text in texts_of(message))
    if marker_count < len(attached):
        cause = f"a message has {len(attached)} {kind}s and its text places {marker_count} of them"
        raise BadRow(cause, f"unplaced {kind}")
    if not attached and marker_count != len(typed):
        return message
    moved = set(map(id, attached or typed))
    staying = [part for part in message.parts if id(part) not in moved]
    waiting = iter(attached or typed)
    return replace(message, parts=_split_at(pattern, staying, lambda match: next(waiting, None)))


# Thoughts

_OPEN = "<think>"
_CLOSE = "</think>"
_OPENING = re.compile(rf"\s*{_OPEN}")
# After a space or a quote, in the middle of a line, the tag is only talked about.
_REAL_CLOSE = re.compile(rf"(?<![ `'\"]){_CLOSE}|{_CLOSE}(?=\n)")


def _with_thoughts(parts: list[Part]) -> list[Part]:
    """An assistant's parts, with what its texts have between the tags as thoughts.

    A text that starts with `<think>` opens a thought if a `</think>` follows anywhere, even after
    an image. A turn that only closes one starts inside it, since many templates write the opening.
    """
    bare = [unmasked(part) for part in parts]
    closing = [index for index, part in enumerate(bare) if isinstance(part, str) and _CLOSE in part]
    if not closing:
        return parts
    thinking = _starts_inside_a_thought(bare, str(bare[closing[0]]))
    result: list[Part] = []
    for index, (part, text) in enumerate(zip(parts, bare, strict=True)):
        if not isinstance(text, str):
            result.append(part)
            continue
        resumes = thinking and index > 0
        pieces, thinking = _split_thoughts(text, thinking, closes_later=index < closing[-1])
        if resumes and pieces[0] == Thought("", "inline"):
            del pieces[0]  # the thought had no more to it after its image
        result += map(Masked, pieces) if isinstance(part, Masked) else pieces
    return result


def _check_thoughts_end(parts: Sequence[Part]) -> None:
    """Refuse an answer that was cut off inside a thought: it would teach a stop there."""
    if any(isinstance(part, str) and _OPENING.match(part) for part in parts):
        raise BadRow(f"an answer opens a thought, and has no {_CLOSE}", "unclosed thought")


def _split_thoughts(
    text: str, thinking: bool, closes_later: bool
) -> tuple[list[str | Thought], bool]:
    """The text's leading thoughts and then the rest, and whether it ends inside a thought."""
    pieces: list[str | Thought] = []
    done = 0
    while True:
        start = done
        if not thinking:
            opening = _OPENING.match(text, done)
            if not opening:
                break
            start = opening.end()
        end = text.find(_CLOSE, start)
        if end < 0:
            if closes_later:
                return [*pieces, Thought(text[start:], "inline"), ""], True
            break
        pieces.append(Thought(text[start:end], "inline"))
        done = end + len(_CLOSE)
        thinking = False
    return [*pieces, text[done:]], thinking


def _starts_inside_a_thought(parts: Sequence[Any], closing_text: str) -> bool:
    for part in parts:
        if isinstance(part, Thought) or (isinstance(part, str) and _OPEN in part):
            return False
    return _REAL_CLOSE.match(closing_text, closing_text.find(_CLOSE)) is not None
