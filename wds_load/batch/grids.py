"""Where in its batch each sample goes, and the tokens, labels and mask that follow.

This runs for every step, so all the batches of a bundle are filled together, as one line of cells.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from wds_load.format.bundle import Bundle
from wds_load.format.sample import IGNORE_INDEX
from wds_load.format.spans import Ints
from wds_load.sampling.limits import Limits


class Placement:
    """Batch `b` has `shapes[b]`, the samples from `bounds[b]` on and the cells from `edges[b]` on.

    For each sample, `firsts` is the first sample of its batch and `widths` that batch's width. It
    begins at `starts` among its batch's cells, and at `cells` among those of all batches.
    """

    def __init__(
        self,
        bounds: Sequence[int],
        lengths: Ints,
        shapes: Sequence[tuple[int, int]],
        packed: bool,
        pad_left: bool = False,
    ) -> None:
        self.bounds, self.lengths, self.shapes = np.array(bounds), lengths, shapes
        self.packed, counts = packed, self.bounds[1:] - self.bounds[:-1]
        self.edges = [0, *accumulate(rows * width for rows, width in shapes)]
        self.firsts = self.bounds[:-1].repeat(counts)
        self.widths = np.array([width for _, width in shapes]).repeat(counts)
        if packed:
            before = lengths.cumsum() - lengths
            self.starts = before - before[self.firsts]
        else:
            self.starts = (np.arange(len(lengths)) - self.firsts) * self.widths
            if pad_left:
                self.starts += self.widths - lengths
        self.cells = self.starts + np.array(self.edges[:-1]).repeat(counts)


def needed_widths(bundle: Bundle, limits: Limits) -> Ints:
    """The width of each batch, before it is padded to a fixed shape."""
    combine = np.add if limits.pack else np.maximum
    return np.asarray(combine.reduceat(bundle.lengths, bundle.bounds[:-1]))


def token_cells(bundle: Bundle, placement: Placement) -> NDArray[np.int32]:
    """The ids, the labels and the mask, as `[3, cells]`. A damaged record gives a `ValueError`."""
    spans, counts = bundle.loss_spans.astype(np.int64), bundle.span_counts
    starts, count = placement.cells, placement.edges[-1]
    if np.count_nonzero(spans[:, 1] > bundle.lengths.repeat(counts)):
        raise ValueError("a loss span leaves its sample")
    if placement.packed:
        # The token before a packed sample's first belongs to another.
        spans[:, 0] = np.maximum(spans[:, 0], np.minimum(spans[:, 1], 1))
    spans += starts.repeat(counts)[:, None]
    held = within(starts, starts + bundle.lengths, count)
    ids, labels, mask = cells = np.empty((3, count), np.int32)
    ids.fill(np.int32(bundle.pad_id))
    ids[held] = bundle.tokens
    labels.fill(IGNORE_INDEX)
    np.copyto(labels, ids, where=within(spans[:, 0], spans[:, 1], count))
    mask[:] = held
    return cells


def within(starts: Ints, ends: Ints, count: int) -> NDArray[np.bool_]:
    """True in those spans. Any that are out of order give a `ValueError`."""
    edges = np.empty(2 * len(starts) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, starts, ends, count
    inside = np.zeros(len(edges) - 1, np.bool_)
    inside[1::2] = True
    return inside.repeat(edges[1:] - edges[:-1])
