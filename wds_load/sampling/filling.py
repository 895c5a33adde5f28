"""`fill=True`: an epoch's documents as one stream of tokens, cut into full rows.

The documents come through the shuffle buffers as any examples do, and lie end to end. The stream
starts at a random token of the first, and closes in a circle. Each row opens with the last token of
the one before, since nothing predicts a row's first, so every token is a target once. The last rows
run on into the stream's start, where they have no loss. Rows are then shuffled within each buffer.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from wds_load.format.spans import Ints
from wds_load.format.tables import concatenated_ranges
from wds_load.index.catalog import Catalog
from wds_load.sampling.batching import BatchList, Limits
from wds_load.sampling.shuffle import Planner
from wds_load.views.view import Examples, Pieces


def row_lengths(limits: Limits, window: int) -> list[int]:
    """The lengths of a batch's rows. When packed they lie end to end, and add up to the budget."""
    tokens = min(limits.token_budget or math.inf, window * (limits.batch_size or math.inf))
    if not limits.pack:
        return [window] * int(tokens // window)
    count = math.ceil(tokens / window)
    return [int(tokens + number) // count for number in range(count)]


class Filler:
    """Plans the epochs of one partition, whose examples are whole `documents`."""

    def __init__(self, planner: Planner, catalog: Catalog, documents: Examples) -> None:
        assert documents.fill is not None
        self._documents = documents
        self._fill = documents.fill
        self._planner = planner
        self._limits = planner.settings.limits
        # A packed document cannot see the end token before it, so it is given one of its own.
        self._lead = 1 if self._limits.pack and not catalog.manifest.tokenizer.bos_ids else 0
        self._tokens = catalog.counts.column("tokens", documents.rows) + self._lead
        self._total = int(self._tokens.sum())
        self._strides = np.array(row_lengths(self._limits, self._fill.window)) - 1
        #: The number of batches in every epoch.
        self.count = -(-self._total // int(self._strides.sum()))

    def epoch(self, epoch: int) -> tuple[Examples, BatchList]:
        """That epoch's examples, which are pieces of the documents, and the batches of those."""
        order, buffer_edges, rng = self._planner.buffers(epoch, 0, self._limits)
        buffers = np.repeat(np.arange(len(buffer_edges) - 1), np.diff(buffer_edges))
        order = order[np.lexsort((rng.random(len(order)), buffers))]
        edges = np.append(0, np.cumsum(self._tokens[order]))
        offset = int(rng.random() * edges[1])

        def place_of(positions: Ints) -> Ints:
            """Which document of the stream each lies in, counting on round the circle."""
            laps, within_lap = np.divmod(positions, self._total)
            return np.asarray(laps * len(order) + edges.searchsorted(within_lap, "right") - 1)

        # Row `r` has the stream's tokens from `cuts[r]` to `cuts[r + 1]`, both included.
        cuts = offset + np.append(0, np.cumsum(np.tile(self._strides, self.count)))
        places = place_of(cuts)

        # A batch takes one row of each length, from anywhere in its buffer.
        width = len(self._strides)
        first_places = np.minimum(places[:-1:width], len(order) - 1)
        batch_buffers = buffers[first_places]
        shuffled = [np.lexsort((rng.random(self.count), batch_buffers)) for _ in range(width)]
        rows = (np.stack(shuffled, axis=1) * width + np.arange(width)).ravel()

        # A row has a piece of each document that it touches.
        counts = places[rows + 1] - places[rows] + 1
        laps, in_order = np.divmod(
            concatenated_ranges(places[rows], places[rows + 1] + 1), len(order)
        )
        rows = np.repeat(rows, counts)
        documents = order[in_order]
        origins = laps * self._total + edges[in_order] + self._lead
        starts = np.maximum(cuts[rows] - origins, -self._lead)
        ends = np.minimum(cuts[rows + 1] + 1 - origins, self._tokens[documents] - self._lead)
        loss_ends = np.minimum(ends, offset + self._total + 1 - origins)

        # Examples are numbered in stored order.
        stored = np.argsort(documents, kind="stable")
        joined_into = None if self._limits.pack else rows[stored]
        pieces = Pieces(starts[stored], ends[stored], loss_ends[stored], joined_into)
        sizes = counts.reshape(self.count, width).sum(1)
        last_batches = np.flatnonzero(np.diff(batch_buffers, append=-1))
        batches = BatchList.of_sizes(np.argsort(stored), sizes, np.cumsum(sizes)[last_batches])
        examples = replace(
            self._documents,
            rows=self._documents.rows[documents[stored]],
            lengths=pieces.ends - pieces.starts,
            make=partial(self._fill.make, pieces),
        )
        return examples, batches
