"""Writing shards: samples to tars and sidecars, a unit's output to the store, and compaction.

Each unit writes *partial shards*, at least one for each split of each task that its rows have. The
smallest are stored together, in the unit's *pack file*. When all units are done, *compaction*
concatenates the small ones into shards of a proper size.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format import tar
from wds_load.format.manifest import FileRef, Shard, shard_stem
from wds_load.format.progress import BuildPlan, CompletionMarker, PartialShard
from wds_load.format.record import encode_sample
from wds_load.format.sample import Sample
from wds_load.format.tables import (
    SIDECAR_COLUMNS,
    Table,
    encode_table,
    join_tables,
    make_sidecar,
    sidecar_entry,
)
from wds_load.index.build_files import read_file_range, read_partial_sidecar
from wds_load.storage import CancellableExecutor, FileInfo, Store
from wds_load.terminal import tracked

# A source of a thousand small tasks must not need a thousand open files.
MAX_MEMORY_BYTES = 1 << 20
# Each holds one partial shard in memory, and one shard in a temporary file.
_COMPACTION_THREADS = 4
# How many groups wait for those threads, and how many sidecars to be joined. Each takes some KB.
_HELD = 256


class FileBuffer:
    """A file that cannot be stored before it is complete, since its name will hold its hash.

    It is kept in memory while it is small, and then in a nameless temporary file.
    """

    def __init__(self) -> None:
        self.size = 0
        self.sha256 = hashlib.sha256()
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._memory += data
        self.sha256.update(data)
        self.size += len(data)
        if len(self._memory) > MAX_MEMORY_BYTES:
            self._flush()

    @property
    def in_memory(self) -> bytearray | None:
        """All its bytes, or `None` if some are in the temporary file."""
        return self._memory if self._file is None else None

    def store(self, store: Store, path: str) -> None:
        if self._file is None:
            store.write(path, bytes(self._memory))
            return
        with self._file:
            self._flush()
            store.write(path, self._file)

    def _flush(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._memory)
            self._file.flush()
        except OSError as error:
            raise StoreError(
                f"a shard could not be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR"
            ) from None
        self._memory = bytearray()


@dataclass(frozen=True)
class ClosedShard:
    """A complete shard that is not stored yet. `sidecar` is `table`, encoded."""

    shard: Shard
    tar: FileBuffer
    table: Table
    sidecar: bytes

    def store(self, store: Store) -> Shard:
        self.tar.store(store, self.shard.tar.path)
        store.write(self.shard.index.path, self.sidecar)
        return self.shard


def close_shard(task: str, split: str, members: FileBuffer, table: Table) -> ClosedShard:
    """End the tar whose members are in the buffer and listed in `table`, and name it."""
    members.write(tar.END)
    sha256 = members.sha256.hexdigest()
    stem = shard_stem(split, task, sha256)
    sidecar = encode_table(table)
    shard = Shard(
        task=task,
        split=split,
        tar=FileRef(f"{stem}.tar", members.size, sha256),
        index=FileRef.of(f"{stem}.index", sidecar),
        samples=len(table),
        tokens=int(table.column("tokens").sum()),
        positions=int(table.column("positions").sum()),
    )
    return ClosedShard(shard, members, table, sidecar)


class ShardWriter:
    """Keeps one shard open for each split of each task. Only a lone sample exceeds the size."""

    def __init__(self, shard_size: int) -> None:
        self._max_member_bytes = shard_size - len(tar.END)
        # By task and split: the tar's members so far, and their rows of the sidecar.
        self._open: dict[tuple[str, str], tuple[FileBuffer, list[dict[str, Any]]]] = {}

    def add(self, sample: Sample) -> list[ClosedShard]:
        """Returns the shard that had no room for this sample, if there is one."""
        key = (sample.task, sample.split)
        record = encode_sample(sample)
        member = tar.make_member(sample.sample_id, record)
        closed = []
        if key in self._open and self._open[key][0].size + len(member) > self._max_member_bytes:
            closed.append(self._close(key))
        if key not in self._open:
            self._open[key] = (FileBuffer(), [])
        members, entries = self._open[key]
        offset = members.size + tar.BLOCK
        entries.append(sidecar_entry(sample, offset, len(record), tar.member_checksum(member)))
        members.write(member)
        return closed

    def finish(self) -> list[ClosedShard]:
        """Close the shards that are still open."""
        return [self._close(key) for key in sorted(self._open)]

    def _close(self, key: tuple[str, str]) -> ClosedShard:
        members, entries = self._open.pop(key)
        return close_shard(*key, members, make_sidecar(entries))


def store_unit(
    store: Store,
    plan: BuildPlan,
    outputs: Iterable[ClosedShard | CompletionMarker],
    shard_size: int,
) -> CompletionMarker | None:
    """Store shards from `outputs` up to the next marker, and return that with the shards listed.

    Returns `None` if there is no further marker. The marker itself is not stored.
    """
    shards: list[Shard] = []
    packed: list[int] = []
    pack = FileBuffer()
    for output in outputs:
        if isinstance(output, CompletionMarker):
            pack_file = None
            if packed:
                sha256 = pack.sha256.hexdigest()
                pack_file = FileRef(plan.pack_path(output.unit, sha256), pack.size, sha256)
                pack.store(store, pack_file.path)
            return replace(output, shards=tuple(shards), piled=tuple(packed), pile=pack_file)
        small_tar = output.tar.in_memory
        if small_tar and _needs_compaction(output.shard, shard_size):
            packed.append(len(shards))
            pack.write(small_tar + output.sidecar)
        else:
            output.store(store)
        shards.append(output.shard)
    return None


def check_partial_shards(
    store: Store, plan: BuildPlan, partials: Iterable[PartialShard], listing: Iterable[FileInfo]
) -> None:
    """Refuse to go on if a file of the partial shards is not in the listing at its size."""
    sizes = {file.path: file.size for file in listing}
    for partial in partials:
        for file in (partial.tar.file, partial.sidecar.file):
            if sizes.get(file.path) != file.size:
                raise _lost(store, plan, partial.unit, file, "missing or cut")


def compact(
    store: Store, plan: BuildPlan, partials: Iterable[PartialShard], shard_size: int
) -> list[Shard]:
    """Write the build's final shards, and return them. It deletes no partial shard."""
    groups = _plan_compaction(partials, shard_size)
    with CancellableExecutor(_COMPACTION_THREADS) as pool:
        shards = pool.map_ahead(lambda group: _concatenate(store, plan, group), groups, _HELD)
        return list(tracked(shards, len(groups), "shards"))


