"""Bounds on lengths that hold for any tokenizer.

The index knows a caption's tokens when it stands alone. Beside other text it may take more, and
nothing limits how many more. But a sequence whose pieces are each tokenised alone is exactly as
long as their sum. That sum and `SLACK` make the bound; the rare example that would pass it when
tokenised as a whole is tokenised in pieces instead, and loses no text.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from wds_load.format.spans import Ints
from wds_load.layout.assemble import Layout
from wds_load.layout.turns import Tokens
from wds_load.layout.vocabulary import Vocabulary

SLACK = 4


class Piecewise(Vocabulary):
    """Tokenises every piece as it is written, and each digit of the template's text alone."""

    def __init__(self, whole: Vocabulary) -> None:
        vars(self).update(vars(whole))

    def split(self, text: str, tokens: Iterable[str]) -> list[str | int]:
        is_markup = tokens is self.added
        ids: list[str | int] = []
        for piece in super().split(text, tokens):
            if isinstance(piece, int):
                ids.append(piece)
            elif is_markup:
                runs = self.encode_runs(re.findall(r"\d|\D+", piece), at_start=False)
                ids += [token for run in runs for token in run.ids]
            else:
                ids += self.encode(piece)
        # The index counted a caption as plain text, with no token let through.
        if not is_markup and len(plain := self.encode(text)) < len(ids):
            ids = [*plain]
        return ids or super().split(text, tokens)

    def digit_tokens(self) -> list[int]:
        """The number of tokens that each digit, 0 to 9, takes in the template's text."""
        return [len(self.split(str(digit), self.added)) for digit in range(10)]


def between(around: tuple[str, str], middle: Tokens, layout: Layout) -> Tokens:
    """An answer with a wording's text on each side. It is one part, as an answer wrapper needs."""
    vocabulary = layout.vocabulary

    def ids_of(text: str) -> Iterator[int]:
        for piece in vocabulary.split(text, layout.settings.allow_tokens):
            if isinstance(piece, int):
                yield piece
            else:
                yield from vocabulary.encode_runs([piece], at_start=False)[0].ids

    before, after = around
    return Tokens([*ids_of(before), *middle.ids, *ids_of(after)], before + middle.text + after)


def further_digits(positions: Ints) -> Ints:
    """A bound on the digits beyond one each in `{rows}` and `{cols}`, for so many positions."""
    return np.searchsorted(10 ** np.arange(1, 11), positions, "right")
