"""Everything known about one or more datasets before a byte of any shard is read.

Samples are numbered from 0 through the shards, in the order of the manifests. Plans, selections
and streams all speak in those numbers, as `rows`.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, Table, join_tables
from wds_load.format.spans import Ints
from wds_load.index.compatible import check_list
from wds_load.index.dataset_files import read_manifest, read_table, read_vocabulary
from wds_load.layout.vocabulary import Vocabulary
from wds_load.storage import Location, Store, open_store


class Catalog:
    """Opening one takes two requests a dataset. Ids and the tokenizer are read on first use."""

    def __init__(
        self,
        source: Location | Sequence[Location | Store],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        locations = [source] if isinstance(source, str | os.PathLike) else list(source)
        if not locations:
            raise ValueError("the list of datasets is empty")
        self.options = options
        stores = [open_store(location, options) for location in locations]
        self.datasets = [(store, read_manifest(store)) for store in stores]
        check_list(self.datasets)
        self.manifest = self.datasets[0][1]
        self.shards = [shard for _, manifest in self.datasets for shard in manifest.shards]
        self.shard_stores = [store for store, manifest in self.datasets for _ in manifest.shards]
        tables = [read_table(s, m.counts, COUNT_COLUMNS, m.samples) for s, m in self.datasets]
        self.counts = join_tables(tables, COUNT_COLUMNS)
        self.shard_starts: Ints = np.cumsum([0, *(shard.samples for shard in self.shards)])
        self.tasks = sorted({shard.task for shard in self.shards})
        numbers = {task: number for number, task in enumerate(self.tasks)}
        self.shard_tasks: Ints = np.array([numbers[shard.task] for shard in self.shards], np.int64)

        # Where each member would start if all shards were one archive.
        self._member_starts: Ints = np.zeros(len(self) + 1, np.int64)
        np.cumsum(tar.member_bytes(self.counts.column("size")), out=self._member_starts[1:])
        sizes = np.diff(self._member_starts[self.shard_starts]) + len(tar.END)
        for number, (shard, size) in enumerate(zip(self.shards, sizes.tolist(), strict=True)):
            if size != shard.tar.size:
                raise DatasetError(
                    f"the index and the manifest disagree on {self.describe(number)}"
                )

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def fingerprint(self) -> str:
        """Of the content, so that a dataset may move without losing a loader's place."""
        shards = "".join(shard.tar.sha256 for shard in self.shards)
        return hashlib.sha256(shards.encode()).hexdigest()[:16]

    @cached_property
    def keys(self) -> Table:
        tables = [read_table(s, m.keys, KEY_COLUMNS, m.samples) for s, m in self.datasets]
        return join_tables(tables, KEY_COLUMNS)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(*self.datasets[0])

    def describe(self, shard: int) -> str:
        return self.shard_stores[shard].describe(self.shards[shard].tar.path)

    def shard_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.shard_starts, rows, "right") - 1

    def members(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Each row's shard, and where its member starts and ends in it."""
        shards = self.shard_of(rows)
        base = self._member_starts[self.shard_starts[shards]]
        return shards, self._member_starts[rows] - base, self._member_starts[rows + 1] - base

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


def _id_bytes(sample_id: str) -> bytes:
    """What is not an id becomes 13 bytes, which equal no id."""
    try:
        data = bytes.fromhex(sample_id)
    except (ValueError, TypeError):
        data = b""
    return data if len(data) == 12 else b"?" * 13
