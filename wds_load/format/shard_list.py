"""A list of shards as columns, so that a million of them take little time and memory.

`dataset.json` lists its last shards itself. Every full run of `TABLE_SHARDS` before those is a
table, which has no paths, since those follow from the shards' hashes.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from operator import eq
from typing import overload

import numpy as np

from wds_load.format.index import Table, join_tables
from wds_load.format.manifest import SPLITS, FileRef, Shard, shard_stem

TABLE_SHARDS = 1 << 14
# `file` is a place in the table's `files`, which here are the names of tasks.
SHARD_COLUMNS: tuple[str, ...] = ("file", "split", "samples", "shard_tokens", "shard_positions")
SHARD_COLUMNS += ("tar_size", "tar_sha256", "index_size", "index_sha256")


class ShardList(Sequence[Shard]):
    """A `Shard` is made when it is asked for, unless it is among those `given`, by place."""

    def __init__(self, table: Table, given: Mapping[int, Shard] | None = None) -> None:
        self._table, self._given, self._places = table, given or {}, range(len(table))

    @classmethod
    def joined(cls, lists: Sequence[Sequence[Shard]]) -> "ShardList":
        tables, given, first = [], dict[int, Shard](), 0
        for shards in lists:
            own = (
                shards
                if isinstance(shards, ShardList)
                else cls(shard_table(shards), dict(enumerate(shards)))
            )
            tables.append(own.table)
            places = own._places
            given |= {first + places.index(n): s for n, s in own._given.items() if n in places}
            first += len(own)
        return cls(join_tables(tables, SHARD_COLUMNS), given)

    @property
    def table(self) -> Table:
        return self._table.take(slice(self._places.start, self._places.stop, self._places.step))

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Shard]:
        return map(self._shard, self._places)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(eq, self, other))

    @overload
    def __getitem__(self, place: int) -> Shard: ...
    @overload
    def __getitem__(self, place: slice) -> "ShardList": ...
    def __getitem__(self, place: int | slice) -> "Shard | ShardList":
        if not isinstance(place, slice):
            return self._shard(self._places[place])
        part = copy.copy(self)
        part._places = self._places[place]
        return part

    def _shard(self, place: int) -> Shard:
        if place in self._given:
            return self._given[place]
        values = (self._table.stored[name].item(place) for name in SHARD_COLUMNS)
        task, split, samples, tokens, positions, size, digest, index_size, index_digest = values
        task, split = self._table.files[task], SPLITS[split]
        stem = shard_stem(split, task, digest.hex())
        tar = FileRef(f"{stem}.tar", size, digest.hex())
        index = FileRef(f"{stem}.index", index_size, index_digest.hex())
        return Shard(task, split, tar, index, samples, tokens, positions)


def shard_table(shards: Sequence[Shard]) -> Table:
    tasks = {task: place for place, task in enumerate(dict.fromkeys(s.task for s in shards))}
    counts = {
        "file": [tasks[shard.task] for shard in shards],
        "split": [SPLITS.index(shard.split) for shard in shards],
        "samples": [shard.samples for shard in shards],
        "shard_tokens": [shard.tokens for shard in shards],
        "shard_positions": [shard.positions for shard in shards],
    }
    stored = {name: np.array(values, np.int64) for name, values in counts.items()}
    for name in ("tar", "index"):
        files = [getattr(shard, name) for shard in shards]
        stored[f"{name}_size"] = np.array([file.size for file in files], np.int64)
        digests = bytes.fromhex("".join(file.sha256 for file in files))
        stored[f"{name}_sha256"] = np.frombuffer(digests, "V32")
    return Table(stored, tuple(tasks))
