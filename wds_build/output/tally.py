"""What a dataset holds, counted from its sidecars, and the checks on those counts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_build.notices import merge_notices
from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.index import Table
from wds_load.format.progress import NoticeCount

_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


class Tally:
    """Keeps 20 bytes a sample. Lengths are counted by value."""

    def __init__(self) -> None:
        self.tasks: dict[str, Counter[str]] = {}
        self._values: dict[str, Counter[int]] = {
            name: Counter() for name in ("tokens", "positions", "cap")
        }
        self._totals: Counter[str] = Counter()
        self._ids: list[NDArray[Any]] = []
        self._groups: dict[str, list[NDArray[np.uint64]]] = {}

    def add(self, task: str, split: str, table: Table) -> None:
        self.tasks.setdefault(task, Counter())[split] += len(table)
        for name, counter in self._values.items():
            values, counts = np.unique(table.column(name), return_counts=True)
            counter.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        self._totals.update(
            samples=len(table),
            images=int(table.column("images").sum()),
            truncated=int(np.count_nonzero(table.column("cut"))),
            bytes=int(tar.member_bytes(table.column("size")).sum()),
        )
        self._ids.append(table.column("id").view("S12").copy())
        # Among a hundred million groups, two share their first 8 bytes once in 4,000 builds.
        starts = np.frombuffer(table.column("group").tobytes(), "<u8")[::4]
        self._groups.setdefault(split, []).append(np.unique(starts))

    def statistics(
        self, rows: int, rejects: Mapping[str, int], notices: Iterable[NoticeCount]
    ) -> dict[str, Any]:
        by_split = [np.unique(np.concatenate(groups)) for groups in self._groups.values()]
        _, splits = np.unique(np.concatenate([np.empty(0, "<u8"), *by_split]), return_counts=True)
        return {
            **dict.fromkeys(("samples", "images", "truncated", "bytes"), 0),
            **self._totals,
            "rows": rows,
            "rejects": dict(rejects),
            "notices": [asdict(notice) for notice in merge_notices(notices)],
            "tasks": {task: dict(counts) for task, counts in self.tasks.items()},
            "tokens": _spread(self._values["tokens"]),
            "positions": _spread(self._values["positions"]),
            "caps": {str(cap): count for cap, count in self._values["cap"].items() if cap},
            "groups": len(splits),
            "groups_in_two_splits": int(np.count_nonzero(splits > 1)),
        }

    def check(self, statistics: Mapping[str, Any], expect: Mapping[str, int]) -> None:
        samples, rejects = statistics["samples"], sum(statistics["rejects"].values())
        if samples + rejects != statistics["rows"]:
            raise DatasetError(
                f"{samples:,} samples and {rejects:,} rejects do not add up to the source's "
                f"{statistics['rows']:,} rows: the build's files are damaged, so start it again"
            )
        if not samples:
            causes = ", ".join(f"{kind}: {n:,}" for kind, n in statistics["rejects"].items())
            raise DatasetError(
                f"no row became a sample, so there is no dataset ({causes}): "
                "--dry-run prints each row's cause"
            )
        ids = np.concatenate(self._ids)
        self._ids = [ids]
        ids.sort()
        if len(twice := ids[1:][ids[1:] == ids[:-1]]):
            raise DatasetError(
                f"duplicate ids: more than one sample is {twice[:1].tobytes().hex()}"
            )
        check_expected(statistics["tasks"], expect)


def check_expected(tasks: Mapping[str, Mapping[str, int]], expect: Mapping[str, int]) -> None:
    found = {task: sum(tasks.get(task, {}).values()) for task in expect}
    if wrong := [task for task in expect if found[task] != expect[task]]:
        details = "; ".join(f"{t} has {found[t]} samples, not {expect[t]}" for t in wrong)
        names = f" (the tasks are {', '.join(sorted(tasks))})" if set(wrong) - set(tasks) else ""
        raise DatasetError(f"--expect is not met: {details}{names}")


def _spread(counter: Counter[int]) -> dict[str, int]:
    if not counter:
        return {}
    values = sorted(counter)
    reached = np.cumsum([counter[value] for value in values])
    spread = {k: values[np.searchsorted(reached, q * reached[-1])] for k, q in _QUANTILES.items()}
    return spread | {"total": sum(value * count for value, count in counter.items())}