def _needs_compaction(shard: Shard, shard_size: int) -> bool:
    """A shard that is over half full stays as it is, and is not read again."""
    return 2 * shard.tar.size <= shard_size


def _plan_compaction(partials: Iterable[PartialShard], shard_size: int) -> list[list[PartialShard]]:
    """The partial shards of each final one. For each task and split, one may be under half full."""
    groups: list[list[PartialShard]] = []
    # By task and split: the group that is being filled, and the size of its tar.
    filling: dict[tuple[str, str], list[PartialShard]] = {}
    sizes: dict[tuple[str, str], int] = {}
    for partial in partials:
        if not _needs_compaction(partial.shard, shard_size):
            groups.append([partial])
            continue
        key = (partial.shard.task, partial.shard.split)
        member_bytes = partial.tar.size - len(tar.END)
        if key not in filling or sizes[key] + member_bytes > shard_size:
            filling[key] = []
            sizes[key] = len(tar.END)
            groups.append(filling[key])
        filling[key].append(partial)
        sizes[key] += member_bytes
    return groups


def _concatenate(store: Store, plan: BuildPlan, group: Sequence[PartialShard]) -> Shard:
    first = group[0]
    if len(group) == 1 and not first.is_packed:
        return first.shard
    members = FileBuffer()
    tables = []
    for partial in group:
        file = partial.tar.file
        try:
            data = read_file_range(store, partial.tar)
            file = partial.sidecar.file
            table = read_partial_sidecar(store, partial)
        except (MissingFileError, StoreError):
            raise
        except DatasetError:
            raise _lost(store, plan, partial.unit, file, "damaged") from None
        offsets = table.column("offset") + members.size
        tables.append(replace(table, stored={**table.stored, "offset": offsets}))
        if len(tables) == _HELD:
            tables = [join_tables(tables, SIDECAR_COLUMNS)]
        members.write(memoryview(data)[: -len(tar.END)])
        del data  # before the next one is read: each may be half a shard
    sidecar = join_tables(tables, SIDECAR_COLUMNS)
    return close_shard(first.shard.task, first.shard.split, members, sidecar).store(store)


def _lost(store: Store, plan: BuildPlan, unit: int, file: FileRef, fault: str) -> DatasetError:
    return DatasetError(
        f"{store.describe(file.path)} was built, and is now {fault}: delete "
        f"{store.describe(plan.marker_path(unit))} and run the command again"
    )
