"""Rows to samples, in order, with every stage running beside the others.

    reader thread    takes batches of rows from the source
    thread pool      renders and tokenises them, and decodes their images    PendingSample
    encoder thread   gathers images into passes, and runs the encoder
    the caller       adds the codes                                          BuiltSample

Which images share a pass depends only on the rows, the units, the patch budget and what is
reused, never on timing. So the same input gives the same bytes on the same hardware.
"""

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np

from wds_build.encoders.protocol import Encoder, Pixels, as_array, is_out_of_memory
from wds_build.pipeline.identity import NO_RECEIPT, Receipt
from wds_build.pipeline.sample_builder import DraftSample, PendingSample, SampleBuilder
from wds_load.errors import DatasetError
from wds_load.format.progress import Reject
from wds_load.format.sample import Sample

T = TypeVar("T")

# Rows with no image must not collect without limit behind a pass that is slow to fill.
_MAX_WAITING_ROWS = 256


@dataclass(frozen=True)
class BuiltSample:
    sample: Sample
    pending: PendingSample

    @property
    def is_extra(self) -> bool:
        """Whether it is of a row's earlier answer. The row's last sample stands for the row."""
        return self.pending.receipt is NO_RECEIPT


@dataclass(frozen=True)
class RejectedRow:
    """A bad row that the build skips. `message` may name local paths, so it is never stored."""

    reject: Reject
    receipt: Receipt
    message: str


@dataclass(frozen=True)
class UnitEnd:
    """Follows a unit's last row. No pass crosses it, so no codes depend on another unit's rows."""

    unit: int
    #: The source file's etag when the unit was begun.
    etag: str


Result = BuiltSample | RejectedRow | UnitEnd
_Prepared = PendingSample | RejectedRow | UnitEnd


class InputRow(Protocol):
    """A row for the pipeline. Both methods run on the pool, and an error ends the build."""

    def draft(self) -> DraftSample | PendingSample | RejectedRow: ...

    def review(
        self, outcome: PendingSample | RejectedRow | Exception
    ) -> PendingSample | RejectedRow:
        """Accept or reject what `SampleBuilder.prepare_all` has made of the row's draft."""


class Stage(StrEnum):
    READING = "reading"
    IMAGES = "images"
    ENCODER = "encoder"
    WRITING = "writing"


