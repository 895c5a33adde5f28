"""Storing a unit's shards: large ones as files, and all its small fragments as one, its *pile*."""

from dataclasses import replace

from wds_build.output.join import is_final
from wds_build.output.shard_writer import Archive, PackedShard
from wds_load.format.manifest import FileRef, Shard
from wds_load.format.progress import BuildPlan, Marker
from wds_load.storage import Store


class UnitOutput:
    def __init__(self, store: Store, shard_size: int) -> None:
        self._store, self._shard_size, self._pile = store, shard_size, Archive()
        self._shards: list[Shard] = []
        self._piled: list[int] = []

    def add(self, packed: PackedShard) -> None:
        shard, sidecar = packed.sealed
        if (data := packed.archive.in_memory) and not is_final(shard, self._shard_size):
            self._piled.append(len(self._shards))
            self._pile.write(data + sidecar)
        else:
            packed.store(self._store)
        self._shards.append(shard)

    def close(self, marker: Marker, plan: BuildPlan) -> Marker:
        """Store the pile, and return the marker with all that the unit has stored."""
        pile = None
        if self._piled:
            digest = self._pile.digest.hexdigest()
            pile = FileRef(plan.pack_path(marker.unit, digest), self._pile.size, digest)
            self._pile.store(self._store, pile.path)
        return replace(marker, shards=(*self._shards,), piled=(*self._piled,), pile=pile)
