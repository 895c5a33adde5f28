"""Figures from the index: sums, histograms, and what the kept columns hold.

A build's closing report and `wds-inspect summary` both give them. A few chunks are read at a time,
so memory does not grow with the dataset.
"""

import json
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.manifest import from_json
from wds_load.format.progress import NoticeCount
from wds_load.format.spans import Ints
from wds_load.index.filters import VALUE_KINDS, no_such_column, unindexed_column
from wds_load.index.selection import Selection
from wds_load.terminal import Answer, printable

PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
SUMS = ("samples", "tokens", "text_targets", "visual_targets", "images", "positions", "bytes")

# The most distinct values of a column that are counted one by one.
MAX_VALUES = 1000
# More distinct numbers than this are counted in ranges.
MAX_NUMBERS = 30
_RANGES = 12
_NAMED_VALUES = 5
_KINDS = VALUE_KINDS | {list: "lists or long texts"}

# A column's values make bad keys: `True` equals 1, NaN not even itself, and they cannot be sorted
# together. So a key is one of these classes, in the order in which they are listed, and a value.
_NUMBER, _RANGE, _TEXT, _TRUTH, _NOT_FINITE, _NO_VALUE = range(6)
_Key = tuple[int, Any]
#: Gives a column of an index, for some samples.
Column = Callable[[str], Ints]


class Tally:
    """Adds up the index's counts, a part at a time and so in bounded memory.

    It keeps the `SUMS` of each group of samples and, over all groups, a histogram of each measure
    that is named: how often each of its values occurs.
    """

    def __init__(self, histograms: Iterable[str] = ()) -> None:
        self.histograms: dict[str, Counter[int]] = {name: Counter() for name in histograms}
        # `[len(SUMS), groups]`
        self._sums = np.zeros((len(SUMS), 1), np.int64)

    def add(self, column: Column, groups: Ints | int = 0) -> None:
        """Count some samples. `groups` is the number of each one's group, or one for all."""
        sample_groups = np.broadcast_to(groups, len(column("size")))
        new_groups = int(sample_groups.max(initial=0)) + 1 - self._sums.shape[1]
        if new_groups > 0:
            self._sums = np.pad(self._sums, ((0, 0), (0, new_groups)))
        for name, sums in zip(SUMS, self._sums, strict=True):
            weights = None if name == "samples" else _measure(name, column)
            # A part's sums are far below 2**53, so they are exact as floats.
            sums += np.bincount(sample_groups, weights, len(sums)).astype(np.int64)
        for name, histogram in self.histograms.items():
            values, counts = np.unique(_measure(name, column), return_counts=True)
            histogram.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def sums(self, group: int | None = None) -> dict[str, int]:
        """The `SUMS` of one group, or of all."""
        sums = self._sums.sum(axis=1) if group is None else self._sums[:, group]
        return dict(zip(SUMS, sums.tolist(), strict=True))

    def figures(self, group: int | None = None) -> Answer:
        """Those sums, and the shares of their tokens that have loss."""
        sums = self.sums(group)
        tokens = max(1, sums["tokens"])
        shares = {f"{k}_loss_share": sums[f"{k}_targets"] / tokens for k in ("text", "visual")}
        return sums | shares


def _measure(name: str, column: Column) -> Ints:
    """A figure for each sample. A pair's `tokens` are both sides', its `length` the longer's."""
    if name == "tokens":
        return column("tokens") + column("rejected_tokens")
    if name == "length":
        return np.maximum(column("tokens"), column("rejected_tokens"))
    return tar.member_bytes(column("size")) if name == "bytes" else column(name)


def percentiles(histogram: Mapping[int, int]) -> dict[str, int]:
    """The `PERCENTILES` of a histogram, or none if it is empty. Each is one of its values."""
    if not histogram:
        return {}
    values = sorted(histogram)
    # Both sides are multiplied by 100, to stay with whole numbers.
    reached = np.cumsum([histogram[value] for value in values]) * 100
    total = sum(histogram.values())
    return {
        name: values[np.searchsorted(reached, percent * total)]
        for name, percent in PERCENTILES.items()
    }


