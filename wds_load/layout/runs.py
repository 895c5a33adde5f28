"""Texts on their way to the tokenizer and back."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeVar

from msgspec import Struct

from wds_load.format.spans import Span

T = TypeVar("T")

_START, _END = itemgetter(0), itemgetter(1)


class Runs(NamedTuple):
    """Texts to tokenise, each alone. `at_start` says that the first one opens its sequence."""

    texts: Sequence[str]
    at_start: bool
    #: Whether the tokens' characters are needed. Finding them takes a fifth of the time.
    placed: bool = True


class Encoded(Struct, frozen=True, gc=False):
    """Text tokenised as one piece. Each token covers the characters of its `bounds`, less `lead`.

    One may serve many rows, so its lists must not be changed.
    """

    ids: list[int]
    bounds: list[tuple[int, int]]
    lead: int = 0

    def characters(self, token: int) -> tuple[int, int]:
        start, end = self.bounds[token]
        return start - self.lead, end - self.lead

    def span(self, start: int, end: int) -> Span:
        """The tokens that hold any of the characters `[start, end)`."""
        return Span(self.first(start), self.after(start, end))

    def first(self, start: int) -> int:
        """The first token that holds any character from `start` on."""
        return bisect_right(self.bounds, start + self.lead, key=_END)

    def after(self, start: int, end: int) -> int:
        """The token after those that hold any of the characters `[start, end)`."""
        return max(self.first(start), bisect_left(self.bounds, end + self.lead, key=_START))


Tokenising = Generator[Runs, list[Encoded], T]  # TEMP-ALIAS: use SampleBuilder.render
