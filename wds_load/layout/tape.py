"""A sequence under construction: text and control ids, each with or without loss.

Text is not tokenised until the end, so that all text between two control tokens is one piece,
as it is for the tokenizer on the whole string. The only other break is where loss switches.
Every write returns a mark, which becomes a token span once the tape is finished.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from wds_load.format.spans import Span, merge_spans
from wds_load.layout.vocabulary import Run, Vocabulary


@dataclass(frozen=True)
class Mark:
    """A stretch of one segment: characters of a text, or all of a control token's repeats."""

    segment: int
    start: int
    end: int


@dataclass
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
    runs: dict[int, Run]

    def span(self, marks: list[Mark]) -> Span:
        """From the first mark through the last."""
        return Span(self._span(marks[0]).start, self._span(marks[-1]).end)

    def _span(self, mark: Mark) -> Span:
        run = self.runs.get(mark.segment)
        inner = run.span(mark.start, mark.end) if run else Span(mark.start, mark.end)
        return inner.moved(self.starts[mark.segment])


class Tape:
    def __init__(self, vocabulary: Vocabulary, allow_tokens: tuple[str, ...]) -> None:
        self._vocabulary = vocabulary
        self._allow_tokens = allow_tokens
        self._segments: list[_Segment] = []

    def token(self, token: int | str, loss: bool, repeat: int = 1) -> list[Mark]:
        if isinstance(token, str):
            self._vocabulary.require([token])
            token = self._vocabulary.added[token]
        self._segments.append(_Segment(loss, token, repeat, []))
        return [Mark(len(self._segments) - 1, 0, repeat)]

    def text(self, text: str, loss: bool) -> list[Mark]:
        """Users' text: only the tokens that were let through by name are tokens."""
        return self._write(self._vocabulary.split(text, self._allow_tokens), loss)

    def markup(self, text: str, loss: bool) -> list[Mark]:
        """The template's text: any added token that it spells is that token."""
        return self._write(self._vocabulary.split(text, self._vocabulary.added), loss)

    def finish(self) -> Finished:
        segments = self._segments
        texts = {i: "".join(s.texts) for i, s in enumerate(segments) if s.token is None}
        encoded = self._vocabulary.encode_runs(list(texts.values()), at_start=0 in texts)
        runs = dict(zip(texts, encoded, strict=True))
        sizes = [len(runs[i].ids) if i in runs else s.size for i, s in enumerate(segments)]
        starts = [0, *accumulate(sizes)]
        input_ids = np.empty(starts[-1], np.int32)
        for i, segment in enumerate(segments):
            ids = runs[i].ids if segment.token is None else segment.token
            input_ids[starts[i] : starts[i + 1]] = ids
        loss = (Span(starts[i], starts[i + 1]) for i, s in enumerate(segments) if s.loss)
        return Finished(input_ids, merge_spans(loss), starts, runs)

    def _write(self, pieces: list[str | int], loss: bool) -> list[Mark]:
        marks, segments = [], self._segments
        for piece in pieces:
            if isinstance(piece, int):
                marks += self.token(piece, loss)
                continue
            if not segments or segments[-1].token is not None or segments[-1].loss != loss:
                segments.append(_Segment(loss, None, 0, []))
            last = segments[-1]
            marks.append(Mark(len(segments) - 1, last.size, last.size + len(piece)))
            last.texts.append(piece)
            last.size += len(piece)
        return marks