def distribution(histogram: Mapping[int, int], bins: int) -> Answer:
    """A histogram's percentiles and mean, and its counts in about that many bins of a round width.

    Far outliers would flatten the rest, so they share a last bin that is marked as `beyond`.
    """
    values, counts = np.array(sorted(histogram.items())).T
    total = int(counts.sum())
    # Rounded down, so that even among a few samples the longest can be an outlier.
    p99 = values[np.searchsorted(np.cumsum(counts), total * 99 // 100)]
    lowest = int(values[0])
    highest_usual = int(values[values <= 2 * p99][-1])
    width = int(_round_width(max(1, (highest_usual - lowest + 1) / bins)))
    first_bin = lowest // width
    outlier_bin = highest_usual // width + 1
    value_bins = np.minimum(values // width, outlier_bin)
    entries: list[Answer] = [
        {"start": number * width, "end": (number + 1) * width, "samples": int(count)}
        for number, count in enumerate(np.bincount(value_bins - first_bin, counts), first_bin)
    ]
    outliers = values[value_bins == outlier_bin]
    if len(outliers):
        entries[-1] |= {"start": int(outliers[0]), "end": int(outliers[-1]) + 1, "beyond": True}
    return percentiles(histogram) | {"mean": int(values @ counts) / total, "histogram": entries}


def _round_width(least: float) -> Fraction:
    """The smallest of 1, 2 and 5 times a power of ten that is at least that."""
    power = Fraction(10) ** math.floor(math.log10(least))
    return next(step * power for step in (1, 2, 5, 10, 20) if step * power >= least)


@dataclass
class _ColumnProfile:
    """What one kept column holds, among the samples seen so far."""

    kinds: Counter[str] = field(default_factory=Counter)
    #: How often each value occurs. It stops growing once there are over `MAX_VALUES`.
    values: Counter[_Key] = field(default_factory=Counter)
    #: The least and the greatest finite number, if there is one.
    bounds: tuple[float, ...] = ()

    def add(self, values: list[Any]) -> None:
        for kind, count in Counter(map(type, values)).items():
            if kind in _KINDS:
                self.kinds[_KINDS[kind]] += count
        counts = Counter(map(_key, values))
        del counts[_key(None)]
        if numbers := [value for kind, value in counts if kind == _NUMBER] + [*self.bounds]:
            self.bounds = min(numbers), max(numbers)
        if len(self.values) <= MAX_VALUES:
            self.values.update(counts)

    def answer(self) -> Answer:
        least, most = self.bounds or (None, None)
        is_complete = len(self.values) <= MAX_VALUES
        commonest = self.values.most_common(_NAMED_VALUES) if is_complete else []
        return {
            "samples": self.kinds.total(),
            "kinds": dict(self.kinds),
            "min": least,
            "max": most,
            "distinct": len(self.values) if is_complete else None,
            "commonest": [{"value": value, "samples": n} for (_, value), n in commonest],
        }


def _key(value: Any) -> _Key:
    kind = type(value)
    if kind is str:
        return _TEXT, value
    if kind is bool:
        return _TRUTH, value
    if kind is int or kind is float:
        # JSON has no infinity and no NaN, so those become text.
        return (_NUMBER, value) if math.isfinite(value) else (_NOT_FINITE, json.dumps(value))
    return _NO_VALUE, None


def describe_columns(selection: Selection) -> dict[str, Answer]:
    """For each kept column: its kinds of values, their range, and the commonest."""
    profiles: dict[str, _ColumnProfile] = defaultdict(_ColumnProfile)
    for chunk in selection.read_chunks("keys"):
        for name in chunk.table.kept:
            profiles[name].add(chunk.kept_values(name))
    return {name: profiles[name].answer() for name in sorted(profiles) if profiles[name].kinds}


def totals_by(selection: Selection, name: str, columns: dict[str, Answer]) -> Answer:
    """Sums for each value of a kept column, or for each range of its numbers.

    `columns` is what `describe_columns` gave for this selection.
    """
    if name not in columns:
        raise no_such_column("--by", name, columns)
    column = columns[name]
    if _KINDS[list] in column["kinds"]:
        raise unindexed_column("--by", name)
    if column["distinct"] is None and "text" in column["kinds"]:
        raise DatasetError(
            f"--by cannot count by {name!r}, which has over {MAX_VALUES:,} different texts: "
            "choose fewer samples with --where, or another column"
        )
    edges = _range_edges(column)
    group_numbers: dict[_Key, int] = {}

    def group_of(value: Any) -> int:
        key = _key(value)
        if edges and key[0] == _NUMBER:
            above = bisect_right(edges, value)
            key = _RANGE, (edges[above - 1], edges[above])
        return group_numbers.setdefault(key, len(group_numbers))

    tally = Tally()
    chunks = zip(selection.read_chunks("counts"), selection.read_chunks("keys"), strict=True)
    for counts, keys in chunks:
        tally.add(counts.column, np.fromiter(map(group_of, keys.kept_values(name)), np.int64))
    groups = []
    for (kind, value), number in sorted(group_numbers.items()):
        label = {"start": value[0], "end": value[1]} if kind == _RANGE else {"value": value}
        groups.append(label | tally.figures(number))
    return {"column": name, "groups": groups}


def _range_edges(column: Answer) -> list[float]:
    """The edges of ranges that cover its numbers. Empty where each number gets a group."""
    few = column["distinct"] is not None and column["distinct"] <= MAX_NUMBERS
    if few or column["min"] == column["max"]:
        return []
    least = Fraction(column["min"])
    most = Fraction(column["max"])
    width = _round_width(float((most - least) / _RANGES))
    kind = int if width >= 1 else float
    # One spare edge, since a float such as 0.3 lies just below the fraction that it stands for.
    return [kind(n * width) for n in range(least // width, most // width + 3)]


def stored_notices(statistics: Mapping[str, Any]) -> list[NoticeCount]:
    """The notices in a manifest's statistics, or none if damaged: nothing else checks them."""
    try:
        return [from_json(NoticeCount, n, "a notice") for n in statistics.get("notices", ())]
    except (DatasetError, TypeError):
        return []


def notice_line(notice: NoticeCount) -> str:
    return printable(f"{notice.kind}: {notice.count:,}, {first_place(notice)}; {notice.remedy}")


def first_place(notice: NoticeCount) -> str:
    """Where a notice first arose. A file that was passed over has no row."""
    of_files = notice.kind.startswith("file passed over")
    return f"first {notice.file}" if of_files else f"first in {notice.file}, row {notice.row}"
