"""Building units: their rows through the pipeline, then their shards, then their markers.

    build_samples   units to a result for each row
    build_shards    those to shards and markers, of which nothing is stored
    Worker.build    stores them in OUT

Each step takes a stream of units, so that the encoder is at work on the next unit while the last
one is stored.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from wds_build.config import CPU_PATCH_BUDGET, GPU_PATCH_BUDGET
from wds_build.encoders import Pixels
from wds_build.notices import NoticeCounter, is_ignored
from wds_build.pipeline.identity import ContentHash
from wds_build.pipeline.pipeline import Pipeline, RejectedRow, Result, Stage, UnitEnd, prefetch
from wds_build.pipeline.sample_builder import DraftSample, PendingSample
from wds_build.readers.cells import Row
from wds_build.rewrite.datasets import BuiltDataset
from wds_build.rows.plugin import FormatFailure
from wds_build.run.devices import choose_workers, load_encoder, peak_gpu_bytes
from wds_build.run.job import ROW_COST, Job, UnitReader
from wds_build.run.reuse import CodeReuse, with_code_keys
from wds_build.run.shards import ClosedShard, ShardWriter, store_unit
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.manifest import Recipe, dump_json
from wds_load.format.progress import (
    BuildPlan,
    CompletionMarker,
    Reject,
    Unit,
    UnitTiming,
    generation_after,
)
from wds_load.storage import FileInfo

# Rows are tokenised together up to this many, and this many bytes of source.
MAX_BATCH_ROWS = 64
_MAX_BATCH_BYTES = 4 << 20
# How many shards may wait to be stored.
_PREFETCHED_SHARDS = 8


class Worker:
    """Builds units on one device. It keeps its encoder and its place in the source between calls.

    `name` is for the report.
    """

    def __init__(self, job: Job, plan: BuildPlan, *, name: str, device: str, threads: int) -> None:
        self._job = job
        self._plan = plan
        self._name = f"{name} on {device}"
        self._device = device
        self._base = BuiltDataset.find(job.out)
        if generation_after(self._base.manifest if self._base else None) != plan.generation:
            raise DatasetError(f"another worker has finished {job.out.url}")
        self._reader = UnitReader(job.source)
        self._pipeline = open_pipeline(job, plan, device, threads)

    def build(
        self,
        numbers: Iterable[int],
        on_row: Callable[[str], None] = lambda fault: None,
        on_unit: Callable[[int], None] = lambda number: None,
    ) -> None:
        """Build the numbered units in order, and skip any that another worker has finished."""
        job = self._job
        plan = self._plan

        def unfinished() -> Iterator[tuple[int, Unit]]:
            for number in numbers:
                if job.out.exists(plan.marker_path(number)):
                    on_unit(number)
                elif job.is_overtaken(self._base):  # and so the markers are deleted
                    raise DatasetError(f"another worker has finished {job.out.url}")
                else:
                    yield number, plan.units[number]

        outputs = build_shards(job, self._pipeline, unfinished(), on_row, self._reader)
        started = time.monotonic()
        with closing(outputs):
            while marker := store_unit(job.out, plan, outputs, job.config.shard_size):
                now = time.monotonic()
                waits = self._pipeline.clock.lap()
                timing = UnitTiming(self._name, now - started, waits, peak_gpu_bytes(self._device))
                marker = replace(marker, fingerprint=plan.fingerprint, timing=timing)
                # Of two workers with one unit the first wins. Cleanup removes the other's shards.
                job.out.compare_and_swap(plan.marker_path(marker.unit), dump_json(marker), None)
                on_unit(marker.unit)
                started = now


def open_pipeline(job: Job, recipe: Recipe, device: str, threads: int) -> Pipeline:
    """The pipeline of a plan, or of a manifest that is repaired, with its encoder on `device`."""
    load = cache(partial(load_encoder, job, device, recipe.settings.get("dtype")))
    reuse = CodeReuse(job, recipe)

    def load_and_encode(images: Sequence[Pixels]) -> Any:
        encoder = load()
        assert encoder is not None
        return encoder(images)

    # Where every image may have its codes already, no weights are loaded until one has none.
    encoder = load_and_encode if job.source.may_give_codes or reuse.lenders else load()
    budget = job.config.patch_budget or (CPU_PATCH_BUDGET if device == "cpu" else GPU_PATCH_BUDGET)
    return Pipeline(job.builder, encoder, threads, budget, reuse)


def trial_pipeline(job: Job) -> Pipeline:
    """A pipeline that loads no encoder, and gives zeros for codes."""
    vision = job.model.vision

    def zeros(images: Sequence[Pixels]) -> Pixels:
        positions = sum(image.size for image in images) // (3 * vision.geometry.step**2)
        return np.zeros((positions, vision.codes.position_bytes), np.uint8)

    # Code keys count towards the size to expect.
    keys = partial(with_code_keys, b"")
    return Pipeline(job.builder, zeros, choose_workers(job.config, 1), CPU_PATCH_BUDGET, keys)


def build_shards(
    job: Job,
    pipeline: Pipeline,
    units: Iterable[tuple[int, Unit]],
    on_row: Callable[[str], None],
    reader: UnitReader | None = None,
) -> Generator[ClosedShard | CompletionMarker, None, None]:
    """Yield each numbered unit's shards and then its marker, which does not list them yet.

    `on_row` is called on another thread, with what is wrong with the row or else an empty string.
    """
    stop = threading.Event()

    def outputs() -> Iterator[ClosedShard | CompletionMarker]:
        with closing(build_samples(job, pipeline, units, reader, stop)) as results:
            for first in results:
                for output in _write_unit(chain([first], results), job.config.shard_size, on_row):
                    with pipeline.clock.waiting_for(Stage.WRITING):
                        yield output

    with closing(prefetch(outputs(), _PREFETCHED_SHARDS)) as prefetched:
        try:
            # Not `yield from`: when closed, that would wait for a whole shard before `stop` is set.
            for output in prefetched:  # noqa: UP028
                yield output
        finally:
            stop.set()


def _write_unit(
    results: Iterator[Result], shard_size: int, on_row: Callable[[str], None]
) -> Iterator[ClosedShard | CompletionMarker]:
    """The shards and the marker of the results up to the next unit's end."""
    writer = ShardWriter(shard_size)
    content = ContentHash()
    notices = NoticeCounter()
    rejects: list[Reject] = []
    extra_samples = 0
    for result in results:
        if isinstance(result, UnitEnd):
            yield from writer.finish()
            yield CompletionMarker(
                unit=result.unit,
                fingerprint="",
                shards=(),
                rejects=tuple(rejects),
                content=content.hex(),
                stamp=result.etag,
                notices=notices.counts(),
                extra_samples=extra_samples,
            )
            return
        if isinstance(result, RejectedRow):
            rejects.append(result.reject)
            content.add(*result.receipt)
            on_row(result.message)
            continue
        if result.is_extra:
            extra_samples += 1
        else:
            pending = result.pending
            content.add(*pending.receipt)
            if pending.notices:
                origin = pending.origin
                notices.add(notice.at(origin.file, origin.row) for notice in pending.notices)
            on_row("")
        yield from writer.add(result.sample)


