"""Where each sample lies in its batch, and the ids, labels, mask and positions that follow.

This runs for every step, so several batches are placed together. A *cell* is one place for a token,
and the cells of those batches lie end to end, each batch row by row.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from itertools import accumulate, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format.batch_arrays import BatchArrays
from wds_load.format.manifest import Geometry
from wds_load.format.sample import IGNORE_INDEX, Sample
from wds_load.format.spans import INT32, Ints
from wds_load.sampling.batching import Limits

_INT64 = np.dtype(np.int64)
# Batches that are filled ahead take 9 bytes a cell until the last of them is made.
MOST_CELLS_AHEAD = 3 << 19

#: Ids, labels and mask, of one shape.
Grids = tuple[Ints, Ints, Ints]
_NarrowGrids = tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.bool_]]


class Placement:
    """The cells of each sample, for several batches at once.

    Batch `b` has the shape `shapes[b]`, the samples `bounds[b]` to `bounds[b + 1]`, and the cells
    `edges[b]` to `edges[b + 1]`. The other arrays have a value for each sample.
    """

    def __init__(
        self,
        bounds: Sequence[int],
        lengths: Ints,
        shapes: Sequence[tuple[int, int]],
        packed: bool,
        pad_left: bool = False,
    ) -> None:
        self.bounds = np.array(bounds)
        self.lengths = lengths
        self.shapes = shapes
        self.packed = packed
        self.edges = [0, *accumulate(rows * width for rows, width in shapes)]
        batch_sizes = self.bounds[1:] - self.bounds[:-1]
        #: The first sample of its batch, and that batch's width.
        self.firsts = self.bounds[:-1].repeat(batch_sizes)
        self.widths = np.array([width for _, width in shapes]).repeat(batch_sizes)
        if packed:
            tokens_before = lengths.cumsum() - lengths
            starts = tokens_before - tokens_before[self.firsts]
        else:
            rows = np.arange(len(lengths)) - self.firsts
            starts = rows * self.widths
            if pad_left:
                starts += self.widths - lengths
        #: Its first cell, counted within its batch and over all batches.
        self.starts = starts
        self.cells = starts + np.array(self.edges[:-1]).repeat(batch_sizes)


def needed_widths(arrays: BatchArrays, limits: Limits) -> Ints:
    """The width of each batch, before it is padded to a fixed shape."""
    combine = np.add if limits.pack else np.maximum
    return np.asarray(combine.reduceat(arrays.lengths, arrays.bounds[:-1]))


def token_grids(
    arrays: BatchArrays, placement: Placement, thread: Executor | None = None
) -> Iterator[Grids]:
    """Each batch's grids, which a `thread` begins now. A damaged record gives a `ValueError`."""
    loss_spans = _loss_spans(arrays, placement)
    if thread is None or placement.edges[-1] > MOST_CELLS_AHEAD:
        return _fill_one_by_one(arrays, placement, loss_spans)
    return _by_batch(_fill_ahead(arrays, placement, loss_spans, thread), placement)


def _fill_ahead(
    arrays: BatchArrays, placement: Placement, loss_spans: Ints, thread: Executor
) -> Future[_NarrowGrids]:
    """All the batches' grids, flat and end to end.

    The thread takes the GIL from the loop after each call to numpy, so it makes few and long ones.
    """
    first_byte = arrays.token_starts[0]
    stored_starts = (arrays.token_starts - first_byte) // INT32.itemsize
    stored_ends = stored_starts + arrays.lengths
    stored = np.ndarray(stored_ends[-1], INT32, arrays.data[first_byte:])
    is_token = mask_of_spans(stored_starts, stored_ends, len(stored))
    count = placement.edges[-1]
    has_token = mask_of_spans(placement.cells, placement.cells + arrays.lengths, count)
    loss_starts, loss_ends = loss_spans + placement.cells.repeat(arrays.span_counts)
    has_loss = mask_of_spans(loss_starts, loss_ends, count)

    def fill() -> _NarrowGrids:
        ids = np.full(count, arrays.pad_id, INT32)
        ids[has_token] = stored[is_token]
        labels = np.full(count, IGNORE_INDEX, INT32)
        np.copyto(labels, ids, where=has_loss)
        return ids, labels, has_token

    return thread.submit(fill)


def _by_batch(filled: Future[_NarrowGrids], placement: Placement) -> Iterator[Grids]:
    """Each gets memory of its own, so a tensor that is kept or saved holds no other batch."""
    ids, labels, mask = filled.result()
    for shape, (start, end) in zip(placement.shapes, pairwise(placement.edges), strict=True):
        own = slice(start, end)
        yield (
            ids[own].reshape(shape).astype(_INT64),
            labels[own].reshape(shape).astype(_INT64),
            mask[own].reshape(shape).astype(_INT64),
        )


