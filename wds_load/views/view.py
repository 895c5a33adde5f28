"""What a view is: lengths from the index for the plan, and later each example from its record."""

import hashlib
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from numbers import Real
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import UsageError, whole_number
from wds_load.format.index import Table
from wds_load.format.lazy import cached_property
from wds_load.format.sample import SAMPLE_KINDS, Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.compatible import check_one_layout
from wds_load.layout.assemble import Layout
from wds_load.layout.vocabulary import Vocabulary
from wds_load.views.wordings import Wording, Wordings, check_wordings

DEFAULT_WINDOW = 2048

T = TypeVar("T")
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class ViewSettings:
    window: int
    caption_dropout: float
    wordings: Mapping[str, Sequence[Wording]]
    first_caption: bool = False

    @classmethod
    def of(
        cls,
        window: int | None,
        caption_dropout: float,
        wordings: Mapping[str, Wordings] | None,
        budget: int | None,
        first_caption: bool = False,
    ) -> "ViewSettings":
        """The settings from the arguments of `Mixture`, checked."""
        if not isinstance(caption_dropout, Real) or not 0 <= float(caption_dropout) <= 1:
            raise UsageError(f"caption_dropout is {caption_dropout!r}: it must be from 0 to 1")
        if window is None:
            window = max(2, min(DEFAULT_WINDOW, budget or DEFAULT_WINDOW))
        elif whole_number("window", window, 2) > (budget or window):
            raise UsageError(f"window={window} is over token_budget={budget}")
        if not isinstance(first_caption, bool):
            raise UsageError(f"first_caption is {first_caption!r}: it must be True or False")
        return cls(int(window), float(caption_dropout), check_wordings(wordings), first_caption)


@dataclass(frozen=True)
class Context:
    """A dataset and how to view it. `speaker` is the catalog whose loaded tokenizer it shares."""

    catalog: Catalog
    speaker: Catalog
    settings: ViewSettings

    @property
    def vocabulary(self) -> Vocabulary:
        return self.speaker.vocabulary

    @cached_property
    def layout(self) -> Layout:
        check_one_layout(self.catalog.datasets)
        return Layout.of(self.catalog.manifest, self.vocabulary)


class Draw(NamedTuple):
    """An example's random draws, uniform in [0, 1). `direction` is shared by its micro-step."""

    caption: float
    dropout: float
    wording: float
    form: float
    direction: float


def uniforms(*key: object) -> list[float]:
    """Four numbers that depend on the key alone."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    return [number / (1 << 32) for number in struct.unpack("<4I", digest)]


def choose(options: Sequence[T], uniform: float) -> T:
    return options[int(uniform * len(options))]


class Wanted(NamedTuple):
    """Example `number`, which is made from `record`."""

    record: Sample
    number: int
    draw: Draw


@dataclass(frozen=True)
class Examples:
    """Example `i` is made from the record at `rows[i]`, and is never over `lengths[i]`.

    Rows do not fall, and a record that gives several examples is listed once for each. Without
    `lengths`, the stored ones hold.
    """

    rows: Ints
    lengths: Ints | None
    #: Takes a whole batch's, since a stage of the work is faster when it is done for many in a row.
    make: Callable[[Sequence[Wanted]], list[Sample]]


def one_by_one(
    make: Callable[[Sample, int, Draw], Sample], wanted: Sequence[Wanted]
) -> list[Sample]:
    return [*starmap(make, wanted)]


class View(Protocol):
    def serves(self, counts: Table, rows: Ints) -> Mask:
        """Which of those rows give an example."""

    def examples(self, context: Context, rows: Ints) -> Examples:
        """The examples of rows that the view serves. The result can be pickled."""


def of_kind(counts: Table, rows: Ints, *kinds: str) -> Mask:
    wanted = np.array([kind in kinds for kind in SAMPLE_KINDS])
    return np.asarray(wanted[counts.column("kind", rows)])
