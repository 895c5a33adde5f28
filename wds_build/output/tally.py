"""What a dataset holds, counted from its sidecars, and the checks on those counts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from wds_build.output.spill import Spill
from wds_build.pipeline.identity import SplitSettings
from wds_load.errors import DatasetError
from wds_load.format.index import Table
from wds_load.format.manifest import SPLITS
from wds_load.format.progress import NoticeCount
from wds_load.index.statistics import measure, occurrences, percentiles

_SUMMED = ("images", "bytes", "tokens", "positions")
_MAX_NAMED = 20


class Tally:
    """Adds up shards' indexes into the manifest's statistics, in bounded memory."""

    def __init__(self) -> None:
        self.tasks: dict[str, Counter[str]] = {}
        self._values: dict[str, Counter[int]] = {
            name: Counter() for name in ("length", "positions", "cap")
        }
        self._totals: Counter[str] = Counter()
        self._columns: set[str] = set()
        # A group is the start of its hash, and then its split's number.
        self._ids, self._groups = Spill(12), Spill(16)

    def add(self, task: str, split: str, table: Table) -> None:
        self.tasks.setdefault(task, Counter())[split] += len(table)
        for name, counter in self._values.items():
            counter.update(occurrences(measure(name, table.column)))
        self._totals.update({name: int(measure(name, table.column).sum()) for name in _SUMMED})
        self._totals.update(
            samples=len(table),
            truncated=int(np.count_nonzero(table.column("cut"))),
        )
        self._columns.update(table.kept)
        self._ids.add(table.column("id"))
        groups = np.frombuffer(table.column("group").tobytes(), np.uint8).reshape(-1, 32)
        self._groups.add(np.insert(groups[:, :15], 15, SPLITS.index(split), axis=1))

    def statistics(
        self, rows: int, rejects: Mapping[str, int], notices: Iterable[NoticeCount]
    ) -> dict[str, Any]:
        groups = divided = 0
        for part in self._groups.sorted_parts():
            _, splits = np.unique(np.unique(part).astype("S15"), return_counts=True)
            groups, divided = groups + len(splits), divided + int(np.count_nonzero(splits > 1))
        return {
            **{name: self._totals[name] for name in ("samples", "images", "truncated", "bytes")},
            "rows": rows,
            "rejects": dict(rejects),
            "notices": [asdict(notice) for notice in notices],
            "tasks": {task: dict(counts) for task, counts in self.tasks.items()},
            "tokens": self._spread("length", "tokens"),
            "positions": self._spread("positions", "positions"),
            "caps": {str(cap): count for cap, count in self._values["cap"].items() if cap},
            "groups": groups,
            "groups_in_two_splits": divided,
            **({"columns": sorted(self._columns)} if self._columns else {}),
        }

    def _spread(self, name: str, summed: str) -> dict[str, int]:
        found = percentiles(self._values[name])
        return found and found | {"total": self._totals[summed]}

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
        for ids in self._ids.sorted_parts():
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


def split_by_name(
    files: Iterable[str], splits: SplitSettings, before: Mapping[str, Any]
) -> dict[str, Any]:
    """For each held-out split, how many files went there by their names, and the first of them."""
    found = dict(before)
    for file in () if splits.split else files:
        if split := splits.held_out(file):
            old = found.get(split, {"count": 0, "files": []})
            found[split] = {"count": old["count"] + 1, "files": [*old["files"], file][:_MAX_NAMED]}
    return found
