"""Everything known about one or more datasets before a byte of any shard is read.

Samples are numbered from 0 through the shards, in the order of the manifests. Selections, samplers
and readers all speak in those numbers, as `rows`.

The index is read in *chunks*. A chunk covers a run of whole shards: it is one of a finished
dataset's pairs of tables, or one shard's sidecar. Only the chunks of the rows asked for are read.
"""

import copy
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, UsageError
from wds_load.format import tar
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import SPLITS, Manifest, Shard
from wds_load.format.record import decode_record
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.format.tables import COUNT_COLUMNS, KEY_COLUMNS, Rows, ShardList, Table, join_tables
from wds_load.index.compatible import check_list
from wds_load.index.dataset_files import (
    read_all,
    read_manifest,
    read_sidecar,
    read_table,
    read_vocabulary,
)
from wds_load.index.ids import IdLookup, bound_ids, keys_in, parse_ids
from wds_load.storage import Location, Store, cached, open_store

if TYPE_CHECKING:
    from wds_load.layout.vocabulary import Vocabulary

_LOADED_COLUMNS = (*COUNT_COLUMNS, "offset")


@dataclass(frozen=True)
class ChunkReader:
    """The shards of one chunk of the index, and functions that read its two tables."""

    store: Store
    shards: Sequence[Shard]
    read_counts: Callable[[], Table]
    read_keys: Callable[[], Table]
    #: Where a shard starts in its file: not at 0 in an unfinished build's pack file.
    shard_offset: int = 0

    def read_with_offsets(self) -> Table:
        """Its counts, and as `offset` the byte at which each sample's member starts in its file."""
        counts = self.read_counts()
        member_bytes = tar.member_bytes(counts.column("size"))
        offsets = np.empty_like(member_bytes)
        first = 0
        for shard in self.shards:
            own = slice(first, first + shard.samples)
            ends = member_bytes[own].cumsum()
            if ends[-1] + len(tar.END) != shard.tar.size:
                name = self.store.describe(shard.tar.path)
                raise DatasetError(f"the index and the manifest disagree on {name}")
            offsets[own] = ends - member_bytes[own]
            first += shard.samples
        offsets += self.shard_offset
        return Table({**counts.stored, "offset": offsets.astype(np.min_scalar_type(offsets.max()))})


class ChunkRows(NamedTuple):
    """Some of a catalog's `rows`, which are the `table_rows` of one table of one chunk."""

    rows: Ints
    table: Table
    table_rows: Ints

    def column(self, name: str) -> Ints:
        return self.table.column(name, self.table_rows)

    def kept_values(self, name: str) -> list[Any]:
        values = self.table.kept_values(name)
        return [values[row] for row in self.table_rows.tolist()]


class _Loaded(NamedTuple):
    """The chunks that have been read so far, joined into one table."""

    table: Table
    #: `[chunks]`: which of them are in it.
    present: NDArray[np.bool_]
    #: `[chunks]`: a catalog's row `r`, of chunk `c`, is the table's row `r + shifts[c]`.
    shifts: Ints
    has_all: bool


class Counts(Table):
    """The counts of all of a catalog's rows. It reads chunks on demand, and keeps them."""

    def __init__(self, chunks: Sequence[ChunkReader], starts: Ints) -> None:
        """`starts` are each chunk's first row, and then the number of rows."""
        self._chunks = chunks
        self._starts = starts
        empty = Table({name: np.empty(0, np.uint8) for name in _LOADED_COLUMNS})
        # Replaced whole, since several threads use it.
        self._loaded = _Loaded(
            empty, np.zeros(len(chunks), np.bool_), np.zeros(len(chunks), np.int64), has_all=False
        )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Counts({len(self)} samples in {len(self._chunks)} chunks)"

    def column(self, name: str, rows: Rows = slice(None)) -> NDArray[Any]:
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(len(self)))
        loaded = self._loaded
        if loaded.has_all:
            return loaded.table.column(name, rows)
        chunks = np.searchsorted(self._starts, rows, "right") - 1
        loaded = self._load_chunks(np.bincount(np.ravel(chunks), minlength=len(self._chunks)) > 0)
        return loaded.table.column(name, rows + loaded.shifts[chunks])

    def load(self, rows: Ints) -> None:
        """Read and check the chunks that hold those rows, which must be in rising order."""
        self._load_chunks(np.diff(np.searchsorted(rows, self._starts)) > 0)

    def _load_chunks(self, needed: NDArray[np.bool_]) -> _Loaded:
        before = self._loaded
        unread = np.flatnonzero(needed & ~before.present).tolist()
        if not unread:
            return before
        tables = {}
        for chunk in np.flatnonzero(before.present).tolist():
            start, end = self._starts[chunk : chunk + 2] + before.shifts[chunk]
            tables[chunk] = before.table.take(slice(start, end))
        read = read_all(self._chunks[chunk].read_with_offsets for chunk in unread)
        tables.update(zip(unread, read, strict=True))
        table = join_tables([tables[chunk] for chunk in sorted(tables)], _LOADED_COLUMNS)
        present = before.present | needed
        absent_rows = np.where(present, 0, np.diff(self._starts))
        loaded = _Loaded(table, present, -np.cumsum(absent_rows), has_all=bool(present.all()))
        self._loaded = loaded
        return loaded


