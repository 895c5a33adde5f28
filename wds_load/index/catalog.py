"""Everything known about one or more datasets before a byte of any shard is read.

Samples are numbered from 0 through the shards, in the order of the manifests. Plans, selections
and streams all speak in those numbers, as `rows`.
"""

import copy
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, UsageError
from wds_load.format import tar
from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, Table, join_tables
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import SPLITS, Manifest
from wds_load.format.shard_list import ShardList
from wds_load.format.spans import Ints
from wds_load.index.compatible import check_list
from wds_load.index.counts import Counts, IndexPiece
from wds_load.index.dataset_files import read_all, read_manifest, read_table, read_vocabulary
from wds_load.layout.vocabulary import Vocabulary
from wds_load.storage import Location, Store, cached, open_store


class Catalog:
    """The shards of some datasets. Their counts, ids and tokenizer are read when first used.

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
        self.shards = ShardList.joined([manifest.shards for _, manifest in datasets])
        self.shard_stores = [s for store, listed in datasets for s in [store] * len(listed.shards)]
        self._paths, self._listed = paths, self.shards.table
        # Rows are listed before any piece is read, so a wrong count must not size an allocation.
        room = self._listed.column("tar_size") // tar.BLOCK
        for shard in np.flatnonzero(self._listed.column("samples") > room).tolist():
            raise DatasetError(f"the manifest gives {self.describe(shard)} more samples than fit")
        self.shard_starts: Ints = np.append(0, self._listed.column("samples").cumsum())
        self.tasks = sorted(self._listed.files)
        numbers = {task: number for number, task in enumerate(self.tasks)}
        by_place = np.array([numbers[task] for task in self._listed.files], np.int64)
        self.shard_tasks: Ints = by_place[self._listed.column("file")]
        #: As places in `SPLITS`.
        self.shard_splits: Ints = self._listed.column("split")
        self.shard_tokens: Ints = self._listed.column("shard_tokens")
        self.pieces = pieces or list(self._gathered())
        #: The first shard of each piece, and the number of shards.
        self.piece_shards: Ints = np.cumsum([0, *(len(piece.shards) for piece in self.pieces)])
        self.piece_starts = self.shard_starts[self.piece_shards]
        self.counts = Counts(self.pieces, self.piece_starts)

    def __len__(self) -> int:
        return len(self.counts)

    def unread(self) -> "Catalog":
        """A copy with no counts read. Those that it reads are freed with it."""
        other = copy.copy(self)
        other.counts = Counts(self.pieces, self.piece_starts)
        return other

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, so that a dataset may move without losing a loader's place."""
        return self.fingerprint_of(np.ones(len(self.shards), np.bool_))

    def fingerprint_of(self, shards: NDArray[np.bool_]) -> str:
        hashes = self._listed.column("tar_sha256")[shards].tobytes().hex()
        if first := {now: was for _, m in self.datasets for now, was in m.repaired.items()}:
            hashes = "".join(first.get(each, each) for each in re.findall(".{64}", hashes))
        return hashlib.sha256(hashes.encode()).hexdigest()[:16]

    @property
    def extent(self) -> tuple[int, ...]:
        """Each dataset's number of shards. Appends only add shards, so it names a past state."""
        return tuple(len(manifest.shards) for _, manifest in self.datasets)

    def shards_within(self, extent: Sequence[int]) -> NDArray[np.bool_]:
        """Which shards the datasets had when that was their extent."""
        sizes = zip(self.extent, extent, strict=True)
        return np.concatenate([np.arange(now) < then for now, then in sizes])

    @cached_property
    def keys(self) -> Table:
        """The keys of all samples, since a search by id needs every piece."""
        return join_tables(read_all(piece.read_keys for piece in self.pieces), KEY_COLUMNS)

    def keys_of(self, rows: Ints) -> Table:
        """The keys of some rows, in the order given. Only the pieces that hold them are read."""
        if "keys" in vars(self) or len(self.pieces) == 1:
            return self.keys.take(rows)
        pieces, places = np.unique(
            self.piece_starts.searchsorted(rows, "right") - 1, return_inverse=True
        )
        tables = read_all(self.pieces[p].read_keys for p in (pieces.tolist() or [0]))
        firsts = np.cumsum([0, *map(len, tables)])[places]
        return join_tables(tables, KEY_COLUMNS).take(
            firsts + rows - self.piece_starts[pieces][places]
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(*self.datasets[0])

    def path(self, shard: int) -> str:
        return self._paths[shard] if self._paths else self.shards[shard].tar.path

    def describe(self, shard: int) -> str:
        return self.shard_stores[shard].describe(self.path(shard))

    def names(self, kind: str, shards: NDArray[np.bool_] | slice = slice(None)) -> list[str]:
        """The splits or the tasks that those shards have, in order."""
        names, numbers = self.labels(kind)
        return sorted(names[number] for number in set(numbers[shards].tolist()))

    def labels(self, kind: str) -> tuple[Sequence[str], Ints]:
        """The names of all splits or tasks, and each shard's place among them."""
        return (SPLITS, self.shard_splits) if kind == "split" else (self.tasks, self.shard_tasks)

    def shard_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.shard_starts, rows, "right") - 1

    def members(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Each row's shard, and where its member starts and ends in it."""
        starts, lengths = self.counts.column("offset", rows), self.counts.column("size", rows)
        return self.shard_of(rows), starts, starts + tar.member_bytes(lengths)

    def find(self, sample_ids: Sequence[str]) -> tuple[Ints, Ints]:
        """For each id, its first row and how many rows have it: several datasets may."""
        order, ids = self._ids_in_order
        wanted = np.array([_id_bytes(sample_id) for sample_id in sample_ids], "S13")
        first, last = (np.searchsorted(ids, wanted, side) for side in ("left", "right"))
        return order[np.minimum(first, len(order) - 1)], last - first

    def rows_with(self, sample_id: str) -> Ints:
        order, ids = self._ids_in_order
        wanted = np.array(_id_bytes(sample_id), "S13")
        return order[ids.searchsorted(wanted) : ids.searchsorted(wanted, "right")]

    def describe_collision(self, sample_id: str, rows: Ints) -> str:
        urls = " and ".join(self.shard_stores[shard].url for shard in self.shard_of(rows[:2]))
        return (
            f"{len(rows)} of the datasets have a sample {sample_id}, such as {urls}. An id comes "
            "from a task, a file's name and a row, so datasets that were built from files of one "
            "name share ids: open one dataset, or merge them with `wds-build A B OUT --new-ids`, "
            "which needs no GPU"
        )

    def _gathered(self) -> Iterator[IndexPiece]:
        first = 0
        for store, manifest in self.datasets:
            for piece, shards in manifest.pieces():
                samples = int(self.shard_starts[first + piece.shards] - self.shard_starts[first])
                counts = partial(read_table, store, piece.counts, COUNT_COLUMNS, samples)
                keys = partial(read_table, store, piece.keys, KEY_COLUMNS, samples)
                yield IndexPiece(store, shards, counts, keys)
                first += piece.shards

    @cached_property
    def _ids_in_order(self) -> tuple[Ints, NDArray[np.bytes_]]:
        ids = self.keys.column("id").view("S12")
        order = np.argsort(ids, kind="stable")
        return order, ids[order].astype("S13")


def open_catalog(
    source: Location | Sequence[Location | Store],
    options: Mapping[str, Any] | None = None,
    cache_dir: Location | None = None,
    cache_bytes: float | None = None,
) -> Catalog:
    """The catalog of one or more finished datasets. It takes one request for each."""
    locations = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not locations:
        raise UsageError("the list of datasets is empty")
    datasets = []
    for store in [open_store(location, options) for location in locations]:
        manifest = read_manifest(store)
        shards = (shard.tar for shard in manifest.shards)
        datasets.append((cached(store, shards, cache_dir, cache_bytes), manifest))
    return Catalog(datasets, options=options)


def _id_bytes(sample_id: str) -> bytes:
    """An id as the index has it: a format's own is hashed, and what is not text matches none."""
    if not isinstance(sample_id, str):
        return b"?" * 13
    if re.fullmatch(r"[0-9a-fA-F]{24}", sample_id):
        return bytes.fromhex(sample_id)
    return hashlib.sha256(sample_id.encode(errors="replace")).digest()[:12]
