"""Rows to samples, in order, with every stage overlapping the others.

    reader thread -> image workers -> encoder thread -> the caller, who packs

Which images share a pass depends on the rows, the boundaries and the budget alone, never on
timing, so the same input gives the same bytes on the same hardware.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from wds_build.encoders.protocol import Encoder, Pixels, finished
from wds_build.samples.ahead import ahead
from wds_build.samples.draft import Draft, Drafter
from wds_load.errors import DatasetError
from wds_load.format.sample import Sample


class Boundary:
    """No pass reaches across one, so what follows gives the same bytes whatever came before."""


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
        self, steps: Iterable[Callable[[], Draft | T] | B]
    ) -> Generator[BuiltSample | T | B, None, None]:
        """Calls each step on an image worker. Drafts become samples; all else keeps its place."""
        with ThreadPoolExecutor(self._workers, "wds-images") as pool:
            futures = (s if isinstance(s, Boundary) else pool.submit(s) for s in steps)
            with (
                closing(ahead(futures, 4 * self._workers)) as submitted,
                closing(ahead(self._passes(self._results(submitted)), 2)) as passes,
            ):
                codes: deque[bytes] = deque()
                for done in passes:
                    codes.extend(self._split(done))
                    for item in done.complete:
                        if isinstance(item, Draft):
                            own = [codes.popleft() for _ in item.to_encode]
                            item = BuiltSample(self._drafter.finish(item, own), item)
                        yield item

    def _results(self, submitted: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.clock.timing("reading"):
                item = next(submitted, None)
            if item is None:
                return
            if isinstance(item, Future):
                with self.clock.timing("images"):
                    item = item.result()
            yield item

    def _passes(self, items: Iterable[Any]) -> Iterator[_Pass]:
        images: list[Pixels] = []
        complete: list[Any] = []
        patches = 0

        def flush() -> _Pass:
            nonlocal images, complete, patches
            positions = [self._patches(image) // self._geometry.merge**2 for image in images]
            done = _Pass(self._encode(images) if images else [], positions, complete)
            images, complete, patches = [], [], 0
            return done

        for item in items:
            for image in item.to_encode if isinstance(item, Draft) else ():
                if images and patches + self._patches(image) > self._budget:
                    yield flush()
                images.append(image)
                patches += self._patches(image)
            complete.append(item)
            if not images or isinstance(item, Boundary) or len(complete) >= _MAX_WAITING:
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
