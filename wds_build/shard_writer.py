"""Samples to tar shards and their sidecars."""

import hashlib
import tempfile
from typing import Any

from wds_load.format import tar
from wds_load.format.index import encode_table, make_sidecar, sidecar_entry
from wds_load.format.manifest import FileRef, Shard, shard_stem
from wds_load.format.record import encode_sample
from wds_load.format.sample import Sample
from wds_load.storage import Store


class _OpenShard:
    """Held in a nameless temporary file, since its name will be a hash of its content."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.digest = hashlib.sha256()
        self.entries: list[dict[str, Any]] = []
        self.size = 0

    def write(self, data: bytes) -> None:
        self.file.write(data)
        self.digest.update(data)
        self.size += len(data)


class ShardWriter:
    """Keeps one shard open for each split of each task. Only a lone sample exceeds the size."""

    def __init__(self, store: Store, shard_size: int) -> None:
        self._store, self._shard_size = store, shard_size
        self._open: dict[tuple[str, str], _OpenShard] = {}
        self._written: list[Shard] = []

    def add(self, sample: Sample) -> None:
        key, data = (sample.task, sample.split), encode_sample(sample)
        member = tar.make_member(sample.sample_id, data)
        if key in self._open and self._open[key].size + len(member + tar.END) > self._shard_size:
            self._close(key)
        shard = self._open.get(key) or self._open.setdefault(key, _OpenShard())
        checksum = tar.member_checksum(member)
        shard.entries.append(sidecar_entry(sample, shard.size + tar.BLOCK, len(data), checksum))
        shard.write(member)

    def finish(self) -> list[Shard]:
        """Store what is still open. Returns every shard written, in the order they were closed."""
        for key in sorted(self._open):
            self._close(key)
        return self._written

    def _close(self, key: tuple[str, str]) -> None:
        shard, (task, split) = self._open.pop(key), key
        with shard.file:
            shard.write(tar.END)
            digest = shard.digest.hexdigest()
            stem = shard_stem(split, task, digest)
            self._store.write(f"{stem}.tar", shard.file)
        table = make_sidecar(shard.entries)
        sidecar = encode_table(table)
        self._store.write(f"{stem}.index", sidecar)
        files = FileRef(f"{stem}.tar", shard.size, digest), FileRef.of(f"{stem}.index", sidecar)
        tokens, positions = (int(table.column(name).sum()) for name in ("tokens", "positions"))
        self._written.append(Shard(task, split, *files, len(table), tokens, positions))
