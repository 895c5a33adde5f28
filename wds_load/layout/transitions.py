"""Where one modality hands over to the other within an assistant's turn."""

from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from msgspec import Struct

from wds_load.format.spans import TEXT_TO_VISUAL, VISUAL_TO_TEXT, Span, Transition


class Piece(Struct, frozen=True, gc=False):
    """What to blind (`source`) and what to score (`target`). Only an image has `codes`."""

    source: Span | None
    target: Span
    codes: Span | None = None


def find_transitions(turns: Iterable[Sequence[Piece]]) -> tuple[Transition, ...]:
    """A transition for each change between text and image that has a source.

    None crosses a turn.
    """
    found: list[Transition] = []
    for pieces in turns:
        blocks = [list(block) for _, block in groupby(pieces, lambda piece: piece.codes is None)]
        for before, after in pairwise(blocks):
            if sources := tuple(piece.source for piece in before if piece.source):
                codes = tuple(piece.codes for piece in after if piece.codes)
                direction = TEXT_TO_VISUAL if codes else VISUAL_TO_TEXT
                targets = tuple(piece.target for piece in after)
                found.append(Transition(len(found), direction, sources, targets, codes))
    return tuple(found)
