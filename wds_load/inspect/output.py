"""A subcommand's answer, as JSON for programs or as lines for people."""

import argparse
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from wds_load.terminal import printable

Answer = dict[str, Any]


def emit(
    flags: argparse.Namespace, answer: Answer, lines: Callable[[Answer], Iterable[str]]
) -> None:
    """Every line is escaped here, so no subcommand can hand a terminal a user's control codes."""
    if flags.json:
        print(json.dumps(answer))
    else:
        for line in lines(answer):
            print(printable(line))


def table(rows: Iterable[Sequence[str]], left: int) -> Iterator[str]:
    """Aligned columns: the first `left` to the left, and the rest, numbers, to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long cell must not widen every line.
    widths = [min(60, max(map(_width, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        pairs = enumerate(zip(row, gaps, strict=True))
        yield "  ".join(cell + gap if i < left else gap + cell for i, (cell, gap) in pairs).rstrip()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text)
