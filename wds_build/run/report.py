"""What a build counts and reports: the manifest's statistics, `timings.json`, the closing text."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from wds_build.pipeline.pipeline import Stage
from wds_build.rewrite.datasets import unless_damaged
from wds_load.errors import DatasetError
from wds_load.format.manifest import (
    MAX_MANIFEST_BYTES,
    SPLITS,
    TIMINGS_NAME,
    Shard,
    from_json,
    parse_json,
)
from wds_load.format.progress import BuildCommand, CompletionMarker
from wds_load.format.tables import Table
from wds_load.index.integrity import repeated_rows
from wds_load.index.statistics import PERCENTILES, Tally, notice_line, percentiles, stored_notices
from wds_load.storage import Store
from wds_load.terminal import counted, format_size, printable, table

# How many bytes of hashes are sorted in memory.
HELD_BYTES = 32 << 20
_ID_BYTES = 12
# How much of a group's hash is compared.
_GROUP_BYTES = 15
_STAGE_NAMES = {
    Stage.ENCODER: "the encoder",
    Stage.IMAGES: "preparing rows",
    Stage.READING: "reading the source",
    Stage.WRITING: "writing to OUT",
}
# `--expect`: pairs of a task and its number of samples.
_Expected = Iterable[tuple[str, int]]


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
        """The report of a finished dataset."""
        return cls(
            text=text,
            finished=True,
            samples=statistics.get("samples", 0),
            rejects=statistics.get("rejects", {}),
            left_out=statistics.get("left_out", {}),
            notices={notice.kind: notice.count for notice in stored_notices(statistics)},
            tasks=statistics.get("tasks", {}),
            statistics=statistics,
        )

    def __str__(self) -> str:
        return self.text


class StatisticsCounter:
    """Adds up shards' sidecars into the manifest's `statistics`, in bounded memory."""

    def __init__(self) -> None:
        self._tally = Tally(histograms=("length", "positions", "cap"))
        self._tasks: dict[str, Counter[str]] = {}
        self._truncated = 0
        self._columns: set[str] = set()
        self._ids = _ExternalSort(_ID_BYTES)
        # For each sample, the start of its group's hash and then its split's number.
        self._groups = _ExternalSort(_GROUP_BYTES + 1)

    def add(self, shard: Shard, sidecar: Table) -> None:
        self._tally.add(sidecar.column)
        self._tasks.setdefault(shard.task, Counter())[shard.split] += len(sidecar)
        self._truncated += int(np.count_nonzero(sidecar.column("cut")))
        self._columns.update(sidecar.kept)
        self._ids.add(sidecar.column("id"))
        hashes = np.frombuffer(sidecar.column("group").tobytes(), np.uint8).reshape(-1, 32)
        starts = hashes[:, :_GROUP_BYTES]
        self._groups.add(np.insert(starts, _GROUP_BYTES, SPLITS.index(shard.split), axis=1))

    def statistics(self) -> dict[str, Any]:
        """Those that follow from the samples. Call it once, when all shards are added."""
        groups = 0
        divided_groups = 0
        for part in self._groups.sorted_parts():
            hashes = np.unique(part).astype(f"S{_GROUP_BYTES}")
            _, splits_by_group = np.unique(hashes, return_counts=True)
            groups += len(splits_by_group)
            divided_groups += int(np.count_nonzero(splits_by_group > 1))
        sums = self._tally.sums()
        histograms = self._tally.histograms
        statistics = {
            "samples": sums["samples"],
            "images": sums["images"],
            "truncated": self._truncated,
            "bytes": sums["bytes"],
            "tasks": {task: dict(counts) for task, counts in self._tasks.items()},
            "tokens": _distribution(histograms["length"], sums["tokens"]),
            "positions": _distribution(histograms["positions"], sums["positions"]),
            "caps": {str(cap): count for cap, count in histograms["cap"].items() if cap},
            "groups": groups,
            "groups_in_two_splits": divided_groups,
        }
        if self._columns:
            statistics["columns"] = sorted(self._columns)
        return statistics

    def check(self, statistics: Mapping[str, Any], expect: _Expected) -> None:
        """Refuse a dataset that has lost rows, is empty, repeats an id or fails `--expect`."""
        samples = statistics["samples"]
        rejects = sum(statistics["rejects"].values())
        if samples - statistics.get("extra_samples", 0) + rejects != statistics["rows"]:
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
            repeated = ids[repeated_rows(ids)]
            if len(repeated):
                # Not `repeated[0]`: a numpy string loses its trailing zeros.
                first = repeated[:1].tobytes().hex()
                raise DatasetError(f"duplicate ids: more than one sample is {first}")
        check_expected(statistics["tasks"], expect)


def _distribution(histogram: Mapping[int, int], total: int) -> dict[str, int]:
    return percentiles(histogram) | {"total": total} if histogram else {}


def check_expected(tasks: Mapping[str, Mapping[str, int]], expect: _Expected) -> None:
    """Compare the samples, by task and split, with the count that `--expect` has for each task."""
    counts = dict(expect)
    faults = []
    for task, expected in counts.items():
        found = sum(tasks.get(task, {}).values())
        if found != expected:
            faults.append(f"{task} has {found} samples, not {expected}")
    if faults:
        has_unknown_task = any(task not in tasks and count for task, count in counts.items())
        hint = f" (the tasks are {', '.join(sorted(tasks))})" if has_unknown_task else ""
        raise DatasetError(f"--expect is not met: {'; '.join(faults)}{hint}")


class _ExternalSort:
    """Sorts more hashes than fit in memory, through sorted runs in a temporary file."""

    def __init__(self, width: int) -> None:
        self._dtype = np.dtype(f"S{width}")
        self._memory = bytearray()
        # For each run, 257 offsets in the file: where each first byte's hashes begin, and its end.
        self._runs: list[list[int]] = []

    def add(self, hashes: NDArray[Any]) -> None:
        self._memory += hashes.tobytes()
        if len(self._memory) > HELD_BYTES:
            self._write_run()

    def sorted_parts(self) -> Iterator[NDArray[np.bytes_]]:
        """Yield the hashes in order, those with one first byte together. Call it only once."""
        if not self._runs:
            yield np.sort(np.frombuffer(self._memory, self._dtype))
            return
        self._write_run()
        with self._file as file:
            for first_byte in range(256):
                data = bytearray()
                for offsets in self._runs:
                    file.seek(offsets[first_byte])
                    data += file.read(offsets[first_byte + 1] - offsets[first_byte])
                yield np.sort(np.frombuffer(data, self._dtype))

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _write_run(self) -> None:
        hashes = np.sort(np.frombuffer(self._memory, self._dtype))
        self._memory = bytearray()
        width = self._dtype.itemsize
        first_bytes = hashes.view(np.uint8)[::width]
        edges = first_bytes.searchsorted(np.arange(257))
        self._runs.append((self._file.tell() + edges * width).tolist())
        self._file.write(hashes.tobytes())


@dataclass(frozen=True)
class WorkerTiming:
    """The sum of one worker's `UnitTiming`s."""

    worker: str
    rows: int
    seconds: float
    spent: dict[str, float]
    peak_gpu_bytes: int