def build_samples(
    job: Job,
    pipeline: Pipeline,
    units: Iterable[tuple[int, Unit]],
    reader: UnitReader | None = None,
    stop: threading.Event | None = None,
) -> Generator[Result, None, None]:
    """Yield a result for each row of the numbered units, and after each unit its end.

    Once `stop` is set no more rows are read, and a unit that is cut short gets no end.
    """
    unit_reader = reader or UnitReader(job.source)

    def steps() -> Iterator[list[_SourceRow] | UnitEnd]:
        for unit_number, unit in units:
            etag = job.source.etag(unit.file)
            file = unit_reader.files[unit.file]
            rows = (_SourceRow(job, file, number, row) for number, row in unit_reader.rows(unit))
            batch_rows = _batch_rows(unit)
            while batch := list(islice(rows, batch_rows)):
                if stop and stop.is_set():
                    return
                yield batch
            yield UnitEnd(unit_number, etag)

    return pipeline.run(steps())


def _batch_rows(unit: Unit) -> int:
    row_bytes = max(1, unit.cost // unit.rows - ROW_COST)
    return max(1, min(MAX_BATCH_ROWS, _MAX_BATCH_BYTES // row_bytes))


@dataclass(slots=True)
class _SourceRow:
    """A row on its way through the pipeline. Here the options decide what a bad row leads to."""

    job: Job
    file: FileInfo
    number: int
    row: Row | BadRow

    def draft(self) -> DraftSample | PendingSample | RejectedRow:
        job = self.job
        if isinstance(self.row, BadRow):
            return self._reject(self.row)
        try:
            return job.source.draft(
                self.file, self.number, self.row, job.config.splits, job.builder
            )
        except Exception as error:
            return self._reject(error)

    def review(
        self, outcome: PendingSample | RejectedRow | Exception
    ) -> PendingSample | RejectedRow:
        if isinstance(outcome, Exception):
            return self._reject(outcome)
        if isinstance(outcome, RejectedRow) or not outcome.notices:
            return outcome
        config = self.job.config
        notices = [each for each in outcome.notices if not is_ignored(each.kind, config.ignore)]
        if notices and config.strict:
            cause = f"--strict refuses its notice, {notices[0].kind}: {notices[0].remedy}"
            return self._reject(BadRow(cause, "notice under --strict"))
        return replace(outcome, notices=tuple(dict.fromkeys(notices)))

    def _reject(self, error: Exception) -> RejectedRow:
        """Skip a bad row if the options allow it. Otherwise, and for any other error, raise."""
        path, number = self.job.source.provenance(self.file, self.number, self.row)
        where = f"{path}, row {number}"
        if isinstance(error, FormatFailure):
            raise DatasetError(f"{where}: {error}") from error.__cause__
        if isinstance(error, MemoryError):
            raise DatasetError(
                f"the machine ran out of memory at {where}: "
                "run the command again with fewer --workers, or with more memory"
            ) from None
        if not isinstance(error, BadRow):
            raise error
        message = f"{where}: {error}. {error.detail}" if error.detail else f"{where}: {error}"
        if self.job.config.on_error == "stop":
            raise DatasetError(
                f"{message}\n"
                "To list bad rows and go on, add --on-error skip. To see them all first, --dry-run."
            ) from None
        reject = Reject(path, number, str(error), error.kind)
        receipt = self.job.source.receipt(self.file, self.number, self.row)
        return RejectedRow(reject, receipt, message)
