"""A sequence under construction: text and control ids, each with or without loss.

Text is not tokenised until the end, so that all text between two control tokens is one piece,
as it is for the tokenizer on the whole string. Every write returns marks, which become a token
span once the tape is finished.
"""

from array import array
from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from wds_load.format.spans import Span, merge_edges
from wds_load.layout.runs import Encoded, Runs
from wds_load.layout.vocabulary import Vocabulary


# Structs, since a sample needs dozens: they are made faster than tuples with names, and
# the cycle collector need not look at them.
class Mark(Struct, gc=False):
    """A stretch of one segment: characters of a text, or all of a control token's repeats."""

    segment: int
    start: int
    end: int


class _Segment(Struct, gc=False):
    loss: bool
    token: int | None
    size: int
    texts: list[str]


class Finished(Struct, gc=False):
    input_ids: NDArray[np.int32]
    loss_spans: tuple[Span, ...]
    starts: list[int]
    runs: dict[int, Encoded]

    def span(self, marks: list[Mark]) -> Span:
        """The token span from the first mark through the last."""
        return Span(*self.edges(marks[0], marks[-1]))

    def edges(self, first: Mark, last: Mark) -> tuple[int, int]:
        opening, closing = self.runs.get(first.segment), self.runs.get(last.segment)
        start = opening.first(first.start) if opening else first.start
        end = closing.after(last.start, last.end) if closing else last.end
        return self.starts[first.segment] + start, self.starts[last.segment] + end

    def covered(self, marks: list[Mark]) -> tuple[Span, ...]:
        """The tokens that hold any of those marks, as the fewest spans."""
        return merge_edges(map(self.edges, marks, marks))


class Tape:
    """A `seamless` tape gives the tokenizer's own ids for the whole string, and a token has loss if
    any of its characters has. Any other breaks its text where the loss switches on or off.
    """

    def __init__(
        self, vocabulary: Vocabulary, allow_tokens: tuple[str, ...], seamless: bool = False
    ) -> None:
        self._vocabulary, self._allow_tokens, self._seamless = vocabulary, allow_tokens, seamless
        self._segments: list[_Segment] = []
        self._with_loss: list[Mark] = []
        self._string_start = 0

    def open_with(self, ids: Iterable[int]) -> None:
        """Write a BOS as a tokenizer adds it: before the string, and not as a part of it."""
        self._string_start = len(self.ids(ids, False))

    def token(self, token: int | str, loss: bool, repeat: int = 1) -> list[Mark]:
        if isinstance(token, str):
            if token not in self._vocabulary.added:
                self._vocabulary.require([token])
            token = self._vocabulary.added[token]
        self._segments.append(_Segment(loss, token, repeat, []))
        return self._marked(0, repeat, loss)

    def text(self, text: str, loss: bool) -> list[Mark]:
        """Write a user's text. Only the tokens of `--allow-token` become control tokens."""
        return self._write(self._vocabulary.split(text, self._allow_tokens), loss)

    def markup(self, text: str, loss: bool) -> list[Mark]:
        """Write the template's text. Any added token that it spells becomes that token."""
        vocabulary = self._vocabulary
        return self._write(vocabulary.split(text, vocabulary.added), loss) if text else []

    def ids(self, ids: Iterable[int], loss: bool) -> list[Mark]:
        return self._write(ids, loss)

    def request(self) -> Runs:
        texts = {i: "".join(s.texts) for i, s in enumerate(self._segments) if s.token is None}
        kept, skipped = dict(texts), dict.fromkeys(texts, 0)
        left, right = self._vocabulary.strips
        if self._seamless and (left or right):
            tokens = [None, *(segment.token for segment in self._segments), None]
            for i, text in texts.items():
                if tokens[i] in right and i != self._string_start:
                    skipped[i] = len(text) - len(text.lstrip())
                kept[i] = (text.rstrip() if tokens[i + 2] in left else text)[skipped[i] :]
        self._skipped = skipped
        return Runs([*kept.values()], at_start=self._string_start in texts)

    def finish(self, encoded: list[Encoded]) -> Finished:
        segments = self._segments
        runs = {
            i: Encoded(run.ids, run.bounds, run.lead - shift) if shift else run
            for run, (i, shift) in zip(encoded, self._skipped.items(), strict=True)
        }
        ids, starts = array("i"), []
        for i, segment in enumerate(segments):
            starts.append(len(ids))
            if segment.token is None:
                ids.fromlist(runs[i].ids)
            else:
                ids += array("i", [segment.token]) * segment.size
        done = Finished(np.frombuffer(ids, np.int32), (), starts, runs)
        done.loss_spans = done.covered(self._with_loss)
        return done

    def _write(self, pieces: Iterable[str | int], loss: bool) -> list[Mark]:
        marks, segments = [], self._segments
        for piece in pieces:
            if isinstance(piece, int):
                marks += self.token(piece, loss)
                continue
            joins = segments and segments[-1].token is None
            if not (joins and (self._seamless or segments[-1].loss == loss)):
                segments.append(_Segment(loss, None, 0, []))
            last = segments[-1]
            marks += self._marked(last.size, last.size + len(piece), loss)
            last.texts.append(piece)
            last.size += len(piece)
        return marks

    def _marked(self, start: int, end: int, loss: bool) -> list[Mark]:
        marks = [Mark(len(self._segments) - 1, start, end)]
        self._with_loss += marks if loss else ()
        return marks
