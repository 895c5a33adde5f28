"""The masks, grids, codes and transitions of a batch's images.

The arrays are made with numpy for several batches at once, when the first of those asks. Records
are read raw, so tables that contradict each other give a `ValueError` that names no sample.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wds_load.batch.grids import Placement, mask_of_spans
from wds_load.errors import UsageError
from wds_load.format.batch_arrays import ImageTables
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import CodeSpec
from wds_load.format.sample import IMAGE_COLUMNS, MAX_POSITION_PIXELS
from wds_load.format.spans import DIRECTIONS, INT32, Ints, Transition

#: The fields of a `Batch` that `Visuals.of_batch` gives, in order.
FIELDS = ("generated_sequence_mask", "generated_flat_mask", "image_grid_thw", "transition_spans")
# The `part` of a row of `transition_spans`. The last is not stored.
SOURCE_TOKENS, TARGET_TOKENS, TARGET_CODES, TARGET_GENERATED = range(4)


class Visuals:
    """The `FIELDS` of the batches of one placement."""

    def __init__(self, read_tables: Callable[[], ImageTables], placement: Placement) -> None:
        self._read_tables = read_tables
        self.placement = placement

    def of_batch(self, number: int) -> tuple[NDArray[Any], ...]:
        (cells, codes, grids, spans), edges = self._all_batches
        first_cell, first_code, first_grid, first_span = edges[number]
        end_cell, end_code, end_grid, end_span = edges[number + 1]
        return (
            cells[first_cell:end_cell].reshape(self.placement.shapes[number]),
            codes[first_code:end_code],
            grids[first_grid:end_grid],
            spans[first_span:end_span],
        )

    def image_mask(self, number: int) -> NDArray[np.bool_]:
        """`[rows, length]`: the tokens of all of a batch's images, given and generated."""
        first, end = self.placement.edges[number : number + 2]
        return self._image_cells[first:end].reshape(self.placement.shapes[number])

    @cached_property
    def _images(self) -> "_Images":
        return _Images(self._read_tables(), self.placement)

    @cached_property
    def _image_cells(self) -> NDArray[np.bool_]:
        return mask_of_spans(self._images.starts, self._images.ends, self.placement.edges[-1])

    @cached_property
    def _all_batches(self) -> tuple[tuple[NDArray[Any], ...], list[list[int]]]:
        """The four fields of all batches end to end, and where each batch begins in each."""
        images = self._images
        bounds = self.placement.bounds
        cell_edges = self.placement.edges
        generated = images.generated[images.run_owners]
        cells = mask_of_spans(images.starts[generated], images.ends[generated], cell_edges[-1])
        codes = images.generated.repeat(images.positions)
        spans, span_edges = _transition_spans(images, self.placement)
        edges = [cell_edges, images.sample_codes[bounds], images.edges[bounds], span_edges[bounds]]
        return (cells, codes, images.grids, spans), np.array(edges).T.tolist()


class _Images:
    """All images of a placement's samples, checked as `Sample.images` checks one sample's.

    Sample `s` has the images from `edges[s]` on, and the codes from `sample_codes[s]` on. An
    image's tokens are one or more runs: run `r`, of the image `run_owners[r]`, fills the cells from
    `starts[r]` to `ends[r]`.
    """

    def __init__(self, tables: ImageTables, placement: Placement) -> None:
        self.tables = tables
        table, samples, self.edges = _join_tables(tables.images, IMAGE_COLUMNS)
        starts, generated, rows, cols, merge, patch = table
        self.generated = generated > 0
        self.positions = rows * cols
        side = merge * patch
        _require((self.positions > 0) & (side > 0) & (side <= MAX_POSITION_PIXELS))
        self.grids = np.ones((len(starts), 3), np.int64)
        self.grids[:, 1] = rows * merge
        self.grids[:, 2] = cols * merge

        owners = np.arange(len(starts))
        ends = starts + self.positions
        if any(tables.image_spans):
            owners, starts, ends = self._with_listed_runs(np.array([owners, starts, ends]))
            samples = samples[owners]
            self.positions = np.bincount(owners, ends - starts).astype(np.int64)
        _require((starts <= ends) & (ends <= placement.lengths[samples]))
        first_cells = placement.cells[samples]
        self.run_owners = owners
        self.starts = starts + first_cells
        self.ends = ends + first_cells

        self.code_edges = _edges(self.positions)
        self.sample_codes = self.code_edges[self.edges]
        _require(self.sample_codes[1:] - self.sample_codes[:-1] == tables.positions)

    def generated_before(self, codes: Ints) -> Ints:
        """For each of those rows of the codes, how many rows before it are generated."""
        counts = _edges(self.positions * self.generated)
        return np.interp(codes, self.code_edges, counts).astype(np.int64)

    def _with_listed_runs(self, whole: Ints) -> Ints:
        """`[3, runs]` of image, start and end. An image whose record lists its runs has those."""
        listed, samples, _ = _join_tables(self.tables.image_spans, 3)
        listed[0] += self.edges[samples]
        _require(listed[0] < self.edges[samples + 1])
        runs = np.hstack((np.delete(whole, listed[0], axis=1), listed))
        return runs[:, runs[0].argsort(kind="stable")]


