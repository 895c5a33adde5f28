"""Is it whole and right? Every checksum, index and sample.

It names each bad file and sample, and exits with status 1 if there is one.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format.manifest import MANIFEST_NAME, FileRef, IndexChunk, Manifest, Shard
from wds_load.format.progress import BuildProgress, PartialShard
from wds_load.format.tables import COUNT_COLUMNS, KEY_COLUMNS, Table, encode_table, join_tables
from wds_load.index.build_files import read_partial_sidecar
from wds_load.index.dataset_files import read_sidecar, read_table, read_vocabulary
from wds_load.index.integrity import TarWalk, is_intact, repeated_rows
from wds_load.inspect.shard_check import (
    CheckedTar,
    Fault,
    check_tar,
    disagreements,
    named_hash,
    size_problem,
)
from wds_load.inspect.target import (
    Inspected,
    open_target,
    read_lone_sidecar,
    sidecar_path,
    tar_size,
)
from wds_load.layout.settings import LayoutSettings
from wds_load.storage import Store, Transfers
from wds_load.terminal import Answer, Progress, counted, emit, format_size

EXAMPLES = ("verify s3://bucket/cot", "verify cot --quick", "verify cot --repair-index")

T = TypeVar("T")


@dataclass
class _Findings:
    """What a run, or one of its threads, has found."""

    store: Store
    faults: list[Fault] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    samples: int = 0

    def attempt(self, path: str, read: Callable[[], T]) -> T | None:
        """What `read` gives, or `None` if it finds the file `path` damaged or missing.

        A store that fails stops the run, since that says nothing of the data.
        """
        try:
            return read()
        except StoreError:
            raise
        except MissingFileError:
            self.faults.append(Fault(path, "it is missing"))
        except DatasetError as error:
            self.faults.append(Fault(path, str(error).replace(self.store.describe(path), "it")))
        return None

    def repair(self, path: str, table: Table, expected: FileRef | None) -> None:
        """Write a table, but only if it has the very bytes that the dataset records."""
        data = encode_table(table)
        if expected is None or FileRef.of(path, data) == expected:
            self.store.write(path, data)
            self.faults = [fault for fault in self.faults if fault.file != path]
            self.repaired.append(path)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--quick", action="store_true", help="check only that each file is there at its size")
    add(
        "--repair-index",
        action="store_true",
        help="make each lost or damaged index again, where its tars are sound",
    )


def run(flags: argparse.Namespace) -> int:
    target = open_target(flags.dataset)
    manifest = target.manifest
    found = _Findings(target.store)
    if manifest is None:
        size = target.store.size(target.tar)
        if flags.quick:
            _check_lone_size(found, target, size)
        else:
            _check_lone_tar(found, target, size, flags.repair_index)
    else:
        size = sum(shard.tar.size for shard in manifest.shards)
        if flags.quick:
            _check_sizes(found, target, manifest)
        else:
            _DatasetCheck(found, target, manifest, flags.repair_index).run()
    if target.state == "unfinished":
        found.notes.append("The build is unfinished: only what it has written was checked.")
    answer = {
        "url": target.url,
        "state": target.state,
        "ok": not found.faults,
        "quick": flags.quick,
        "shards": len(manifest.shards) if manifest else 1,
        "samples": None if flags.quick else found.samples,
        "bytes": size,
        "faults": [dataclasses.asdict(fault) for fault in found.faults],
        "repaired": found.repaired,
        "notes": found.notes,
    }
    emit(flags, answer, _lines)
    return 1 if found.faults else 0


def _check_pack_files(
    found: _Findings, progress: BuildProgress, check: Callable[[Store, FileRef], None]
) -> set[Shard]:
    """Check each of a build's pack files as a whole, and return the shards of the damaged ones."""
    lost: set[Shard] = set()
    for marker in progress.markers:
        if marker.pile is None:
            continue
        own = _Findings(found.store)
        own.attempt(marker.pile.path, partial(check, found.store, marker.pile))
        remedy = f"delete {progress.plan.marker_path(marker.unit)} and run the build again"
        for fault in own.faults:
            found.faults.append(Fault(fault.file, f"{fault.problem}: {remedy}"))
            lost.update(each.shard for each in marker.partial_shards if each.is_packed)
    return lost


def _check_sizes(found: _Findings, target: Inspected, manifest: Manifest) -> None:
    """`--quick`: every file is there, at its size."""
    store = found.store
    if target.progress:
        _check_pack_files(found, target.progress, _check_size)
    if target.state == "finished":
        files = list(manifest.files)
    else:
        packed = target.packed_shards
        unpacked = [shard for shard in manifest.shards if shard not in packed]
        files = [file for shard in unpacked for file in (shard.tar, shard.index)]

    def check(file: FileRef) -> list[Fault]:
        own = _Findings(store)
        own.attempt(file.path, lambda: _check_size(store, file))
        return own.faults

    with Progress(len(files), "files") as progress, Transfers(store.concurrency) as threads:
        for done, faults in enumerate(threads.map(check, files), 1):
            found.faults += faults
            progress.update(done)


