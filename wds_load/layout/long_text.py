"""Tokenising a text of any length in bounded memory, with the ids that it would get as a whole.

A tokenizer holds some 400 bytes for each character that it is given. So a long text goes in as
windows that overlap. Near a window's edge its tokens may be wrong; the next window takes over
where the two agree on a stretch of tokens well inside both.
"""

from collections.abc import Iterator

from wds_load.layout.runs import Encoded
from wds_load.layout.vocabulary import Vocabulary

WINDOW = 1 << 17
_OVERLAP = 1 << 11


def ids_in_pieces(
    vocabulary: Vocabulary, text: str, at_start: bool = True
) -> Iterator[tuple[list[int], int]]:
    """Each piece's ids, and the characters of the text that are used up by its end."""

    def encode(start: int, size: int) -> Encoded:
        window = text[start : start + size]
        return vocabulary.encode_runs([window], at_start=at_start and not start)[0]

    start, size, given = 0, WINDOW, 0
    window = encode(start, size)
    while start + size < len(text):
        # Beginning at a token keeps the phase of a run of digits or of one letter.
        first = window.span(size - _OVERLAP, size).start
        shift = window.characters(first)[0] if given < first < len(window.ids) else 0
        following = encode(start + shift, WINDOW) if shift else window
        if shift and (seam := _seam(window, following, shift, size)):
            yield window.ids[given : seam[0]], start + window.characters(seam[0])[0]
            start, size, given, window = start + shift, WINDOW, seam[1], following
        else:
            size *= 2
            window = encode(start, size)
    yield window.ids[given:], len(text)


def _seam(window: Encoded, following: Encoded, shift: int, size: int) -> tuple[int, int] | None:
    """The token at which to switch, in each window. `None` if they differ mid-overlap."""
    start, end = size - _OVERLAP * 3 // 4, size - _OVERLAP // 4
    ours, theirs = window.span(start, end), following.span(start - shift, end - shift)
    moved = map(following.characters, range(theirs.start, theirs.end))
    offsets = [(a + shift, b + shift) for a, b in moved]
    agree = (
        window.ids[ours.start : ours.end] == following.ids[theirs.start : theirs.end]
        and [*map(window.characters, range(ours.start, ours.end))] == offsets
    )
    return (ours.start, theirs.start) if agree and ours.length else None
