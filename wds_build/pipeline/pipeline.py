"""Rows to samples, in order, with every stage overlapping the others.

    reader thread -> image workers -> encoder thread -> the caller, who packs

Which images share a pass depends on the rows, the boundaries and the budget alone, never on
timing, so the same input gives the same bytes on the same hardware.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from wds_build.encoders.protocol import Encoder, Pixels, finished
from wds_build.pipeline.ahead import ahead
from wds_build.pipeline.batching import Failure, draft_together
from wds_build.pipeline.draft import Draft, Drafter
from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.layout.runs import Tokenising


class Boundary:
    """A marker that no encoder pass crosses, so later codes do not depend on earlier rows."""


T = TypeVar("T")
B = TypeVar("B", bound=Boundary)

# Rows with no image must not pile up behind a pass that is slow to fill.
_MAX_WAITING = 256


class StageClock:
    """Seconds for which each stage kept the next one waiting."""

    def __init__(self) -> None:
        self._spent: dict[str, float] = {}
        self._lock = threading.Lock()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        with self._lock:
            self._spent[stage] = self._spent.get(stage, 0.0) + time.monotonic() - started

    def lap(self) -> dict[str, float]:
        with self._lock:
            spent, self._spent = self._spent, {}
        return spent


@dataclass(frozen=True)
class BuiltSample:
    sample: Sample
    draft: Draft


@dataclass(frozen=True)
class _Pass:
    """The codes of some images, in one array or more, and what is complete once those are in."""

    codes: list[Any]
    positions: list[int]
    complete: list[Any]


class Pipeline:
    def __init__(
        self, drafter: Drafter, encoder: Encoder | None, workers: int, patch_budget: int
    ) -> None:
        self._drafter, self._encoder = drafter, encoder
        self._workers, self._budget = workers, patch_budget
        self._geometry = drafter.model.vision.geometry
        self.clock = StageClock()

    def run(
        self, steps: Iterable[Sequence[Tokenising[Draft | T]] | B]
    ) -> Generator[BuiltSample | T | B, None, None]:
        """Draft each batch of rows on a worker, and yield samples.

        Other items pass through in order.
        """
        with ThreadPoolExecutor(self._workers, "wds-images") as pool:
            batches = (
                (s, [s] if isinstance(s, Boundary) else self._submit(pool, s)) for s in steps
            )
            with (
                closing(ahead(batches, self._workers)) as begun,
                closing(ahead(self._with_the_rest(pool, begun), 3 * self._workers)) as submitted,
                closing(ahead(self._passes(self._results(submitted)), 2)) as passes,
            ):
                codes: deque[bytes] = deque()
                for done in passes:
                    codes.extend(self._split(done))
                    yield from [self._finish(item, codes) for item in done.complete]

    def _submit(self, pool: ThreadPoolExecutor, rows: Sequence[Any]) -> Future[list[Any]]:
        return pool.submit(draft_together, rows, self._drafter.model.vocabulary)

    def _with_the_rest(self, pool: ThreadPoolExecutor, begun: Iterator[Any]) -> Iterator[Any]:
        """Each batch's results or their future, and then a future for each row that it left."""
        while True:
            with self.clock.timing("reading"):
                rows, made = next(begun, ((), None))
            if made is None:
                return
            yield made
            if isinstance(made, Future) and len(rows) > 1:
                yield from (self._submit(pool, [row]) for row in rows[len(made.result()) :])

    def _results(self, submitted: Iterator[Any]) -> Iterator[list[Any]]:
        for made in submitted:
            with self.clock.timing("images"):
                results = made.result() if isinstance(made, Future) else made
            for place, result in enumerate(results):
                if isinstance(result, Failure):
                    yield results[:place]
                    raise result.error
            yield results

    def _finish(self, item: Any, codes: deque[bytes]) -> Any:
        if not isinstance(item, Draft):
            return item
        own = [codes.popleft() for _ in item.to_encode]
        return BuiltSample(self._drafter.finish(item, own), item)

    def _passes(self, batches: Iterable[list[Any]]) -> Iterator[_Pass]:
        images: list[Pixels] = []
        complete: list[Any] = []
        patches = 0

        def flush() -> _Pass:
            nonlocal images, complete, patches
            positions = [self._patches(image) // self._geometry.merge**2 for image in images]
            done = _Pass(self._encode(images) if images else [], positions, complete)
            images, complete, patches = [], [], 0
            return done

        for items in batches:
            for item in items:
                for image in item.to_encode if isinstance(item, Draft) else ():
                    is_full = patches + self._patches(image) > self._budget
                    if is_full if images else complete:
                        yield flush()
                    images.append(image)
                    patches += self._patches(image)
                complete.append(item)
                if isinstance(item, Boundary) or len(complete) >= _MAX_WAITING:
                    yield flush()
            if complete and not images:
                yield flush()
        yield flush()

    def _patches(self, image: Pixels) -> int:
        return image.size // (3 * self._geometry.patch**2)

    def _encode(self, images: list[Pixels]) -> list[Any]:
        assert self._encoder is not None
        try:
            with self.clock.timing("encoder"):
                return [self._encoder(images)]
        except RuntimeError as error:
            # An encoder that has not imported torch cannot have raised torch's error.
            torch = sys.modules.get("torch")
            if torch is None or not isinstance(error, torch.OutOfMemoryError):
                raise
        # Only here has the error let go of the failed pass's tensors.
        if len(images) == 1:
            height, width = images[0].shape[:2]
            raise DatasetError(
                f"the GPU ran out of memory on one image of {width}x{height}: free some of its "
                "memory and run the command again, or build with a lower --max-long-edge"
            )
        if (half := sum(map(self._patches, images)) // 2) < self._budget:
            self._budget = half
            print(f"out of GPU memory: going on with --patch-budget {half}", file=sys.stderr)
        middle = len(images) // 2
        return self._encode(images[:middle]) + self._encode(images[middle:])

    def _split(self, done: _Pass) -> list[bytes]:
        if not done.codes:
            return []
        with self.clock.timing("encoder"):
            arrays = [finished(codes) for codes in done.codes]
        codes = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return [codes[a:b].tobytes() for a, b in pairwise(accumulate(done.positions, initial=0))]
