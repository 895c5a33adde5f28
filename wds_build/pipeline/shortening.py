"""Keeping a row that cannot fit from being tokenised whole, which takes 400 bytes a character."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from wds_build.trajectory import MediaTurn, Trajectory
from wds_load.layout.long_text import WINDOW, ids_in_pieces
from wds_load.layout.turns import Masked, Thought, text_of
from wds_load.layout.vocabulary import Vocabulary

# Texts that are laid out together may take fewer tokens than each does alone.
_SPARE_TOKENS = 1000
# Enough of a later text to keep its turn's form.
_KEPT_CHARACTERS = 16


def texts_of(turns: Sequence[MediaTurn]) -> list[str]:
    texts = (text_of(part) for turn in turns for part in turn.parts)
    return [text for text in texts if text is not None]


def shortened(trajectory: Trajectory, limit: int, vocabulary: Vocabulary) -> Trajectory:
    """The trajectory with its texts cut a little after `limit` tokens, or itself if shorter."""
    if sum(map(len, texts_of([*trajectory.turns, *trajectory.rejected]))) <= 2 * WINDOW:
        return trajectory
    turns, rejected = (
        _Cutter(limit + _SPARE_TOKENS, vocabulary).turns(side)
        for side in (trajectory.turns, trajectory.rejected)
    )
    short = replace(trajectory, turns=turns, rejected=rejected)
    return trajectory if short == trajectory else short


def tokens_lost(whole: Sequence[MediaTurn], short: Sequence[MediaTurn], words: Vocabulary) -> int:
    ends = (text[len(kept) :] for text, kept in zip(texts_of(whole), texts_of(short), strict=True))
    return sum(len(ids) for end in ends if end for ids, _ in ids_in_pieces(words, end, False))


class _Cutter:
    def __init__(self, tokens: int, vocabulary: Vocabulary) -> None:
        self._left, self._vocabulary = tokens, vocabulary

    def turns(self, turns: Sequence[MediaTurn]) -> tuple[MediaTurn, ...]:
        return tuple(replace(turn, parts=tuple(map(self._part, turn.parts))) for turn in turns)

    def _part(self, part: Any) -> Any:
        if isinstance(part, Masked):
            return Masked(self._part(part.part))
        if isinstance(part, Thought):
            return replace(part, text=self._part(part.text))
        if not isinstance(part, str):
            return part
        if self._left < 0:
            return part[: len(part) - len(part.lstrip()) + _KEPT_CHARACTERS]
        for ids, used in ids_in_pieces(self._vocabulary, part, False):
            self._left -= len(ids)
            if self._left < 0:
                return part[:used]
        return part