class _DatasetCheck:
    """The full check of a dataset, of an unfinished build, or of one shard of either."""

    def __init__(
        self, found: _Findings, target: Inspected, manifest: Manifest, repair: bool
    ) -> None:
        self._found = found
        self._store = target.store
        self._target = target
        self._manifest = manifest
        self._repair = repair
        self._packed: Mapping[Shard, PartialShard] = target.packed_shards

    def run(self) -> None:
        found = self._found
        manifest = self._manifest
        finished = self._target.state == "finished"
        shards = manifest.shards
        if self._target.progress:
            # Nothing in a damaged pack file can be mended, so its shards are not read.
            lost = _check_pack_files(found, self._target.progress, _check_digest)
            shards = [shard for shard in shards if shard not in lost]
        found.attempt(MANIFEST_NAME, lambda: LayoutSettings.of(manifest))
        found.attempt(manifest.tokenizer.file.path, lambda: _check_tokenizer(self._store, manifest))
        if finished and manifest.rejects:
            check = partial(_check_digest, self._store, manifest.rejects)
            found.attempt(manifest.rejects.path, check)

        paths_by_hash = {shard.tar.sha256: shard.tar.path for shard in shards}
        chunks = manifest.chunks() if finished else [(None, shards)]
        ids = []
        kept_columns: set[str] = set()
        bytes_done = 0
        with Progress(sum(shard.tar.size for shard in shards), "bytes") as progress:
            for chunk, chunk_shards in chunks:
                for shard, faults, checked in self._check_chunk(chunk, chunk_shards):
                    if checked.sha256 != shard.tar.sha256 and checked.sha256 in paths_by_hash:
                        other = paths_by_hash[checked.sha256]
                        problem = f"it is swapped: it has the content of {other}"
                        found.faults.append(Fault(shard.tar.path, problem))
                    found.faults += faults
                    found.samples += checked.samples
                    if checked.table is not None:
                        ids.append((shard.tar.path, checked.table.column("id")))
                        kept_columns.update(checked.table.kept)
                    bytes_done += shard.tar.size
                    progress.update(bytes_done)
        found.faults += _repeated_ids(ids)
        all_were_read = finished and len(ids) == len(shards)
        if all_were_read and manifest.statistics.get("columns", []) != sorted(kept_columns):
            problem = f"it does not name the columns that the samples have: {sorted(kept_columns)}"
            found.faults.append(Fault(MANIFEST_NAME, problem))

    def _check_chunk(
        self, chunk: IndexChunk | None, shards: Sequence[Shard]
    ) -> Iterator[tuple[Shard, list[Fault], CheckedTar]]:
        """Check some shards, and the chunk of the index that covers them if there is one."""
        starts = [0, *accumulate(shard.samples for shard in shards)]
        columns = {chunk.counts: COUNT_COLUMNS, chunk.keys: KEY_COLUMNS} if chunk else {}
        tables = {}
        for file in columns:
            read = partial(read_table, self._store, file, columns[file], starts[-1])
            table = _attempt_table(self._found, file.path, read)
            if table is not None:
                tables[file.path] = table
        to_repair = [file for file in columns if self._repair and file.path not in tables]

        def check(number: int) -> tuple[_Findings, CheckedTar]:
            rows = slice(starts[number], starts[number + 1])
            indexed = {path: table.take(rows) for path, table in tables.items()}
            return self._check_shard(shards[number], indexed)

        sidecars = []
        with Transfers(min(8, self._store.concurrency)) as threads:
            results = threads.map(check, range(len(shards)))
            for shard, (own, checked) in zip(shards, results, strict=True):
                self._found.repaired += own.repaired
                if to_repair and checked.table is not None:
                    sidecars.append(checked.table)
                yield shard, own.faults, checked
        if len(sidecars) == len(shards):
            for file in to_repair:
                self._found.repair(file.path, join_tables(sidecars, columns[file]), file)

    def _check_shard(self, shard: Shard, indexed: dict[str, Table]) -> tuple[_Findings, CheckedTar]:
        """Check a tar and its sidecar. `indexed` has its rows of its chunk's tables, by path."""
        store = self._store
        own = _Findings(store)
        packed = self._packed.get(shard)
        if packed:
            read = partial(read_partial_sidecar, store, packed)
        else:
            read = partial(read_sidecar, store, shard)
        sidecar = _attempt_table(own, shard.index.path, read)
        listed = sidecar
        if sidecar is None and len(indexed) == 2:
            counts, keys = indexed.values()
            listed = Table({**counts.stored, **keys.stored})

        try:
            if packed:
                where = packed.tar
                walk = TarWalk.of_stored(store, where.file.path, where.size, where.offset)
            else:
                walk = TarWalk.of_stored(store, shard.tar.path, store.size(shard.tar.path))
        except MissingFileError:
            own.faults.append(Fault(shard.tar.path, "it is missing"))
            return own, CheckedTar()
        checked = check_tar(walk, shard.tar.path, listed, shard, self._manifest)
        own.faults += checked.faults
        if checked.table is None:
            return own, checked

        if sidecar is not None:
            own.faults += disagreements(shard.index.path, sidecar, checked.table)
        elif self._repair and not packed:
            own.repair(shard.index.path, checked.table, shard.index)
        for path, table in indexed.items():
            own.faults += disagreements(path, table, checked.table)
        return own, checked