@dataclass(frozen=True)
class Timings:
    """`timings.json`: what differs between two builds of the same bytes. It may be deleted."""

    workers: tuple[WorkerTiming, ...] = ()
    #: Each source file's etag when its rows were last known to be those that were built.
    stamps: dict[str, str] = field(default_factory=dict)
    commands: tuple[BuildCommand, ...] = ()


def timings_by_worker(markers: Iterable[CompletionMarker]) -> tuple[WorkerTiming, ...]:
    totals: dict[str, WorkerTiming] = {}
    for marker in markers:
        unit = marker.timing
        total = totals.get(unit.worker, WorkerTiming(unit.worker, 0, 0.0, {}, 0))
        totals[unit.worker] = WorkerTiming(
            worker=unit.worker,
            rows=total.rows + marker.rows,
            seconds=total.seconds + unit.seconds,
            spent=dict(Counter(total.spent) + Counter(unit.spent)),
            peak_gpu_bytes=max(total.peak_gpu_bytes, unit.peak_gpu_bytes),
        )
    return tuple(totals[worker] for worker in sorted(totals))


def read_timings(store: Store) -> Timings:
    """A dataset's timings, which are empty if the file is missing or damaged."""
    with unless_damaged():
        data = store.read(TIMINGS_NAME, MAX_MANIFEST_BYTES)
        return from_json(Timings, parse_json(data, TIMINGS_NAME), TIMINGS_NAME)
    return Timings()


