"""Rows to samples, in order, with every stage overlapping the others.

    reader thread -> image workers -> encoder thread -> the caller, who writes

Which images share a pass depends on the rows and the budget alone, never on timing, so the same
input gives the same bytes on the same hardware.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from wds_build.ahead import ahead
from wds_build.draft import Draft, Drafter
from wds_build.vision import Encoder, Pixels
from wds_load.format.sample import Sample

T = TypeVar("T")

# Rows with no image must not pile up behind a pass that is slow to fill.
_MAX_WAITING_DRAFTS = 256


@dataclass(frozen=True)
class _Pass:
    """The codes of some images, and the drafts that are complete once those are in."""

    codes: Any
    positions: list[int]
    drafts: list[Draft]


def make_samples(
    rows: Iterable[T],
    prepare: Callable[[T], Draft],
    drafter: Drafter,
    encoder: Encoder | None,
    *,
    workers: int,
    patch_budget: int,
) -> Iterator[Sample]:
    with (
        ThreadPoolExecutor(workers, "wds-images") as pool,
        closing(ahead((pool.submit(prepare, row) for row in rows), 4 * workers)) as futures,
    ):
        drafts = (future.result() for future in futures)
        with closing(ahead(_passes(drafts, drafter, encoder, patch_budget), 2)) as passes:
            codes: deque[bytes] = deque()
            for done in passes:
                codes.extend(_split(done))
                for draft in done.drafts:
                    yield drafter.finish(draft, [codes.popleft() for _ in draft.to_encode])


def _passes(
    drafts: Iterable[Draft], drafter: Drafter, encoder: Encoder | None, patch_budget: int
) -> Iterator[_Pass]:
    geometry = drafter.model.vision.geometry
    images: list[Pixels] = []
    complete: list[Draft] = []

    def patches(image: Pixels) -> int:
        return image.size // (3 * geometry.patch**2)

    def flush() -> _Pass:
        codes = encoder(images) if encoder and images else None
        done = _Pass(codes, [patches(image) // geometry.merge**2 for image in images], [*complete])
        images.clear()
        complete.clear()
        return done

    for draft in drafts:
        for image in draft.to_encode:
            if images and sum(map(patches, images)) + patches(image) > patch_budget:
                yield flush()
            images.append(image)
        complete.append(draft)
        if not images or len(complete) >= _MAX_WAITING_DRAFTS:
            yield flush()
    yield flush()


def _split(done: _Pass) -> list[bytes]:
    if done.codes is None:
        return []
    codes = done.codes if isinstance(done.codes, np.ndarray) else done.codes.cpu().numpy()
    return [codes[a:b].tobytes() for a, b in pairwise(accumulate(done.positions, initial=0))]
