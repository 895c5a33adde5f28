"""Where in its batch each sample goes, and the tokens, labels and mask that follow.

This runs for every step, so all the batches of a bundle are filled together, as one line of cells.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from wds_load.format.bundle import Bundle
from wds_load.format.sample import IGNORE_INDEX
from wds_load.format.spans import Ints
from wds_load.order.limits import Limits

_INT64 = np.dtype(np.int64)


def needed_widths(bundle: Bundle, limits: Limits) -> Ints:
    """The width of each batch, before it is padded to a fixed shape."""
    combine = np.add if limits.pack else np.maximum
    return np.asarray(combine.reduceat(bundle.lengths, bundle.bounds[:-1]))


def token_grids(
    bundle: Bundle, limits: Limits, widths: Ints, sides: int = 1, pad_left: bool = False
) -> Iterator[tuple[Ints, NDArray[np.int64]]]:
    """For each batch, the cells at which its samples start, and `[3, rows, length]`.

    A damaged record gives a `ValueError`, at once.
    """
    bounds, lengths = np.array(bundle.bounds), bundle.lengths
    counts = bounds[1:] - bounds[:-1]
    asked = zip(counts.tolist(), widths.tolist(), strict=True)
    shapes = [limits.shape(count, width, sides) for count, width in asked]
    edges = [0, *accumulate(rows * width for rows, width in shapes)]

    firsts = bounds[:-1].repeat(counts)
    if limits.pack:
        before = lengths.cumsum() - lengths
        starts = before - before[firsts]
    else:
        strides = np.array([width for _, width in shapes]).repeat(counts)
        starts = (np.arange(len(lengths)) - firsts) * strides
        if pad_left:
            starts += strides - lengths
    cells = _fill(bundle, starts + np.array(edges[:-1]).repeat(counts), edges[-1], limits.pack)
    batches = zip(pairwise(bundle.bounds), pairwise(edges), shapes, strict=True)
    return (
        (starts[first:last], cells[:, start:end].astype(_INT64).reshape(3, *shape))
        for (first, last), (start, end), shape in batches
    )


def _fill(bundle: Bundle, starts: Ints, count: int, packed: bool) -> NDArray[np.int32]:
    spans, counts = bundle.loss_spans.astype(np.int64), bundle.span_counts
    if np.count_nonzero(spans[:, 1] > bundle.lengths.repeat(counts)):
        raise ValueError("a loss span leaves its sample")
    if packed:
        # The token before a packed sample's first belongs to another.
        spans[:, 0] = np.maximum(spans[:, 0], np.minimum(spans[:, 1], 1))
    spans += starts.repeat(counts)[:, None]
    held = _within(starts, starts + bundle.lengths, count)
    ids, labels, mask = cells = np.empty((3, count), np.int32)
    ids.fill(np.int32(bundle.pad_id))
    ids[held] = bundle.tokens
    labels.fill(IGNORE_INDEX)
    np.copyto(labels, ids, where=_within(spans[:, 0], spans[:, 1], count))
    mask[:] = held
    return cells


def _within(starts: Ints, ends: Ints, count: int) -> NDArray[np.bool_]:
    """True in those spans. Any that are out of order give a `ValueError`."""
    edges = np.empty(2 * len(starts) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, starts, ends, count
    inside = np.zeros(len(edges) - 1, np.bool_)
    inside[1::2] = True
    return inside.repeat(edges[1:] - edges[:-1])
