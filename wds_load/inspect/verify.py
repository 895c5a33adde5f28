"""Is it whole and right? Every checksum, index and sample.

It names each bad file and sample, and exits with status 1 if there is one.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format.manifest import MANIFEST_NAME, FileRef, IndexChunk, Manifest, Shard
from wds_load.format.tables import COUNT_COLUMNS, KEY_COLUMNS, Table, encode_table, join_tables
from wds_load.index.dataset_files import read_table, read_vocabulary
from wds_load.index.integrity import TarWalk, is_intact, repeated_rows
from wds_load.inspect.shard_check import (
    WRONG_HASH,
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
from wds_load.storage import CancellableExecutor, Store
from wds_load.terminal import Answer, Progress, counted, emit, format_size, tracked

EXAMPLES = ("verify s3://bucket/cot", "verify cot --quick", "verify cot --repair-index")

_MISSING = "it is missing"

T = TypeVar("T")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--quick", action="store_true", help="check only that each file is there at its size")
    add(
        "--repair-index",
        action="store_true",
        help="make each lost or damaged index again, where its tars are intact",
    )


def run(flags: argparse.Namespace) -> int:
    target = open_target(flags.dataset)
    manifest = target.manifest
    check = _Check(target, flags.quick, flags.repair_index)
    if manifest is None:
        size = target.store.size(target.tar)
        check.lone_tar(size)
    else:
        size = sum(shard.tar.size for shard in manifest.shards)
        check.dataset(manifest)
    if target.state == "unfinished":
        check.notes.append("The build is unfinished: only what it has written was checked.")
    answer = {
        "url": target.url,
        "state": target.state,
        "ok": not check.faults,
        "quick": flags.quick,
        "shards": len(manifest.shards) if manifest else 1,
        "samples": None if flags.quick else check.samples,
        "bytes": size,
        "faults": [dataclasses.asdict(fault) for fault in check.faults],
        "repaired": check.repaired,
        "notes": check.notes,
    }
    emit(flags, answer, _lines)
    return 1 if check.faults else 0


@dataclass
class _Check:
    """The checks of a target, and what they have found so far."""

    target: Inspected
    quick: bool
    repair: bool
    faults: list[Fault] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    samples: int = 0

    @property
    def store(self) -> Store:
        return self.target.store

    def dataset(self, manifest: Manifest) -> None:
        """Check a dataset, an unfinished build, or one shard of either."""
        finished = self.target.state == "finished"
        # Nothing in a damaged pack file can be mended, so its shards are not read.
        lost = self._pack_files()
        shards = [shard for shard in manifest.shards if shard not in lost]
        # The files that are checked whole. A full check looks into the others.
        if not self.quick:
            files: Sequence[FileRef] = [*filter(None, [manifest.rejects]), *manifest.lineage]
        elif finished:
            files = manifest.files
        else:
            unpacked = (shard for shard in shards if shard not in self.target.packed_shards)
            files = [file for shard in unpacked for file in (shard.tar, shard.index)]
        self.faults += [Fault(file.path, problem) for file, problem in self._bad_files(files)]
        if self.quick:
            return
        self._attempt(MANIFEST_NAME, partial(LayoutSettings.of, manifest))
        self._attempt(manifest.tokenizer.file.path, partial(_check_tokenizer, self.store, manifest))

        ids = []
        columns: set[str] = set()
        bytes_done = 0
        with Progress(sum(shard.tar.size for shard in shards), "bytes") as progress:
            for chunk, its_shards in manifest.chunks() if finished else [(None, shards)]:
                for shard, sidecar in self._chunk(chunk, its_shards):
                    if sidecar is not None:
                        ids.append((shard.tar.path, sidecar.column("id")))
                        columns.update(sidecar.kept)
                    bytes_done += shard.tar.size
                    progress.update(bytes_done)
        self.faults += _repeated_ids(ids)
        all_were_read = finished and len(ids) == len(shards)
        if all_were_read and manifest.statistics.get("columns", []) != sorted(columns):
            problem = f"it does not name the columns that the samples have: {sorted(columns)}"
            self.faults.append(Fault(MANIFEST_NAME, problem))

    def lone_tar(self, size: int) -> None:
        """Check a tar that no dataset lists, by its sidecar and the hash in its name."""
        path = self.target.tar
        sidecar = self._table(sidecar_path(path), partial(read_lone_sidecar, self.store, path))
        if self.quick:
            if sidecar is None and not self.faults:
                url = self.target.url
                raise DatasetError(f"nothing records the size of {url}: leave out --quick")
            if sidecar is not None and size != tar_size(sidecar):
                self.faults.append(Fault(path, size_problem(size, tar_size(sidecar))))
            return
        checked = check_tar(TarWalk.of_stored(self.store, path, size), path, sidecar, None, None)
        self.faults += checked.faults
        self.samples = checked.samples
        self.notes.append("With no dataset above it, the tokenizer and codebook were not checked.")
        if sidecar is None and not named_hash(path):
            self.notes.append("With no sidecar and no hash in its name, it has no checksum.")
        if checked.table is not None:
            self.faults += _repeated_ids([(path, checked.table.column("id"))])
            self._compare_or_repair(sidecar_path(path), sidecar, checked.table)

    def _pack_files(self) -> set[Shard]:
        """Check each of a build's pack files whole, and return the shards of the damaged ones."""
        progress = self.target.progress
        if progress is None:
            return set()
        markers = {marker.pile: marker for marker in progress.markers if marker.pile}
        lost: set[Shard] = set()
        for file, problem in self._bad_files([*markers]):
            marker = markers[file]
            remedy = f"delete {progress.plan.marker_path(marker.unit)} and run the build again"
            self.faults.append(Fault(file.path, f"{problem}: {remedy}"))
            lost.update(marker.shards[number] for number in marker.piled)
        return lost

    def _bad_files(self, files: Sequence[FileRef]) -> Iterator[tuple[FileRef, str]]:
        """Those of the files that are missing or have another size or, unless `quick`, hash."""

        def problem_of(file: FileRef) -> str:
            try:
                size = self.store.size(file.path)
            except MissingFileError:
                return _MISSING
            if size != file.size:
                return size_problem(size, file.size)
            return "" if self.quick or is_intact(self.store, file) else WRONG_HASH

        with self._threads() as threads:
            problems = tracked(threads.map(problem_of, files), len(files), "files")
            yield from (found for found in zip(files, problems, strict=True) if found[1])

    def _chunk(
        self, chunk: IndexChunk | None, shards: Sequence[Shard]
    ) -> Iterator[tuple[Shard, Table | None]]:
        """Check some shards, and the chunk of the index that covers them if there is one.

        Yields each shard with the sidecar that its tar gives, or `None` if that is damaged.
        """
        starts = [0, *accumulate(shard.samples for shard in shards)]
        columns = {chunk.counts: COUNT_COLUMNS, chunk.keys: KEY_COLUMNS} if chunk else {}
        tables = {}
        for file, names in columns.items():
            read = partial(read_table, self.store, file, names, starts[-1])
            if (table := self._table(file.path, read)) is not None:
                tables[file] = table
        to_repair = [file for file in columns if self.repair and file not in tables]

        def check(number: int) -> tuple[_Check, Table | None]:
            rows = slice(starts[number], starts[number + 1])
            indexed = {file.path: table.take(rows) for file, table in tables.items()}
            # Each shard has findings of its own, so that threads do not decide their order.
            own = _Check(self.target, self.quick, self.repair)
            return own, own._shard(shards[number], indexed)

        sidecars = []
        with self._threads() as threads:
            results = threads.map(check, range(len(shards)))
            for shard, (own, sidecar) in zip(shards, results, strict=True):
                self.faults += own.faults
                self.repaired += own.repaired
                self.samples += own.samples
                if to_repair and sidecar is not None:
                    sidecars.append(sidecar)
                yield shard, sidecar
        if len(sidecars) == len(shards):
            for file in to_repair:
                self._compare_or_repair(file.path, None, join_tables(sidecars, columns[file]), file)

    def _shard(self, shard: Shard, indexed: dict[str, Table]) -> Table | None:
        """Check a tar and its sidecar. `indexed` has its rows of its chunk's tables, by path."""
        path = shard.tar.path
        sidecar = self._table(shard.index.path, partial(self.target.read_sidecar, shard))
        place = self.target.place_of(shard)
        packed = place.file != shard.tar
        size = place.size if packed else self._attempt(path, partial(self.store.size, path))
        if size is None:
            return None
        walk = TarWalk.of_stored(self.store, place.file.path, size, place.offset)
        listed = sidecar
        if sidecar is None and len(indexed) == 2:
            counts, keys = indexed.values()
            listed = Table({**counts.stored, **keys.stored})

        checked = check_tar(walk, path, listed, shard, self.target.manifest)
        sha256 = walk.digest.hexdigest()
        if sha256 != shard.tar.sha256 and sha256 in self.target.tars_by_hash:
            other = self.target.tars_by_hash[sha256]
            self.faults.append(Fault(path, f"it is swapped: it has the content of {other}"))
        self.faults += checked.faults
        self.samples = checked.samples
        if checked.table is None:
            return None
        # A sidecar in a pack file is no file of its own, and cannot be written again.
        if sidecar is not None or not packed:
            self._compare_or_repair(shard.index.path, sidecar, checked.table, shard.index)
        for table_path, table in indexed.items():
            self.faults += disagreements(table_path, table, checked.table)
        return checked.table

    def _compare_or_repair(
        self, path: str, stored: Table | None, true: Table, recorded: FileRef | None = None
    ) -> None:
        """Compare a stored table with the one that its tars give.

        Where it could not be read, a repair writes `true`, but only with the `recorded` bytes.
        """
        if stored is not None:
            self.faults += disagreements(path, stored, true)
        elif self.repair:
            data = encode_table(true.as_recorded(recorded) if recorded else true)
            if recorded is None or FileRef.of(path, data) == recorded:
                self.store.write(path, data)
                self.faults = [fault for fault in self.faults if fault.file != path]
                self.repaired.append(path)

    def _table(self, path: str, read: Callable[[], Table | None]) -> Table | None:
        """Attempt `read`, and decode the kept columns, which reading does not."""

        def read_whole() -> Table | None:
            table = read()
            if table is not None:
                for name in table.kept:
                    table.kept_values(name)
            return table

        return self._attempt(path, read_whole)

    def _attempt(self, path: str, read: Callable[[], T]) -> T | None:
        """What `read` gives, or `None` if it finds the file `path` damaged or missing.

        A store that fails stops the run, since that says nothing of the data.
        """
        try:
            return read()
        except StoreError:
            raise
        except MissingFileError:
            self.faults.append(Fault(path, _MISSING))
        except DatasetError as error:
            self.faults.append(Fault(path, str(error).replace(self.store.describe(path), "it")))
        return None

    def _threads(self) -> CancellableExecutor:
        """Reading whole files takes memory, so fewer threads do that than ask for sizes."""
        concurrency = self.store.concurrency
        return CancellableExecutor(concurrency if self.quick else min(8, concurrency))


def _check_tokenizer(store: Store, manifest: Manifest) -> None:
    info = manifest.tokenizer
    vocabulary = read_vocabulary(store, manifest)
    named = {token: vocabulary.added.get(token) for token in info.control_ids}
    same = vocabulary.size == info.vocab_size and vocabulary.control_ids | named == info.control_ids
    if not same or not all(0 <= token < vocabulary.size for token in (info.pad_id, info.eos_id)):
        raise DatasetError(f"its size or its special ids are not those in {MANIFEST_NAME}")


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
        remedy = "; --repair-index remakes an index from an intact tar" if indexes else ""
        yield f"FAILED: {where}. Copy them again from an intact dataset, or build again{remedy}."
    elif answer["quick"]:
        yield f"OK: every file has its size ({shards}); no content was read"
    else:
        yield f"OK: {counted(answer['samples'], 'sample')} in {shards}"
