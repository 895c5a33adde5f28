"""Half-open spans, and the flat int32 tables in which a sample stores them."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

INT32 = np.dtype("<i4")
TEXT_TO_VISUAL = "text_to_visual"
VISUAL_TO_TEXT = "visual_to_text"
DIRECTIONS = (TEXT_TO_VISUAL, VISUAL_TO_TEXT)
_EDGES = attrgetter("start", "end")


@dataclass(frozen=True, order=True)
class Span:
    """`[start, end)`."""

    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    def moved(self, by: int) -> "Span":
        return Span(self.start + by, self.end + by)


@dataclass(frozen=True)
class Transition:
    """A block of one modality (the source) and the block of the other that follows it.

    In a batch, the sequence spans are columns of `row`, and `target_visual_spans` are rows of
    `visual_codes`. `target_generated_spans` are those same codes, as rows of the generated ones
    alone: of `visual_codes[generated_flat_mask]`.
    """

    index: int
    direction: str
    source_sequence_spans: tuple[Span, ...]
    target_sequence_spans: tuple[Span, ...]
    target_visual_spans: tuple[Span, ...]
    sample_id: str | None = None
    sample_index: int | None = None
    row: int | None = None
    target_generated_spans: tuple[Span, ...] = ()

    @property
    def target_steps(self) -> int:
        return sum(span.length for span in self.target_visual_spans or self.target_sequence_spans)

    def placed(self, sample_id: str, sample_index: int, tokens: int, codes: int) -> "Transition":
        """This transition in a batch, where its sample starts after that many tokens and codes."""
        return replace(
            self,
            sample_id=sample_id,
            sample_index=sample_index,
            source_sequence_spans=tuple(s.moved(tokens) for s in self.source_sequence_spans),
            target_sequence_spans=tuple(s.moved(tokens) for s in self.target_sequence_spans),
            target_visual_spans=tuple(s.moved(codes) for s in self.target_visual_spans),
        )


def pack_rows(rows: Sequence[Sequence[int]]) -> bytes:
    values = [*chain.from_iterable(rows)]
    return struct.pack(f"<{len(values)}i", *values)


def unpack_rows(data: bytes, width: int) -> list[tuple[int, ...]]:
    """A stored table as rows of `width` numbers.

    They are read unsigned, so that a damaged one is too large and never an index from the end.
    """
    return [*struct.iter_unpack(f"<{width}I", data)]


def span_mask(spans: Iterable[Span], length: int) -> NDArray[np.bool_]:
    mask = np.zeros(length, np.bool_)
    for span in spans:
        mask[span.start : span.end] = True
    return mask


def merge_spans(spans: Iterable[Span]) -> tuple[Span, ...]:
    """The same positions as the fewest spans, in order."""
    return merge_edges(map(_EDGES, spans))


def merge_edges(edges: Iterable[tuple[int, int]]) -> tuple[Span, ...]:
    """`merge_spans`, for `(start, end)` pairs."""
    starts: list[int] = []
    ends: list[int] = []
    for start, end in sorted(edges):
        if ends and start <= ends[-1]:
            ends[-1] = max(end, ends[-1])
        elif start != end:
            starts.append(start)
            ends.append(end)
    return tuple(map(Span, starts, ends))


def pack_transitions(transitions: Iterable[Transition]) -> bytes:
    """One row a span: index, direction, which of the three lists, start, end."""
    rows = []
    for event in transitions:
        direction = DIRECTIONS.index(event.direction)
        lists = event.source_sequence_spans, event.target_sequence_spans, event.target_visual_spans
        for which, spans in enumerate(lists):
            rows += [(event.index, direction, which, span.start, span.end) for span in spans]
    return pack_rows(rows)


def unpack_transitions(rows: Iterable[Sequence[int]]) -> tuple[Transition, ...]:
    found: dict[tuple[int, int], tuple[list[Span], list[Span], list[Span]]] = {}
    for index, direction, which, start, end in rows:
        found.setdefault((index, direction), ([], [], []))[which].append(Span(start, end))
    return tuple(
        Transition(index, DIRECTIONS[direction], tuple(source), tuple(target), tuple(visual))
        for (index, direction), (source, target, visual) in found.items()
    )
