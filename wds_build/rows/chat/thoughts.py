"""`<think>` tags in an assistant's text, made thoughts."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from wds_load.layout.turns import Masked, Thought, unmasked

_OPEN, _CLOSE = "<think>", "</think>"
_OPENING = re.compile(rf"\s*{_OPEN}")
# After a space or a quote, in the middle of a line, the tag is only talked about.
_LONE_CLOSE = re.compile(rf"(?<![ `'\"]){_CLOSE}|{_CLOSE}(?=\n)")


def with_thoughts(parts: Sequence[Any]) -> Iterator[Any]:
    """A text that starts with `<think>` opens a thought, if a `</think>` follows anywhere.

    A turn that only closes one starts inside it, since many templates write the opening tag.
    """
    said = [unmasked(part) for part in parts]
    closing = [n for n, part in enumerate(said) if isinstance(part, str) and _CLOSE in part]
    if not closing:
        yield from parts
        return
    thinking = _starts_thinking(said, str(said[closing[0]]))
    for number, (part, text) in enumerate(zip(parts, said, strict=True)):
        if not isinstance(text, str):
            yield part
            continue
        pieces: list[str | Thought] = []
        done = 0
        while thinking or (opening := _OPENING.match(text, done)):
            start = done if thinking or not opening else opening.end()
            end = text.find(_CLOSE, start)
            if end < 0 and number >= closing[-1]:
                break
            # A thought that holds an image goes on after it, if there is more to it.
            resumed, thinking = thinking and number > 0, end < 0
            thought = text[start:] if thinking else text[start:end]
            pieces += [Thought(thought, "inline")] if thought or not resumed else []
            done = len(text) if thinking else end + len(_CLOSE)
            if thinking:
                break
        pieces.append(text[done:])
        yield from map(Masked, pieces) if isinstance(part, Masked) else pieces


def _starts_thinking(parts: Sequence[Any], closing: str) -> bool:
    if any(isinstance(p, Thought) or (isinstance(p, str) and _OPEN in p) for p in parts):
        return False
    return _LONE_CLOSE.match(closing, closing.find(_CLOSE)) is not None