def _transition_spans(images: _Images, placement: Placement) -> tuple[Ints, Ints]:
    """The rows of `Batch.transition_spans`, and where each sample's begin."""
    table, samples, edges = _join_tables(images.tables.transitions, 5)
    _, directions, parts, starts, ends = table
    of_codes = parts == TARGET_CODES
    limits = np.where(of_codes, images.tables.positions[samples], placement.lengths[samples])
    known = (directions < len(DIRECTIONS)) & (parts <= TARGET_CODES)
    _require(known & (starts <= ends) & (ends <= limits))

    # A stored span counts within its sample. Here it counts within its row, or its batch's codes.
    firsts = placement.firsts[samples]
    rows, columns = np.divmod(placement.starts[samples], placement.widths[samples])
    batch_codes = images.sample_codes[firsts]
    table[3:] += np.where(of_codes, images.sample_codes[samples] - batch_codes, columns)

    # Each span of codes is followed by a copy, which counts the generated codes only.
    repeats = 1 + of_codes
    spans = np.vstack((samples - firsts, rows, table)).T.repeat(repeats, 0)
    repeated_edges = _edges(repeats)
    copies = repeated_edges[1:][of_codes] - 1
    origins = batch_codes[of_codes]
    counted = images.generated_before(np.vstack((origins, table[3:, of_codes] + origins)))
    spans[copies, 4] = TARGET_GENERATED
    spans[copies, 5:] = (counted[1:] - counted[0]).T
    return spans, repeated_edges[edges]


def _join_tables(tables: Sequence[bytes], width: int) -> tuple[Ints, Ints, Ints]:
    """All samples' rows as `[width, rows]`, each row's sample, and where each sample's begin."""
    sizes = np.fromiter(map(len, tables), np.int64, len(tables))
    counts, rest = np.divmod(sizes, width * INT32.itemsize)
    values = np.frombuffer(b"".join(tables), INT32)
    _require(rest == 0)
    _require(values >= 0)
    columns = values.reshape(-1, width).T.astype(np.int64, order="C")
    return columns, np.arange(len(tables)).repeat(counts), _edges(counts)


def _edges(counts: Ints) -> Ints:
    edges = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=edges[1:])
    return edges


def _require(valid: NDArray[np.bool_]) -> None:
    if np.count_nonzero(valid) < valid.size:
        raise ValueError("a table is out of range")


def unpack_codes(packed: Tensor, spec: CodeSpec) -> Tensor:
    """Bits as uint8 zeros and ones, indices as int64, floats in their stored type."""
    if spec.type == "bfloat16":
        return packed.view(torch.bfloat16)
    if spec.type != "bits":
        return packed if packed.is_floating_point() else packed.to(torch.int64)
    if packed.is_cpu:
        return torch.from_numpy(spec.unpack(packed.numpy()))
    return unpack_bits(packed, spec.shape[-1])


def unpack_bits(packed: Tensor, width: int) -> Tensor:
    """numpy's `unpackbits`, for any device. The result is contiguous, as numpy's is."""
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=packed.device)
    bits = (packed[..., None] >> shifts).bitwise_and_(1)
    return bits.flatten(-2)[..., :width].contiguous()


def select_events(
    events: Sequence[Transition], seed: int, update: int, limits: Mapping[str, int | None]
) -> list[Transition]:
    """At most `limits[direction]` of one sample's events in each direction, in index order.

    The choice rotates with `update`, so that every event is taken in time.
    """
    chosen = []
    for direction, limit in limits.items():
        if limit is not None and limit < 0:
            raise UsageError(f"max_{direction} is {limit}: it cannot be negative")
        candidates = [event for event in events if event.direction == direction]
        if limit is not None and limit < len(candidates):
            key = f"{seed}\0{candidates[0].sample_id}\0{direction}"
            offset = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "big")
            first = offset + update * limit
            candidates = [candidates[(first + i) % len(candidates)] for i in range(limit)]
        chosen += candidates
    return sorted(chosen, key=lambda event: event.index)
