"""Everything known about one or more datasets before a byte of any shard is read.

Samples are numbered from 0 through the shards, in the order of the manifests. Plans, selections
and streams all speak in those numbers, as `rows`.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import UsageError
from wds_load.format import tar
from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, Table, join_tables
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import Manifest
from wds_load.format.spans import Ints
from wds_load.index.compatible import check_list
from wds_load.index.counts import Counts, IndexPiece
from wds_load.index.dataset_files import read_manifest, read_table, read_vocabulary
from wds_load.layout.vocabulary import Vocabulary
from wds_load.storage import Location, Store, open_store


class Catalog:
    """Making one reads nothing: counts, ids and the tokenizer are read when first used.

    `pieces` cover the manifests' shards in order. `paths` replace the shards' own.
    """

    def __init__(
        self,
        datasets: Sequence[tuple[Store, Manifest]],
        pieces: Sequence[IndexPiece] | None = None,
        *,
        paths: Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        check_list(datasets)
        self.datasets, self.manifest, self.options = list(datasets), datasets[0][1], options
        self._pieces = pieces or [_gathered(store, manifest) for store, manifest in datasets]
        self.counts = Counts(self._pieces)
        self.shards = [shard for _, manifest in datasets for shard in manifest.shards]
        self.shard_stores = [store for store, manifest in datasets for _ in manifest.shards]
        self.shard_paths = paths or [shard.tar.path for shard in self.shards]
        self.shard_starts: Ints = np.cumsum([0, *(shard.samples for shard in self.shards)])
        self.tasks = sorted({shard.task for shard in self.shards})
        numbers = {task: number for number, task in enumerate(self.tasks)}
        self.shard_tasks: Ints = np.array([numbers[shard.task] for shard in self.shards], np.int64)

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, so that a dataset may move without losing a loader's place."""
        shards = "".join(shard.tar.sha256 for shard in self.shards)
        return hashlib.sha256(shards.encode()).hexdigest()[:16]

    @cached_property
    def keys(self) -> Table:
        """Whole, since a search by id needs every piece."""
        return join_tables([piece.read_keys() for piece in self._pieces], KEY_COLUMNS)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(*self.datasets[0])

    def describe(self, shard: int) -> str:
        return self.shard_stores[shard].describe(self.shard_paths[shard])

    def shard_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.shard_starts, rows, "right") - 1

    def members(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Each row's shard, and where its member starts and ends in it."""
        starts, lengths = self.counts.offsets(rows), self.counts.column("size", rows)
        return self.shard_of(rows), starts, starts + tar.member_bytes(lengths)

    def find(self, sample_ids: Sequence[str]) -> tuple[Ints, Ints]:
        """For each id, its first row and how many rows have it: several datasets may."""
        order, ids = self._ids_in_order
        wanted = np.array([_id_bytes(sample_id) for sample_id in sample_ids], "S13")
        first, last = (np.searchsorted(ids, wanted, side) for side in ("left", "right"))
        return order[np.minimum(first, len(order) - 1)], last - first

    @cached_property
    def _ids_in_order(self) -> tuple[Ints, NDArray[np.bytes_]]:
        ids = self.keys.column("id").view("S12")
        order = np.argsort(ids, kind="stable")
        return order, ids[order].astype("S13")


def open_catalog(
    source: Location | Sequence[Location | Store], options: Mapping[str, Any] | None = None
) -> Catalog:
    """The catalog of one or more finished datasets. It takes one request for each."""
    locations = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not locations:
        raise UsageError("the list of datasets is empty")
    stores = [open_store(location, options) for location in locations]
    return Catalog([(store, read_manifest(store)) for store in stores], options=options)


def _gathered(store: Store, manifest: Manifest) -> IndexPiece:
    counts = partial(read_table, store, manifest.counts, COUNT_COLUMNS, manifest.samples)
    keys = partial(read_table, store, manifest.keys, KEY_COLUMNS, manifest.samples)
    return IndexPiece(store, manifest.shards, counts, keys)


def _id_bytes(sample_id: str) -> bytes:
    """What is not an id becomes 13 bytes, which equal no id."""
    try:
        data = bytes.fromhex(sample_id)
    except (ValueError, TypeError):
        data = b""
    return data if len(data) == 12 else b"?" * 13
