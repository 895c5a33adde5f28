"""Samples to tar shards and their sidecars."""

import hashlib
import tempfile
from dataclasses import dataclass
from typing import IO, Any

from wds_load.errors import StoreError
from wds_load.format import tar
from wds_load.format.encoding import encode_sample
from wds_load.format.index import Table, encode_table, make_sidecar, sidecar_entry
from wds_load.format.lazy import cached_property
from wds_load.format.manifest import FileRef, Shard, shard_stem
from wds_load.format.sample import Sample
from wds_load.storage import Store

# A source of a thousand small tasks must not need a thousand open files.
_HELD_BYTES = 1 << 20


class Archive:
    """A shard's bytes, kept in a nameless temporary file: its name will be a hash of them."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._file: IO[bytes] | None = None
        self.digest = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._held += data
        self.digest.update(data)
        self.size += len(data)
        if len(self._held) > _HELD_BYTES:
            self._spill()

    @property
    def in_memory(self) -> bytearray | None:
        """All its bytes, if they are few."""
        return self._held if self._file is None else None

    def store(self, store: Store, path: str) -> None:
        if self._file is None:
            store.write(path, bytes(self._held))
            return
        with self._file:
            self._spill()
            store.write(path, self._file)

    def _spill(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._held)
            self._file.flush()
        except OSError as error:
            raise StoreError(
                f"a shard could not be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR"
            ) from None
        self._held = bytearray()


@dataclass(frozen=True)
class PackedShard:
    """A full shard that is not stored yet. Until it is sealed, its tar has no end mark."""

    task: str
    split: str
    archive: Archive
    table: Table

    @cached_property
    def sealed(self) -> tuple[Shard, bytes]:
        """End the tar. Gives the shard as a manifest lists it, and its sidecar's content."""
        archive, table = self.archive, self.table
        archive.write(tar.END)
        digest, sidecar = archive.digest.hexdigest(), encode_table(table)
        stem = shard_stem(self.split, self.task, digest)
        files = FileRef(f"{stem}.tar", archive.size, digest), FileRef.of(f"{stem}.index", sidecar)
        tokens, positions = (int(table.column(name).sum()) for name in ("tokens", "positions"))
        return Shard(self.task, self.split, *files, len(table), tokens, positions), sidecar

    def store(self, store: Store) -> Shard:
        shard, sidecar = self.sealed
        self.archive.store(store, shard.tar.path)
        store.write(shard.index.path, sidecar)
        return shard


class ShardPacker:
    """Keeps one shard open for each split of each task. Only a lone sample exceeds the size."""

    def __init__(self, shard_size: int) -> None:
        self._room = shard_size - len(tar.END)
        self._open: dict[tuple[str, str], tuple[Archive, list[dict[str, Any]]]] = {}

    def add(self, sample: Sample) -> list[PackedShard]:
        """Returns the shard that had no room for this sample, if there is one."""
        key, data = (sample.task, sample.split), encode_sample(sample)
        member = tar.make_member(sample.sample_id, data)
        is_full = key in self._open and self._open[key][0].size + len(member) > self._room
        closed = [self._close(key)] if is_full else []
        archive, entries = self._open.get(key) or self._open.setdefault(key, (Archive(), []))
        checksum = tar.member_checksum(member)
        entries.append(sidecar_entry(sample, archive.size + tar.BLOCK, len(data), checksum))
        archive.write(member)
        return closed

    def finish(self) -> list[PackedShard]:
        return [self._close(key) for key in sorted(self._open)]

    def _close(self, key: tuple[str, str]) -> PackedShard:
        archive, entries = self._open.pop(key)
        return PackedShard(*key, archive, make_sidecar(entries))
