"""Media that a message itself names or carries, put where its text says."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from wds_build.rows.chat.messages import Message, MessagePart, Placeholder
from wds_build.rows.chat.placeholders import FILE_TAGS, MARKERS, NUMBERED
from wds_build.trajectory import BadRow


def with_tagged_files(message: Message) -> Message:
    """`<img>a.png</img>` and its kin, made placeholders. In an answer they may be just text."""
    if message.role == "assistant" or not any("<" in text for text in _texts(message)):
        return message
    parts = message.parts
    for kind, tags in FILE_TAGS.items():
        for tag in tags:
            parts = [
                Placeholder(kind, piece) if n % 2 else piece
                for part in parts
                for n, piece in enumerate(tag.split(part) if isinstance(part, str) else [part])
            ]
    return replace(message, parts=parts)


def with_numbered_markers(messages: Sequence[Message], images: int) -> Sequence[Message]:
    """`<image 2>` and its kin, made placeholders if they name each of the row's images.

    An image stands where it is first named. Later mentions refer to it, and stay text.
    """
    asking = [message for message in messages if message.role == "user"]
    numbers = {int(n) for m in asking for text in _texts(m) for n in NUMBERED.findall(text)}
    start = 0 if 0 in numbers else 1
    if not numbers or numbers != set(range(start, start + images)):
        return messages

    def split(text: str) -> Iterator[MessagePart]:
        done = 0
        for marker in NUMBERED.finditer(text):
            if (number := int(marker["number"])) in numbers:
                numbers.remove(number)
                yield from (text[done : marker.start()], Placeholder("image", None, number - start))
                done = marker.end()
        yield text[done:]

    def placed(message: Message) -> list[MessagePart]:
        return [
            p for part in message.parts for p in (split(part) if isinstance(part, str) else [part])
        ]

    return [replace(m, parts=placed(m)) if m.role == "user" else m for m in messages]


def at_own_markers(message: Message, kind: str) -> Message:
    """Move the message's own media to the markers in its text, for which the row has none left."""
    own = [p for p in message.parts if isinstance(p, Placeholder) and p.kind == kind]
    attached = [part for part in own if part.attached]
    if not own:
        return message
    if attached and [part.cell for part in own if not part.attached] == [None] * len(attached):
        # The content's typed parts are the markers.
        cells = iter(attached)
        kept = (p for p in message.parts if p not in attached)
        return replace(message, parts=[next(cells) if p in own else p for p in kept])
    texts = [*_texts(message)]
    marker = next((m for m in MARKERS[kind] if any(m in text for text in texts)), None)
    if marker is None:
        return message
    # Typed parts have a place already, and a sentence about the marker does not give another.
    pattern = re.compile(re.escape(marker) + ("" if attached else "(?! is )"))
    count, moving = sum(len(pattern.findall(text)) for text in texts), attached or own
    if attached and count < len(attached):
        cause = f"a message has {len(attached)} {kind}s and its text places {count} of them"
        raise BadRow(cause, f"unplaced {kind}")
    if not attached and count != len(own):
        return message
    waiting, moved = moving[::-1], {id(part) for part in moving}
    parts: list[MessagePart] = []
    for part in message.parts:
        if isinstance(part, str):
            head, *rest = pattern.split(part, len(waiting)) if waiting else [part]
            parts += [head, *(piece for text in rest for piece in (waiting.pop(), text))]
        elif id(part) not in moved:
            parts.append(part)
    return replace(message, parts=parts)


def _texts(message: Message) -> Iterator[str]:
    return (part for part in message.parts if isinstance(part, str))
