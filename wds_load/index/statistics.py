"""The figures that a build's closing report and `wds-inspect summary` both give."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.manifest import from_json
from wds_load.format.progress import NoticeCount
from wds_load.format.spans import Ints
from wds_load.terminal import printable

PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
SUMS = ("samples", "tokens", "text_targets", "visual_targets", "images", "positions", "bytes")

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