class Catalog:
    """The shards of some datasets. Their counts, ids and tokenizer are read when first used.

    Shards with no gathered index come with `chunks`, one for each, which read their sidecars.
    `paths` replace the shards' own.
    """

    def __init__(
        self,
        datasets: Sequence[tuple[Store, Manifest]],
        chunks: Sequence[ChunkReader] | None = None,
        *,
        paths: Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if len(datasets) > 1:
            check_list(datasets)
        self.datasets = list(datasets)
        #: The first dataset's, which stands for all in what they must share.
        self.manifest = datasets[0][1]
        #: The storage options, for a subset file.
        self.options = options
        self.shards = ShardList.joined([manifest.shards for _, manifest in datasets])
        self.shard_stores: list[Store] = []
        for store, manifest in datasets:
            self.shard_stores += [store] * len(manifest.shards)
        self._paths = paths
        self._chunks_are_sidecars = bool(chunks)
        table = self.shards.table

        # Rows are listed before any chunk is read, so a wrong count must not size an allocation.
        overfull = np.flatnonzero(table.column("samples") > table.column("tar_size") // tar.BLOCK)
        if len(overfull):
            name = self.describe(int(overfull[0]))
            raise DatasetError(f"the manifest gives {name} more samples than fit")
        #: `[shards + 1]`: each shard's first row, and then the number of rows.
        self.shard_starts: Ints = np.append(0, table.column("samples").cumsum())
        self.tasks = sorted(table.files)
        task_numbers = {task: number for number, task in enumerate(self.tasks)}
        renumbered = np.array([task_numbers[task] for task in table.files], np.int64)
        #: `[shards]`, as indices into `tasks`.
        self.shard_tasks: Ints = renumbered[table.column("file")]
        #: `[shards]`, as indices into `SPLITS`.
        self.shard_splits: Ints = table.column("split")
        #: `[shards]`: a number for each split of each task, `task * len(SPLITS) + split`.
        self.shard_groups = self.shard_tasks * len(SPLITS) + self.shard_splits
        self.shard_tokens: Ints = table.column("shard_tokens")

        self.chunks = chunks or list(self._stored_chunks())
        #: `[chunks + 1]`: each chunk's first shard, and then the number of shards.
        self.chunk_shards: Ints = np.cumsum([0, *(len(chunk.shards) for chunk in self.chunks)])
        #: `[chunks + 1]`: each chunk's first row, and then the number of rows.
        self.chunk_starts = self.shard_starts[self.chunk_shards]
        self.counts = Counts(self.chunks, self.chunk_starts)

    def __len__(self) -> int:
        return len(self.counts)

    def unread(self) -> "Catalog":
        """A copy with no counts read. Those that it reads are freed with it."""
        other = copy.copy(self)
        other.counts = Counts(self.chunks, self.chunk_starts)
        return other

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, so that a dataset may move without losing a loader's place."""
        return self.fingerprint_of(np.ones(len(self.shards), np.bool_))

    def fingerprint_of(self, shards: NDArray[np.bool_]) -> str:
        """A hash of those shards' hashes. A repaired shard counts as what it was at first."""
        hashes = self.shards.table.column("tar_sha256")[shards].tobytes().hex()
        originals: dict[str, str] = {}
        for _, manifest in self.datasets:
            originals |= manifest.repaired
        if originals:
            hashes = "".join(originals.get(each, each) for each in re.findall(".{64}", hashes))
        return hashlib.sha256(hashes.encode()).hexdigest()[:16]

    @property
    def shard_counts(self) -> tuple[int, ...]:
        """Each dataset's number of shards. Appends only add shards, so it names a snapshot."""
        return tuple(len(manifest.shards) for _, manifest in self.datasets)

    def shards_within(self, shard_counts: Sequence[int]) -> NDArray[np.bool_]:
        """`[shards]`: which of them the datasets had when those were their `shard_counts`."""
        sizes = zip(self.shard_counts, shard_counts, strict=True)
        return np.concatenate([np.arange(now) < then for now, then in sizes])

    @cached_property
    def keys(self) -> Table:
        """The keys of all samples, since a search by id needs every chunk."""
        return join_tables(read_all(chunk.read_keys for chunk in self.chunks), KEY_COLUMNS)

    def keys_of(self, rows: Ints) -> Table:
        """The keys of some rows, in the order given. Only the chunks that hold them are read."""
        if "keys" in vars(self) or len(self.chunks) == 1:
            return self.keys.take(rows)
        row_chunks = self.chunk_starts.searchsorted(rows, "right") - 1
        needed, row_tables = np.unique(row_chunks, return_inverse=True)
        # With no rows, one table still gives the columns their types.
        tables = read_all(self.chunks[chunk].read_keys for chunk in needed.tolist() or [0])
        table_starts = np.cumsum([0, *map(len, tables)])
        joined_rows = table_starts[row_tables] + rows - self.chunk_starts[row_chunks]
        return join_tables(tables, KEY_COLUMNS).take(joined_rows)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        return read_vocabulary(*self.datasets[0])

    @cached_property
    def has_one_style(self) -> bool:
        """Whether the first dataset can stand for all when a sample's messages are made."""
        return all(each.chat_style == self.manifest.chat_style for _, each in self.datasets)

    def dataset_for(self, row: int) -> tuple[Store, Manifest]:
        """The dataset that holds that row, or one of the same style."""
        if self.has_one_style:
            return self.datasets[0]
        shard = self.shard_of(np.array([row])).item()
        return self.datasets[np.cumsum(self.shard_counts).searchsorted(shard, "right")]

    def read_sidecar(self, shard: int) -> Table:
        """A shard's sidecar. Its `offset`s count from the start of the file `path(shard)`."""
        if not self._chunks_are_sidecars:
            return read_sidecar(self.shard_stores[shard], self.shards[shard])
        chunk = self.chunks[shard]
        table = chunk.read_keys()
        offsets = table.column("offset") + chunk.shard_offset
        return Table({**table.stored, "offset": offsets}, table.files, table.kept)

    def path(self, shard: int) -> str:
        return self._paths[shard] if self._paths else self.shards[shard].tar.path

    def describe(self, shard: int) -> str:
        return self.shard_stores[shard].describe(self.path(shard))

    def names(self, kind: str, shards: NDArray[np.bool_] | slice = slice(None)) -> list[str]:
        """The splits or the tasks that those shards have, in order."""
        names, numbers = self.labels(kind)
        return sorted(names[number] for number in set(numbers[shards].tolist()))

    def labels(self, kind: str) -> tuple[Sequence[str], Ints]:
        """The names of all splits or tasks, and each shard's index among them."""
        return (SPLITS, self.shard_splits) if kind == "split" else (self.tasks, self.shard_tasks)

    def shard_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.shard_starts, rows, "right") - 1

    def members(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Each row's shard, and where its member starts and ends in it."""
        starts = self.counts.column("offset", rows)
        ends = starts + tar.member_bytes(self.counts.column("size", rows))
        return self.shard_of(rows), starts, ends

    def find(self, sample_ids: Sequence[str]) -> tuple[Ints, Ints]:
        """For each id, a row that it names and how many rows have it: several datasets may."""
        wanted = parse_ids(sample_ids)
        rows, matches = self._lookup.find(wanted)
        is_unchecked = (wanted["content"] != b"") & (
            self.keys.column("content", rows).view("S8") == b""
        )
        numbers = np.flatnonzero(is_unchecked & (matches > 0)).tolist()
        checked = read_all(partial(self.rows_with, sample_ids[number]) for number in numbers)
        for number, found in zip(numbers, checked, strict=True):
            rows[number] = found[0] if len(found) else 0
            matches[number] = len(found)
        return rows, matches

    def rows_with(self, sample_id: str) -> Ints:
        """Every row that this id names."""
        rows = self._lookup.rows_with(sample_id)
        content = parse_ids([sample_id]).tobytes()[-8:]
        return rows[[self._may_hold(row, content) for row in rows]] if any(content) else rows

    def _may_hold(self, row: int, content: bytes) -> bool:
        """Whether a sample that a bound id has found has that content, or is damaged."""
        if any(self.keys.stored["content"].item(row)):
            return True  # the lookup has compared it
        (shard,), (start,), (end,) = (each.tolist() for each in self.members(np.array([row])))
        member = self.shard_stores[shard].read_range(self.path(shard), start, end)
        size, checksum = (
            self.counts.column(name, np.array([row])).item() for name in ("size", "checksum")
        )
        if tar.member_checksum(member) != checksum:
            return True
        record = decode_record(member[tar.BLOCK : tar.BLOCK + size], self.describe(shard))
        return Sample(record).content_hash == content

    def describe_collision(self, sample_id: str, rows: Ints) -> str:
        urls = [self.shard_stores[shard].url for shard in self.shard_of(rows[:2])]
        names = bound_ids(keys_in(self.keys_of(rows[:2])))
        remedy = "open one dataset, or merge them with `wds-build A B OUT --new-ids`"
        examples = f", {names[0]} or {names[1]}" if names[0] != names[1] else ""
        return (
            f"{len(rows)} of the datasets have a sample {sample_id}, such as {' and '.join(urls)}. "
            "An id comes from a task, a file's name and a row, so datasets that were built from "
            f"files of one name share ids: give the sample's bound_id{examples}; "
            f"or {remedy}, which needs no GPU"
        )

    def _stored_chunks(self) -> Iterator[ChunkReader]:
        first = 0
        for store, manifest in self.datasets:
            for chunk, shards in manifest.chunks():
                samples = int(self.shard_starts[first + chunk.shards] - self.shard_starts[first])
                read_counts = partial(read_table, store, chunk.counts, COUNT_COLUMNS, samples)
                read_keys = partial(read_table, store, chunk.keys, KEY_COLUMNS, samples)
                yield ChunkReader(store, shards, read_counts, read_keys)
                first += chunk.shards

    @cached_property
    def _lookup(self) -> IdLookup:
        return IdLookup(keys_in(self.keys))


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
