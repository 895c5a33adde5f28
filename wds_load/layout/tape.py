"""A sequence under construction: text and control ids, each with or without loss.

Text is not tokenised until the end, so that all text between two control tokens is one piece,
as it is for the tokenizer on the whole string. Every write returns marks, which become a token
span once the tape is finished.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wds_load.format.spans import Span, merge_spans
from wds_load.layout.runs import Encoded, Runs, Tokenising
from wds_load.layout.vocabulary import Vocabulary


class Mark(NamedTuple):
    """A stretch of one segment: characters of a text, or all of a control token's repeats."""

    segment: int
    start: int
    end: int


@dataclass(slots=True)
class _Segment:
    loss: bool
    token: int | None
    size: int
    texts: list[str]


@dataclass(frozen=True)
class Finished:
    input_ids: NDArray[np.int32]
    loss_spans: tuple[Span, ...]
    starts: list[int]
    runs: dict[int, Encoded]

    def span(self, marks: list[Mark]) -> Span:
        """The token span from the first mark through the last."""
        first, last = marks[0], marks[-1]
        opening, closing = self.runs.get(first.segment), self.runs.get(last.segment)
        start = opening.first(first.start) if opening else first.start
        end = closing.after(last.start, last.end) if closing else last.end
        return Span(self.starts[first.segment] + start, self.starts[last.segment] + end)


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
            self._vocabulary.require([token])
            token = self._vocabulary.added[token]
        self._segments.append(_Segment(loss, token, repeat, []))
        return self._marked(0, repeat, loss)

    def text(self, text: str, loss: bool) -> list[Mark]:
        """Write a user's text. Only the tokens of `--allow-token` become control tokens."""
        return self._write(self._vocabulary.split(text, self._allow_tokens), loss)

    def markup(self, text: str, loss: bool) -> list[Mark]:
        """Write the template's text. Any added token that it spells becomes that token."""
        return self._write(self._vocabulary.split(text, self._vocabulary.added), loss)

    def ids(self, ids: Iterable[int], loss: bool) -> list[Mark]:
        return self._write(ids, loss)

    def finish(self) -> Tokenising[Finished]:
        segments = self._segments
        texts = {i: "".join(s.texts) for i, s in enumerate(segments) if s.token is None}
        runs = dict(zip(texts, (yield from self._encode(texts)), strict=True))
        sizes = [len(runs[i].ids) if i in runs else s.size for i, s in enumerate(segments)]
        starts = [0, *accumulate(sizes)]
        input_ids = np.empty(starts[-1], np.int32)
        for i, segment in enumerate(segments):
            ids = runs[i].ids if segment.token is None else segment.token
            input_ids[starts[i] : starts[i + 1]] = ids
        done = Finished(input_ids, (), starts, runs)
        loss_spans = merge_spans([done.span([mark]) for mark in self._with_loss])
        return Finished(input_ids, loss_spans, starts, runs)

    def _encode(self, texts: dict[int, str]) -> Tokenising[list[Encoded]]:
        kept, skipped = dict(texts), dict.fromkeys(texts, 0)
        left, right = self._vocabulary.strips
        if self._seamless and (left or right):
            tokens = [None, *(segment.token for segment in self._segments), None]
            for i, text in texts.items():
                if tokens[i] in right and i != self._string_start:
                    skipped[i] = len(text) - len(text.lstrip())
                kept[i] = (text.rstrip() if tokens[i + 2] in left else text)[skipped[i] :]
        runs = yield Runs([*kept.values()], at_start=self._string_start in texts)
        return [
            run._replace(lead=run.lead - shift) if shift else run
            for run, shift in zip(runs, skipped.values(), strict=True)
        ]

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
