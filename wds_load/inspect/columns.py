"""The columns that were kept with the samples: what each holds, and totals by its values.

It all comes from the index, which has neither lists nor long texts.
"""

import json
import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from typing import Any

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.index import MAX_INDEXED_CHARACTERS
from wds_load.index.selection import Selection
from wds_load.inspect.bins import round_width
from wds_load.inspect.output import Answer
from wds_load.inspect.totals import Totals, parts_of
from wds_load.terminal import counted

MAX_VALUES = 1000
# More distinct numbers than this are counted in ranges.
MAX_NUMBERS = 30
_RANGES = 12
_NAMED_VALUES = 5
_UNINDEXED = "lists or long texts"


class _Special(Enum):
    """Values that a dictionary would confuse, or could not hold, by their JSON."""

    FALSE, TRUE, LOWEST, HIGHEST, NAN = "false", "true", "-Infinity", "Infinity", "NaN"
    UNINDEXED, ABSENT = "[]", "null"


_KINDS = {int: "numbers", float: "numbers", str: "text", bool: "truth values", list: _UNINDEXED}
_SPECIALS = {repr(json.loads(special.value)): special for special in _Special}


@dataclass
class _Profile:
    """`values` counts each value, until there are too many."""

    kinds: Counter[str] = field(default_factory=Counter)
    values: Counter[Any] | None = field(default_factory=Counter)
    bounds: tuple[float, float] | None = None

    def add(self, values: list[Any]) -> None:
        for kind, count in Counter(map(type, values)).items():
            self.kinds.update({_KINDS[kind]: count} if kind in _KINDS else {})
        own = Counter(map(_key, values))
        del own[_Special.ABSENT], own[_Special.UNINDEXED]
        if numbers := [*filter(_is_number, own), *(self.bounds or ())]:
            self.bounds = min(numbers), max(numbers)
        if self.values is not None:
            self.values.update(own)
            self.values = self.values if len(self.values) <= MAX_VALUES else None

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
    profiles: dict[str, _Profile] = {}
    for part in parts_of(selection):
        for name in part.keys.kept:
            profiles.setdefault(name, _Profile()).add(part.kept_values(name))
    return {name: profiles[name].answer() for name in sorted(profiles) if profiles[name].kinds}


def totals_by(selection: Selection, name: str, columns: dict[str, Answer]) -> Answer:
    """A group for each value, or each range of numbers. `columns` are the selection's."""
    column = _countable(name, columns)
    edges = _edges(column)
    numbers: dict[Any, int] = {}

    def group(value: Any) -> int:
        key = _key(value)
        if edges and _is_number(key):
            place = bisect_right(edges, key)
            key = edges[place - 1], edges[place]
        return numbers.setdefault(key, len(numbers))

    totals = Totals(MAX_VALUES + len(edges) + len(_Special))
    for part in parts_of(selection):
        totals.add(part, np.fromiter(map(group, part.kept_values(name)), np.int64))
    figures = dict(totals.filled())
    groups = [_named(key) | figures[numbers[key]] for key in sorted(numbers, key=_order)]
    return {"column": name, "groups": groups}


def column_text(column: Answer) -> str:
    """One of `describe_columns`, in words."""
    words = [f"{' and '.join(column['kinds'])} in {counted(column['samples'], 'sample')}"]
    if column["min"] is not None:
        words.append(f"from {column['min']} to {column['max']}")
    distinct, commonest = column["distinct"], column["commonest"]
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
    if (column := columns.get(name)) is None:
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


def _edges(column: Answer) -> list[float]:
    """The edges of ranges that cover its numbers. Empty where each number gets a group."""
    few = column["distinct"] is not None and column["distinct"] <= MAX_NUMBERS
    if few or column["min"] == column["max"]:
        return []
    least, most = Fraction(column["min"]), Fraction(column["max"])
    width = round_width(float((most - least) / _RANGES))
    kind = int if width >= 1 else float
    # One spare edge, since a float such as 0.3 lies just below the fraction that it stands for.
    return [kind(n * width) for n in range(least // width, most // width + 3)]


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is int or kind is str or (kind is float and math.isfinite(value)):
        return value
    return _SPECIALS[repr(value)] if kind is not list else _Special.UNINDEXED


def _is_number(key: Any) -> bool:
    return isinstance(key, int | float)


def _value(key: Any) -> Any:
    """JSON has no infinity and no NaN, so those become text."""
    if not isinstance(key, _Special):
        return key
    value = json.loads(key.value)
    return key.value if isinstance(value, float) else value


def _named(key: Any) -> Answer:
    return {"start": key[0], "end": key[1]} if isinstance(key, tuple) else {"value": _value(key)}


def _order(key: Any) -> tuple[int, Any]:
    if isinstance(key, _Special):
        return 2, [*_Special].index(key)
    return int(isinstance(key, str)), key