def format_report(
    statistics: Mapping[str, Any], model_lines: Sequence[str], workers: Sequence[WorkerTiming] = ()
) -> str:
    """The closing text of a build or a dry run. `model_lines` say what was checked of the model."""
    rejects = statistics["rejects"]
    left_out = statistics.get("left_out", {})
    rows = counted(statistics["rows"] + sum(left_out.values()), "row")
    samples = counted(statistics["samples"], "sample")
    lines = [f"{rows}: {samples} and {counted(sum(rejects.values()), 'reject')}"]
    if left_out:
        lines[0] += f", and {sum(left_out.values()):,} left out"
    if extra := statistics.get("extra_samples"):
        lines.append(f"{extra:,} samples are of their rows' earlier answers (--loss-on each)")
    if statistics["samples"]:
        lines += ["", *_task_table(statistics["tasks"]), "", *_sample_lines(statistics)]
    for split, named in statistics.get("split_by_name", {}).items():
        unnamed = named["count"] - len(named["files"])
        files = ", ".join(named["files"]) + (f" and {unnamed:,} more" if unnamed else "")
        lines.append(printable(f"in {split} by name (--split-of overrides): {files}"))
    if left_out:
        lines += ["", *_cause_table("left out by", left_out)]
    if rejects:
        lines += ["", *_cause_table("rejected for", rejects)]
    lines += ["", *model_lines]
    lines += [f"notice: {notice_line(notice)}" for notice in stored_notices(statistics)]
    if workers:
        lines += ["", *_worker_table(workers)]
    return "\n".join(lines)


def _task_table(tasks: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    totals: Counter[str] = Counter()
    for counts in tasks.values():
        totals.update(counts)
    splits = [split for split in SPLITS if split in totals]
    rows = [["task", *splits, "total"]]
    for name, counts in [*sorted(tasks.items()), ("all", totals)]:
        numbers = [counts.get(split, 0) for split in splits]
        rows.append([name, *(f"{number:,}" for number in numbers), f"{sum(numbers):,}"])
    return table(rows)


def _sample_lines(statistics: Mapping[str, Any]) -> Iterator[str]:
    columns = [*PERCENTILES, "total"]
    rows = [["length", *columns]]
    for name in ("tokens", "positions"):
        rows.append([name, *(f"{statistics[name][column]:,}" for column in columns)])
    yield from table(rows)
    yield ""
    yield f"images: {statistics['images']:,}"
    if caps := sorted(statistics["caps"].items(), key=lambda item: -int(item[0])):
        yield "caps chosen: " + ", ".join(f"{cap} for {count:,}" for cap, count in caps)
    if statistics["truncated"]:
        yield f"truncated: {statistics['truncated']:,}"
    divided = statistics["groups_in_two_splits"]
    yield f"groups: {statistics['groups']:,}, of which {divided:,} are in more than one split"


def _cause_table(heading: str, counts: Mapping[str, int]) -> Iterator[str]:
    commonest_first = sorted(counts, key=lambda cause: (-counts[cause], cause))
    return table([[heading, "rows"], *([cause, f"{counts[cause]:,}"] for cause in commonest_first)])


def _worker_table(workers: Sequence[WorkerTiming]) -> Iterator[str]:
    rows = [["worker", "rows", "rows/s", "peak GPU memory", "limited by"]]
    for timing in workers:
        slowest = _STAGE_NAMES[max(_STAGE_NAMES, key=lambda stage: timing.spent.get(stage, 0))]
        rate = timing.rows / max(timing.seconds, 1e-6)
        memory = format_size(timing.peak_gpu_bytes) if timing.peak_gpu_bytes else "-"
        rows.append([timing.worker, f"{timing.rows:,}", f"{rate:,.1f}", memory, slowest])
    return table(rows)
