"""What batches say of their images: the masks, the grids and the transitions' spans.

They are made with numpy for all the batches of a bundle at once, when the first of those asks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.batch.grids import Placement, within
from wds_load.format.bundle import Tables
from wds_load.format.lazy import cached_property
from wds_load.format.sample import IMAGE_COLUMNS, MAX_POSITION_PIXELS
from wds_load.format.spans import DIRECTIONS, INT32, Ints

#: What `Visuals.of_batch` gives, in order.
FIELDS = ("generated_sequence_mask", "generated_flat_mask", "image_grid_thw", "transition_spans")
# The `part` of a row of `transition_spans`. The last is not stored.
SOURCE_TOKENS, TARGET_TOKENS, TARGET_CODES, TARGET_GENERATED = range(4)


class Visuals:
    """Tables that contradict each other give a `ValueError`, which does not say whose they are."""

    def __init__(self, read_tables: Callable[[], Tables], placement: Placement) -> None:
        self._read_tables, self.placement = read_tables, placement

    def of_batch(self, number: int) -> tuple[NDArray[Any], ...]:
        cells, codes, grids, spans, edges = self._whole
        (cell, code, grid, span), (last_cell, last_code, last_grid, last_span) = edges[
            number : number + 2
        ]
        return (
            cells[cell:last_cell].reshape(self.placement.shapes[number]),
            codes[code:last_code],
            grids[grid:last_grid],
            spans[span:last_span],
        )

    def image_mask(self, number: int) -> NDArray[np.bool_]:
        """The tokens of all of a batch's images, given and generated."""
        first, last = self.placement.edges[number : number + 2]
        return self._image_cells[first:last].reshape(self.placement.shapes[number])

    @cached_property
    def _images(self) -> "_Images":
        return _Images(self._read_tables(), self.placement)

    @cached_property
    def _image_cells(self) -> NDArray[np.bool_]:
        return within(self._images.starts, self._images.ends, self.placement.edges[-1])

    @cached_property
    def _whole(self) -> tuple[Any, Any, Ints, Ints, list[list[int]]]:
        """The four fields of all batches end to end, and where in each of them a batch begins."""
        images, placement = self._images, self.placement
        drawn = images.generated[images.run_owners]
        cells = within(images.starts[drawn], images.ends[drawn], placement.edges[-1])
        codes = images.generated.repeat(images.positions)
        spans, span_edges = _transition_spans(images, placement)
        bounds = placement.bounds
        edges = placement.edges, images.sample_codes[bounds], images.edges[bounds]
        return cells, codes, images.grids, spans, np.array([*edges, span_edges[bounds]]).T.tolist()


class _Images:
    """All images of a bundle, checked as `Sample.images` checks one sample's.

    Sample `s` has the images from `edges[s]` on, and the codes from `sample_codes[s]` on. Run `r`,
    of the image `run_owners[r]`, fills the cells from `starts[r]` to `ends[r]`.
    """

    def __init__(self, tables: Tables, placement: Placement) -> None:
        self.tables = tables
        table, samples, self.edges = _rows(tables.images, IMAGE_COLUMNS)
        starts, generated, rows, cols, merge, patch = table
        self.generated, self.positions, side = generated > 0, rows * cols, merge * patch
        _require((self.positions > 0) & (side > 0) & (side <= MAX_POSITION_PIXELS))
        self.grids = np.ones((len(starts), 3), np.int64)
        self.grids[:, 1], self.grids[:, 2] = rows * merge, cols * merge

        owners, ends = np.arange(len(starts)), starts + self.positions
        if any(tables.image_spans):
            (numbers, *listed), own, _ = _rows(tables.image_spans, 3)
            numbers += self.edges[own]
            _require(numbers < self.edges[own + 1])
            runs = np.hstack((np.delete([owners, starts, ends], numbers, 1), [numbers, *listed]))
            owners, starts, ends = runs[:, runs[0].argsort(kind="stable")]
            samples = samples[owners]
            self.positions = np.bincount(owners, ends - starts).astype(np.int64)
        _require((starts <= ends) & (ends <= placement.lengths[samples]))
        cells = placement.cells[samples]
        self.run_owners, self.starts, self.ends = owners, starts + cells, ends + cells

        self.code_edges = _edges(self.positions)
        self.sample_codes = self.code_edges[self.edges]
        _require(self.sample_codes[1:] - self.sample_codes[:-1] == tables.positions)

    def generated_before(self, codes: Ints) -> Ints:
        """For each of those rows of the bundle's codes, how many before it are generated."""
        counts = _edges(self.positions * self.generated)
        return np.interp(codes, self.code_edges, counts).astype(np.int64)


def _transition_spans(images: _Images, placement: Placement) -> tuple[Ints, Ints]:
    """The rows of `Batch.transition_spans`, and where each sample's begin."""
    table, samples, edges = _rows(images.tables.transitions, 5)
    _, directions, parts, starts, ends = table
    of_codes = parts == TARGET_CODES
    limits = np.where(of_codes, images.tables.positions[samples], placement.lengths[samples])
    known = (directions < len(DIRECTIONS)) & (parts <= TARGET_CODES)
    _require(known & (starts <= ends) & (ends <= limits))

    firsts = placement.firsts[samples]
    rows, columns = np.divmod(placement.starts[samples], placement.widths[samples])
    batch_codes = images.sample_codes[firsts]
    table[3:] += np.where(of_codes, images.sample_codes[samples] - batch_codes, columns)
    spans = np.vstack((samples - firsts, rows, table)).T.repeat(1 + of_codes, 0)

    # Each span of codes is followed by its copy, which now comes to count generated codes only.
    moved = _edges(1 + of_codes)
    copies, zero = moved[1:][of_codes] - 1, batch_codes[of_codes]
    counted = images.generated_before(np.vstack((zero, table[3:, of_codes] + zero)))
    spans[copies, 4], spans[copies, 5:] = TARGET_GENERATED, (counted[1:] - counted[0]).T
    return spans, moved[edges]


def _rows(tables: Sequence[bytes], width: int) -> tuple[Ints, Ints, Ints]:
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


def _require(sound: NDArray[np.bool_]) -> None:
    if np.count_nonzero(sound) < sound.size:
        raise ValueError("a table is out of range")
