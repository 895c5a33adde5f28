"""The figures that a build's closing report and `wds-inspect summary` both give."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.progress import NoticeCount
from wds_load.format.spans import Ints
from wds_load.format.typed_json import from_json
from wds_load.terminal import printable

PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}

#: Gives a column of an index, for some samples.
Column = Callable[[str], Ints]

_DERIVED: dict[str, Callable[[Column], Ints]] = {
    "tokens": lambda column: column("tokens") + column("rejected_tokens"),
    "length": lambda column: np.maximum(column("tokens"), column("rejected_tokens")),
    "bytes": lambda column: np.asarray(tar.member_bytes(column("size"))),
}


def measure(name: str, column: Column) -> Ints:
    """A figure for each sample. A pair's `tokens` are both sides', its `length` the longer's."""
    return _DERIVED[name](column) if name in _DERIVED else column(name)


def occurrences(values: Ints) -> dict[int, int]:
    """How often each value occurs."""
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def percentiles(counts: Mapping[int, int]) -> dict[str, int]:
    """The `PERCENTILES` of values that occur that often. Each is one of the values."""
    values = sorted(counts)
    reached = np.cumsum([counts[value] for value in values]) * 100
    total = sum(counts.values())
    marks = PERCENTILES.items() if values else ()
    return {name: values[np.searchsorted(reached, share * total)] for name, share in marks}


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
