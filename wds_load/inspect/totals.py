"""A selection's totals: sums by task and split, histograms, and what its kept columns hold.

It all comes from the index, which has neither lists nor long texts. A few chunks are read at a
time, so memory does not grow with the dataset.
"""

import json
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.manifest import SPLITS
from wds_load.format.spans import Ints
from wds_load.format.tables import (
    COUNT_COLUMNS,
    KEY_COLUMNS,
    MAX_INDEXED_CHARACTERS,
    Table,
    join_tables,
)
from wds_load.index.catalog import Catalog, ChunkReader
from wds_load.index.dataset_files import read_all
from wds_load.index.selection import Selection
from wds_load.index.statistics import Tally, percentiles
from wds_load.terminal import Answer, counted

CHUNKS_AT_ONCE = 16
# The most distinct values of a column that are counted one by one.
MAX_VALUES = 1000
# More distinct numbers than this are counted in ranges.
MAX_NUMBERS = 30
_RANGES = 12
_NAMED_VALUES = 5
_UNINDEXED = "lists or long texts"


@dataclass(frozen=True)
class _Portion:
    """The selected samples of a few chunks of the index. What it reads is freed with it."""

    chunks: Sequence[ChunkReader]
    #: `[samples]`: each one's row in those chunks' tables, joined end to end.
    table_rows: Ints
    #: `[samples]`: each one's shard in the catalog.
    shards: Ints

    def column(self, name: str) -> Ints:
        return self._counts.column(name, self.table_rows)

    def kept_values(self, name: str) -> list[Any]:
        return [*map(self.keys.kept_values(name).__getitem__, self.table_rows.tolist())]

    @cached_property
    def keys(self) -> Table:
        return join_tables(read_all(chunk.read_keys for chunk in self.chunks), KEY_COLUMNS)

    @cached_property
    def _counts(self) -> Table:
        tables = read_all(chunk.read_with_offsets for chunk in self.chunks)
        return join_tables(tables, COUNT_COLUMNS)


def _portions(selection: Selection) -> Iterator[_Portion]:
    """A selection in stored order. Chunks with no selected sample are not read."""
    catalog = selection.catalog
    first_places = selection.edges[catalog.chunk_shards]
    selected = np.diff(first_places)
    needed = np.flatnonzero(selected)
    for first in range(0, len(needed), CHUNKS_AT_ONCE):
        chunks = needed[first : first + CHUNKS_AT_ONCE]
        rows = selection.rows_at(np.arange(first_places[chunks[0]], first_places[chunks[-1] + 1]))
        ends = catalog.chunk_starts[chunks + 1]
        ends_when_joined = np.cumsum(ends - catalog.chunk_starts[chunks])
        table_rows = rows - np.repeat(ends - ends_when_joined, selected[chunks])
        yield _Portion([catalog.chunks[n] for n in chunks], table_rows, catalog.shard_of(rows))


def shard_groups(catalog: Catalog) -> Ints:
    """For each shard, the number of its group: `task * len(SPLITS) + split`."""
    return catalog.shard_tasks * len(SPLITS) + catalog.shard_splits


def tally_of(selection: Selection) -> Tally:
    """Sums for each of the `shard_groups`, and histograms of length, positions and kind."""
    groups = shard_groups(selection.catalog)
    tally = Tally(histograms=("length", "positions", "kind"))
    for portion in _portions(selection):
        tally.add(portion.column, groups[portion.shards])
    return tally