class StageClock:
    """Adds up the seconds for which each stage kept the next one waiting. Thread-safe."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._lock = threading.Lock()

    @contextmanager
    def waiting_for(self, stage: Stage) -> Iterator[None]:
        started = time.monotonic()
        yield
        seconds = time.monotonic() - started
        with self._lock:
            self._seconds[stage.value] = self._seconds.get(stage, 0.0) + seconds

    def lap(self) -> dict[str, float]:
        """The seconds by stage since the last lap."""
        with self._lock:
            seconds = self._seconds
            self._seconds = {}
        return seconds


@dataclass(frozen=True)
class _Batch:
    """What the pool made of some rows. An error keeps its place, so the first bad row is named."""

    items: Sequence[_Prepared]
    #: What the row after `items` raised.
    error: BaseException | None = None
    #: The rows that were left for later.
    remaining: Sequence[InputRow] = ()


@dataclass
class _Pass:
    """Images for one call of the encoder, and the items that are complete after that call."""

    images: list[Pixels] = field(default_factory=list)
    patches: int = 0
    completed: list[_Prepared] = field(default_factory=list)


class Pipeline:
    """Runs a builder and an encoder over rows. `patch_budget` is the most patches in one pass.

    `reuse` may give a sample's images their codes, and those then never reach the encoder.
    """

    def __init__(
        self,
        builder: SampleBuilder,
        encoder: Encoder | None,
        threads: int,
        patch_budget: int,
        reuse: Callable[[PendingSample], PendingSample],
    ) -> None:
        self._builder = builder
        self._encoder = encoder
        self._reuse = reuse
        self._threads = threads
        self._patch_budget = patch_budget
        self._geometry = builder.model.vision.geometry
        self.clock = StageClock()

    def run(self, steps: Iterable[Sequence[InputRow] | UnitEnd]) -> Generator[Result, None, None]:
        """Take batches of rows and the ends of units, and yield each row's results and each end."""
        threads = self._threads
        with (
            ThreadPoolExecutor(threads, "wds-images") as pool,
            closing(prefetch(self._submit(pool, steps), threads)) as submitted,
            closing(prefetch(self._submit_remaining(pool, submitted), 3 * threads)) as futures,
            closing(prefetch(self._run_passes(self._collect(futures)), 2)) as passes,
        ):
            # A sample's images may lie in several passes.
            codes: deque[bytes] = deque()
            for done, outputs in passes:
                codes.extend(self._codes_by_image(done.images, outputs))
                yield from [self._finish(item, codes) for item in done.completed]

    def _submit(
        self, pool: Executor, steps: Iterable[Sequence[InputRow] | UnitEnd]
    ) -> Iterator[tuple[Future[_Batch], int]]:
        """Each step's future, and its number of rows."""
        for step in steps:
            if isinstance(step, UnitEnd):
                future: Future[_Batch] = Future()
                future.set_result(_Batch([step]))
                yield future, 0
            else:
                yield pool.submit(self._prepare, step), len(step)

    def _submit_remaining(
        self, pool: Executor, submitted: Iterator[tuple[Future[_Batch], int]]
    ) -> Iterator[Future[_Batch]]:
        """Each batch's future, followed by one for each row that the batch has left for later."""
        while True:
            with self.clock.waiting_for(Stage.READING):
                future, rows = next(submitted, (None, 0))
            if future is None:
                return
            yield future
            # A single row leaves none, and waiting for it would keep the pool to one thread.
            if rows > 1:
                for row in future.result().remaining:
                    yield pool.submit(self._prepare, [row])

    def _prepare(self, rows: Sequence[InputRow]) -> _Batch:
        """Prepare rows together, so that one call of the tokenizer serves them all.

        It stops after a row with images. Those are slow and large, so the rows that follow are
        better spread over the pool.
        """
        drafts = []
        failure = None
        try:
            for row in rows:
                item = row.draft()
                drafts.append(item)
                if isinstance(item, DraftSample) and item.has_new_images:
                    break
        except BaseException as error:
            failure = error

        outcomes = self._builder.prepare_all(drafts)
        items: list[_Prepared] = []
        try:
            for row, outcome in zip(rows, outcomes, strict=False):
                reviewed = row.review(outcome)
                if isinstance(reviewed, PendingSample):
                    last = self._reuse(reviewed)
                    items += [*last.earlier, last]
                else:
                    items.append(reviewed)
        except Exception as error:
            failure = error
        # A bad row's traceback refers to this list, and the cycle would keep its images in memory.
        outcomes.clear()
        return _Batch(items, failure, remaining=() if failure else rows[len(drafts) :])

    def _collect(self, futures: Iterable[Future[_Batch]]) -> Iterator[Sequence[_Prepared]]:
        for future in futures:
            with self.clock.waiting_for(Stage.IMAGES):
                batch = future.result()
            yield batch.items
            if batch.error:
                raise batch.error

    def _run_passes(
        self, batches: Iterable[Sequence[_Prepared]]
    ) -> Iterator[tuple[_Pass, list[Any]]]:
        for each in self._group_into_passes(batches):
            yield each, self._encode(each.images) if each.images else []

    def _group_into_passes(self, batches: Iterable[Sequence[_Prepared]]) -> Iterator[_Pass]:
        current = _Pass()
        for items in batches:
            for item in items:
                for image in item.to_encode if isinstance(item, PendingSample) else ():
                    patches = self._patches(image)
                    is_full = current.images and current.patches + patches > self._patch_budget
                    # Sending these on lets the count of waiting rows start at the pass's first
                    # image, wherever the batches begin.
                    only_text_waits = current.completed and not current.images
                    if is_full or only_text_waits:
                        yield current
                        current = _Pass()
                    current.images.append(image)
                    current.patches += patches
                current.completed.append(item)
                if isinstance(item, UnitEnd) or len(current.completed) >= _MAX_WAITING_ROWS:
                    yield current
                    current = _Pass()
            if current.completed and not current.images:
                yield current
                current = _Pass()
        yield current

    def _patches(self, image: Pixels) -> int:
        return image.size // (3 * self._geometry.patch**2)

    def _encode(self, images: list[Pixels]) -> list[Any]:
        """The encoder's outputs: one, or several if the GPU had no room for all the images."""
        assert self._encoder is not None
        try:
            with self.clock.waiting_for(Stage.ENCODER):
                return [self._encoder(images)]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Only outside the handler has the error let go of the failed pass's tensors.
        if len(images) == 1:
            height, width = images[0].shape[:2]
            raise DatasetError(
                f"the GPU ran out of memory on one image of {width}x{height}: free some of its "
                "memory and run the command again, or build with a lower --max-long-edge"
            )
        half = sum(map(self._patches, images)) // 2
        if half < self._patch_budget:
            self._patch_budget = half
            print(f"out of GPU memory: going on with --patch-budget {half}", file=sys.stderr)
        middle = len(images) // 2
        return self._encode(images[:middle]) + self._encode(images[middle:])

    def _codes_by_image(self, images: Sequence[Pixels], outputs: Sequence[Any]) -> list[bytes]:
        """Wait for a pass's outputs, `[positions, ...]` each, and cut them at the images' ends."""
        if not outputs:
            return []
        with self.clock.waiting_for(Stage.ENCODER):
            arrays = [as_array(output) for output in outputs]
        codes = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        positions = [self._patches(image) // self._geometry.merge**2 for image in images]
        edges = accumulate(positions, initial=0)
        return [codes[start:end].tobytes() for start, end in pairwise(edges)]

    def _finish(self, item: _Prepared, codes: deque[bytes]) -> Result:
        if not isinstance(item, PendingSample):
            return item
        item_codes = [codes.popleft() for _ in item.to_encode]
        return BuiltSample(self._builder.finish(item, item_codes), item)


def prefetch(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Iterate on a thread of its own, at most `depth` items ahead. Errors come in their turn.

    Closing the generator ends the thread, once that has made the item that it is working on.
    """
    # An item comes in a tuple. The last entry is an error, or else `None`.
    entries: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    stopped = threading.Event()

    def produce() -> None:
        ending = None
        try:
            for item in items:
                entries.put((item,))
                if stopped.is_set():
                    break
            if isinstance(items, Generator):
                items.close()
        except BaseException as error:
            ending = error
        entries.put(ending)

    threading.Thread(target=produce, name="wds-build", daemon=True).start()
    entry: tuple[T] | BaseException | None = None
    try:
        while isinstance(entry := entries.get(), tuple):
            yield entry[0]
        if entry is not None:
            raise entry
    finally:
        stopped.set()
        while isinstance(entry, tuple):
            entry = entries.get()