def _check_lone_size(found: _Findings, target: Inspected, size: int) -> None:
    read = partial(read_lone_sidecar, target.store, target.tar)
    sidecar = found.attempt(sidecar_path(target.tar), read)
    if sidecar is None and not found.faults:
        raise DatasetError(f"nothing records the size of {target.url}: leave out --quick")
    if sidecar is not None and size != tar_size(sidecar):
        found.faults.append(Fault(target.tar, size_problem(size, tar_size(sidecar))))


def _check_lone_tar(found: _Findings, target: Inspected, size: int, repair: bool) -> None:
    index_path = sidecar_path(target.tar)
    sidecar = found.attempt(index_path, lambda: read_lone_sidecar(target.store, target.tar))
    walk = TarWalk.of_stored(target.store, target.tar, size)
    checked = check_tar(walk, target.tar, sidecar, None, None)
    found.faults += checked.faults
    found.samples = checked.samples
    found.notes.append("With no dataset above it, the tokenizer and codebook were not checked.")
    if sidecar is None and not named_hash(target.tar):
        found.notes.append("With no sidecar and no hash in its name, it has no checksum to check.")
    if checked.table is None:
        return
    found.faults += _repeated_ids([(target.tar, checked.table.column("id"))])
    if sidecar is not None:
        found.faults += disagreements(index_path, sidecar, checked.table)
    elif repair:
        found.repair(index_path, checked.table, None)


def _attempt_table(found: _Findings, path: str, read: Callable[[], Table]) -> Table | None:
    """Read a table, and decode its kept columns too, which reading alone does not."""

    def read_whole() -> Table:
        table = read()
        for name in table.kept:
            table.kept_values(name)
        return table

    return found.attempt(path, read_whole)


def _check_tokenizer(store: Store, manifest: Manifest) -> None:
    info = manifest.tokenizer
    words = read_vocabulary(store, manifest)
    control = words.control_ids | {token: words.added.get(token) for token in info.control_ids}
    same = (words.size, control) == (info.vocab_size, info.control_ids)
    if not same or not all(0 <= token < words.size for token in (info.pad_id, info.eos_id)):
        raise DatasetError(f"its size or its special ids are not those in {MANIFEST_NAME}")


def _check_size(store: Store, file: FileRef) -> None:
    size = store.size(file.path)
    if size != file.size:
        raise DatasetError(size_problem(size, file.size))


def _check_digest(store: Store, file: FileRef) -> None:
    if not store.exists(file.path):
        raise MissingFileError(file.path)
    if not is_intact(store, file):
        raise DatasetError("it does not match its SHA-256")


def _repeated_ids(shards: Sequence[tuple[str, NDArray[np.void]]]) -> Iterator[Fault]:
    """A fault for each id that came before. `shards` are each tar's path and its samples' ids."""
    if not shards:
        return
    ids = np.concatenate([own for _, own in shards])
    ends = np.cumsum([len(own) for _, own in shards])
    for row in repeated_rows(ids).tolist():
        path, _ = shards[int(np.searchsorted(ends, row, "right"))]
        yield Fault(path, "an earlier sample has the same id", ids[row].tobytes().hex())


def _lines(answer: Answer) -> Iterator[str]:
    faults = answer["faults"]
    for fault in faults:
        sample = f"sample {fault['sample_id']}: " if fault["sample_id"] is not None else ""
        yield f"{fault['file']}: {sample}{fault['problem']}"
    yield from (f"{path}: made again" for path in answer["repaired"])
    yield from answer["notes"]
    shards = f"{counted(answer['shards'], 'shard')}, {format_size(answer['bytes'])}"
    if faults:
        files = {fault["file"] for fault in faults}
        where = f"{counted(len(faults), 'fault')} in {counted(len(files), 'file')}"
        indexes = any(file.endswith((".index", ".table")) for file in files)
        remedy = "; --repair-index remakes an index from a sound tar" if indexes else ""
        yield f"FAILED: {where}. Copy them again from a sound dataset, or build again{remedy}."
    elif answer["quick"]:
        yield f"OK: every file has its size ({shards}); no content was read"
    else:
        yield f"OK: {counted(answer['samples'], 'sample')} in {shards}"