def figures_of(tally: Tally, group: int | None = None) -> Answer:
    """The sums of one group or of all, and the shares of their tokens that have loss."""
    sums = tally.sums(group)
    tokens = max(1, sums["tokens"])
    return sums | {
        "text_loss_share": sums["text_targets"] / tokens,
        "visual_loss_share": sums["visual_targets"] / tokens,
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


class _Special(Enum):
    """Stand-ins for values that make bad keys: `True` equals 1, and NaN not even itself.

    Each is given by its JSON, in the order in which groups are listed.
    """

    FALSE = "false"
    TRUE = "true"
    LOWEST = "-Infinity"
    HIGHEST = "Infinity"
    NAN = "NaN"
    UNINDEXED = "[]"
    ABSENT = "null"


_KINDS = {int: "numbers", float: "numbers", str: "text", bool: "truth values", list: _UNINDEXED}
_SPECIALS = {repr(json.loads(special.value)): special for special in _Special}


@dataclass
class _ColumnProfile:
    """What one kept column holds, among the samples seen so far."""

    kinds: Counter[str] = field(default_factory=Counter)
    #: How often each value occurs, by its `_key`. `None` once there are over `MAX_VALUES`.
    values: Counter[Any] | None = field(default_factory=Counter)
    #: The least and the greatest finite number.
    bounds: tuple[float, float] | None = None

    def add(self, values: list[Any]) -> None:
        for kind, count in Counter(map(type, values)).items():
            if kind in _KINDS:
                self.kinds[_KINDS[kind]] += count
        counts = Counter(map(_key, values))
        del counts[_Special.ABSENT], counts[_Special.UNINDEXED]
        numbers = [*filter(_is_number, counts), *(self.bounds or ())]
        if numbers:
            self.bounds = min(numbers), max(numbers)
        if self.values is not None:
            self.values.update(counts)
            if len(self.values) > MAX_VALUES:
                self.values = None

    def answer(self) -> Answer:
        least, most = self.bounds or (None, None)
        commonest = self.values.most_common(_NAMED_VALUES) if self.values else []
        return {
            "samples": self.kinds.total(),
            "kinds": dict(self.kinds),
            "min": least,
            "max": most,
            "distinct": None if self.values is None else len(self.values),
            "commonest": [{"value": _value(key), "samples": n} for key, n in commonest],
        }


def describe_columns(selection: Selection) -> dict[str, Answer]:
    """For each kept column: its kinds of values, their range, and the commonest."""
    profiles: dict[str, _ColumnProfile] = {}
    for portion in _portions(selection):
        for name in portion.keys.kept:
            profiles.setdefault(name, _ColumnProfile()).add(portion.kept_values(name))
    return {name: profiles[name].answer() for name in sorted(profiles) if profiles[name].kinds}


def totals_by(selection: Selection, name: str, columns: dict[str, Answer]) -> Answer:
    """Sums for each value of a kept column, or for each range of its numbers.

    `columns` is what `describe_columns` gave for this selection.
    """
    edges = _range_edges(_countable(name, columns))
    # By a value's key, or by a range's `(start, end)`.
    group_numbers: dict[Any, int] = {}

    def group_of(value: Any) -> int:
        key = _key(value)
        if edges and _is_number(key):
            above = bisect_right(edges, key)
            key = edges[above - 1], edges[above]
        return group_numbers.setdefault(key, len(group_numbers))

    tally = Tally()
    for portion in _portions(selection):
        tally.add(portion.column, np.fromiter(map(group_of, portion.kept_values(name)), np.int64))
    keys = sorted(group_numbers, key=_group_order)
    groups = [_group_label(key) | figures_of(tally, group_numbers[key]) for key in keys]
    return {"column": name, "groups": groups}


def column_text(column: Answer) -> str:
    """One of `describe_columns`, in words."""
    words = [f"{' and '.join(column['kinds'])} in {counted(column['samples'], 'sample')}"]
    if column["min"] is not None:
        words.append(f"from {column['min']} to {column['max']}")
    distinct = column["distinct"]
    commonest = column["commonest"]
    if distinct is None:
        words.append(f"over {MAX_VALUES:,} values")
    elif distinct > len(commonest):
        words.append(counted(distinct, "value"))
    if commonest and (column["min"] is None or distinct == len(commonest)):
        words.append(", ".join(f"{value_text(c)} ({c['samples']:,})" for c in commonest))
    return "; ".join(words)


def value_text(group: Answer) -> str:
    if "start" in group:
        return f"[{group['start']}, {group['end']})"
    return "(none)" if group["value"] is None else json.dumps(group["value"], ensure_ascii=False)


def _countable(name: str, columns: dict[str, Answer]) -> Answer:
    """The description of the column that `--by` names, if samples can be grouped by it."""
    column = columns.get(name)
    if column is None:
        raise DatasetError(
            f"--by names the column {name!r}, and the samples have {[*columns] or 'none'}: "
            "build with --keep-column, or add it with --join"
        )
    if _UNINDEXED in column["kinds"]:
        raise DatasetError(
            f"--by cannot count by {name!r}, which holds lists or texts of over "
            f"{MAX_INDEXED_CHARACTERS} characters: the index does not have those"
        )
    if column["distinct"] is None and "text" in column["kinds"]:
        raise DatasetError(
            f"--by cannot count by {name!r}, which has over {MAX_VALUES:,} different texts: "
            "choose fewer samples with --where, or another column"
        )
    return column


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


def _key(value: Any) -> Any:
    """A column's value as a dictionary's key."""
    kind = type(value)
    if kind is int or kind is str or (kind is float and math.isfinite(value)):
        return value
    return _SPECIALS[repr(value)] if kind is not list else _Special.UNINDEXED


def _is_number(key: Any) -> bool:
    return isinstance(key, int | float)


def _value(key: Any) -> Any:
    """The inverse of `_key`. JSON has no infinity and no NaN, so those become text."""
    if not isinstance(key, _Special):
        return key
    value = json.loads(key.value)
    return key.value if isinstance(value, float) else value


def _group_label(key: Any) -> Answer:
    return {"start": key[0], "end": key[1]} if isinstance(key, tuple) else {"value": _value(key)}


def _group_order(key: Any) -> tuple[int, Any]:
    """Numbers or ranges first, then texts, then the special values."""
    if isinstance(key, _Special):
        return 2, [*_Special].index(key)
    return (1 if isinstance(key, str) else 0), key
