"""The closing report of a build or a dry run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wds_build.output.timings import WorkerTiming
from wds_load.format.manifest import SPLITS
from wds_load.index.statistics import PERCENTILES, notice_line, stored_notices
from wds_load.terminal import counted, format_size, printable, table

_LIMITS = {
    "encoder": "the encoder",
    "images": "the image workers",
    "reading": "reading the source",
    "writing": "writing to OUT",
}


@dataclass(frozen=True)
class Report:
    """What `build` did. `str(report)` is what the command prints.

    `rejects` and `notices` are counts by kind, `left_out` by flag, and `tasks` by task and split.
    A part that leaves the dataset for others to finish has no counts.
    """

    text: str = field(repr=False)
    finished: bool = False
    samples: int = 0
    rejects: Mapping[str, int] = field(default_factory=dict)
    left_out: Mapping[str, int] = field(default_factory=dict)
    notices: Mapping[str, int] = field(default_factory=dict)
    tasks: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    #: All the figures, as `dataset.json` has them.
    statistics: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, statistics: Mapping[str, Any], text: str) -> "Report":
        names = statistics.keys() & {"samples", "rejects", "left_out", "tasks"}
        notices = {notice.kind: notice.count for notice in stored_notices(statistics)}
        counts = {name: statistics[name] for name in names}
        return cls(text, True, **counts, notices=notices, statistics=statistics)

    def __str__(self) -> str:
        return self.text


def describe(
    statistics: Mapping[str, Any], proof: Sequence[str], workers: Sequence[WorkerTiming] = ()
) -> str:
    rejects, left_out = statistics["rejects"], statistics.get("left_out", {})
    unchosen = sum(left_out.values())
    lines = [
        f"{counted(statistics['rows'] + unchosen, 'row')}: "
        f"{counted(statistics['samples'], 'sample')} and {counted(sum(rejects.values()), 'reject')}"
        + (f", and {unchosen:,} left out" if left_out else "")
    ]
    if statistics["samples"]:
        lines += ["", *_tasks(statistics["tasks"]), "", *_lengths(statistics), ""]
        lines.append(f"images: {statistics['images']:,}")
        if caps := sorted(statistics["caps"].items(), key=lambda item: -int(item[0])):
            lines.append("caps chosen: " + ", ".join(f"{cap} for {n:,}" for cap, n in caps))
        if statistics["truncated"]:
            lines.append(f"truncated: {statistics['truncated']:,}")
        lines.append(
            f"groups: {statistics['groups']:,}, of which "
            f"{statistics['groups_in_two_splits']:,} are in more than one split"
        )
    for split, named in statistics.get("split_by_name", {}).items():
        left = named["count"] - len(named["files"])
        files = ", ".join(named["files"]) + (f" and {left:,} more" if left else "")
        lines.append(printable(f"in {split} by name (--split overrides): {files}"))
    for heading, counts in (("left out by", left_out), ("rejected for", rejects)):
        if causes := sorted(counts.items(), key=lambda item: (-item[1], item[0])):
            lines += ["", *table([[heading, "rows"], *([k, f"{n:,}"] for k, n in causes)])]
    lines += ["", *proof]
    lines += [f"notice: {notice_line(notice)}" for notice in stored_notices(statistics)]
    if workers:
        lines += ["", *_workers(workers)]
    return "\n".join(lines)


def _tasks(tasks: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    splits = [split for split in SPLITS if any(split in counts for counts in tasks.values())]
    rows = [(task, [tasks[task].get(split, 0) for split in splits]) for task in sorted(tasks)]
    rows.append(("all", [sum(column) for column in zip(*(r for _, r in rows), strict=True)]))
    body = [[name, *(f"{n:,}" for n in (*counts, sum(counts)))] for name, counts in rows]
    return table([["task", *splits, "total"], *body])


def _lengths(statistics: Mapping[str, Any]) -> Iterator[str]:
    columns = (*PERCENTILES, "total")
    body = [[n, *(f"{statistics[n][c]:,}" for c in columns)] for n in ("tokens", "positions")]
    return table([["length", *columns], *body])


def _workers(workers: Sequence[WorkerTiming]) -> Iterator[str]:
    rows = [["worker", "rows", "rows/s", "peak GPU memory", "limited by"]]
    for worker in workers:
        stage = max(_LIMITS, key=lambda stage: worker.spent.get(stage, 0))
        rate = worker.rows / max(worker.seconds, 1e-6)
        memory = format_size(worker.peak_gpu_bytes) if worker.peak_gpu_bytes else "-"
        rows.append([worker.worker, f"{worker.rows:,}", f"{rate:,.1f}", memory, _LIMITS[stage]])
    return table(rows)