def _fill_one_by_one(
    arrays: BatchArrays, placement: Placement, loss_spans: Ints
) -> Iterator[Grids]:
    """A batch is filled on its own, so that it stays in a core's cache.

    Samples and loss spans are copied as bytes, which takes less time than a call to numpy.
    """
    in_batch = loss_spans + placement.starts.repeat(arrays.span_counts)
    loss_bytes = zip(*(in_batch * _INT64.itemsize).tolist(), strict=True)
    span_counts = np.add.reduceat(arrays.span_counts, placement.bounds[:-1]).tolist()
    sizes = arrays.lengths * INT32.itemsize
    copies = np.array([arrays.token_starts, placement.starts * INT32.itemsize, sizes])
    token_bytes = zip(*copies.tolist(), strict=True)
    sample_counts = np.diff(placement.bounds).tolist()
    data = arrays.data
    pad = bytearray(np.array(arrays.pad_id, INT32).tobytes())
    edges = placement.edges
    has_token = mask_of_spans(placement.cells, placement.cells + arrays.lengths, edges[-1])

    for number, shape in enumerate(placement.shapes):
        mask = has_token[edges[number] : edges[number + 1]].reshape(shape).astype(_INT64)
        padded = memoryview(pad * mask.size)
        for source, target, size in islice(token_bytes, sample_counts[number]):
            padded[target : target + size] = data[source : source + size]
        ids = np.ndarray(shape, INT32, padded).astype(_INT64)
        labels = np.empty(shape, _INT64)
        labels.fill(IGNORE_INDEX)
        if mask.size:
            id_bytes, label_bytes = ids.data.cast("B"), labels.data.cast("B")
            for start, end in islice(loss_bytes, span_counts[number]):
                label_bytes[start:end] = id_bytes[start:end]
        yield ids, labels, mask


def _loss_spans(arrays: BatchArrays, placement: Placement) -> Ints:
    """`[2, spans]`: where each loss span starts and ends, counted within its sample."""
    spans = arrays.loss_spans.T.astype(np.int64)
    in_all_batches = spans + placement.cells.repeat(arrays.span_counts)
    leaves_sample = spans[1] > arrays.lengths.repeat(arrays.span_counts)
    if leaves_sample.any() or (np.diff(in_all_batches.T.ravel()) < 0).any():
        raise ValueError("a loss span leaves its sample, or is out of order")
    if placement.packed:
        # The token before a packed sample's first belongs to another sample, so it predicts none.
        spans[0] = np.maximum(spans[0], np.minimum(spans[1], 1))
    return spans


def mask_of_spans(starts: Ints, ends: Ints, count: int) -> NDArray[np.bool_]:
    """`[count]`, true within those spans. Spans that are out of order give a `ValueError`."""
    edges = np.empty(2 * len(starts) + 2, np.int64)
    edges[0] = 0
    edges[1:-1:2] = starts
    edges[2:-1:2] = ends
    edges[-1] = count
    inside = np.zeros(len(edges) - 1, np.bool_)
    inside[1::2] = True
    return inside.repeat(edges[1:] - edges[:-1])


def packed_edges(samples: Sequence[Sample], width: int) -> NDArray[np.int32]:
    """Where each sequence of a packed row begins, and then its width. Padding is one more."""
    return np.unique(np.array([0, *accumulate(map(len, samples)), width], np.int32))


def three_axis_positions(sample: Sample, geometry: Geometry | None = None) -> NDArray[np.int64]:
    """Qwen-VL's rotary positions from 0, as `[3, length]`: time, row and column.

    Text advances all three together, and an image spreads over the last two. Only `geometry` knows
    how Qwen2-VL and Qwen2.5-VL count a video's time.
    """
    positions = np.empty((3, len(sample)), np.int64)
    token = 0
    next_position = 0
    for index, times in sorted(_frame_times(sample, geometry).items()):
        image = sample.images[index]
        start = image.span.start
        is_plain_grid = image.positions == image.grid.positions and not image.runs
        follows_an_image = 0 < token == start
        if not is_plain_grid or follows_an_image:
            raise DatasetError(
                f"sample {sample.sample_id} has no three-axis positions: its images are not plain "
                "grids, or it has a video and is in no batch of a Loader or a Mixture"
            )
        first = next_position + start - token
        positions[:, token:start] = np.arange(next_position, first)
        axes = np.meshgrid(times, range(image.grid.rows), range(image.grid.cols), indexing="ij")
        block = np.stack(axes).reshape(3, -1)
        token = start + block.shape[1]
        positions[:, start:token] = block + first
        next_position = first + int(block.max()) + 1
    positions[:, token:] = np.arange(next_position, next_position + len(sample) - token)
    return positions


def _frame_times(sample: Sample, geometry: Geometry | None) -> dict[int, list[int]]:
    """For each run of image tokens, by its first image's index: its frames' positions in time."""
    # These bring the tokenizer's libraries, which a loop that reads no positions does not need.
    from wds_load.layout.disassemble import own_videos
    from wds_load.layout.images import image_rule
    from wds_load.layout.images.processors import ProcessorRule

    runs = {index: [0] for index, image in enumerate(sample.images) if image.positions}
    rule = image_rule(geometry) if geometry else None
    if runs and isinstance(rule, ProcessorRule):
        raise DatasetError(
            f"sample {sample.sample_id} has no three-axis positions, since only its model knows "
            "its images' shapes: take them from transformers_inputs(batch, model=model)"
        )
    if rule is None or rule.video is None:
        return runs
    for frames, clip in own_videos(sample).items():
        if times := rule.video.time_positions(clip):
            runs = {index: own for index, own in runs.items() if index not in frames}
            runs[frames.start] = times
    return runs
