"""Is it whole and right? Every checksum, index and sample.

It names each bad file and sample, and exits with status 1 if there is one.
"""

import argparse
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, Table, encode_table, join_tables
from wds_load.format.manifest import MANIFEST_NAME, FileRef, Manifest, Piece, Shard
from wds_load.format.progress import BuildProgress
from wds_load.index.dataset_files import read_sidecar, read_table, read_vocabulary
from wds_load.inspect.catalogs import read_lone_sidecar, sidecar_of, tar_size
from wds_load.inspect.output import Answer, emit
from wds_load.inspect.shard_check import (
    Checked,
    Fault,
    check_tar,
    disagreements,
    named_hash,
    size_problem,
)
from wds_load.inspect.target import Inspected, open_target
from wds_load.layout.settings import LayoutSettings
from wds_load.storage import Store, Transfers
from wds_load.storage.reader import StoreFile
from wds_load.terminal import Progress, counted, format_size

EXAMPLES = ("verify s3://bucket/cot", "verify cot --quick", "verify cot --repair-index")

T = TypeVar("T")


@dataclass
class _Findings:
    """What one run finds. A store that fails stops the run, since that says nothing of the data."""

    store: Store
    faults: list[Fault] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    samples: int = 0

    def attempt(self, path: str, read: Callable[[], T]) -> T | None:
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
        """Only with the very bytes that the dataset records."""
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
    found, manifest = _Findings(target.store), target.manifest
    if manifest is None:
        size = target.store.size(target.tar)
        _check_lone(found, target, size, flags.quick, flags.repair_index)
    else:
        size = sum(shard.tar.size for shard in manifest.shards)
        rest, finished = manifest, target.state == "finished"
        if target.progress:
            lost = set(_in_damaged_piles(found, target.progress, flags.quick))
            rest = dataclasses.replace(manifest, shards=[s for s in rest.shards if s not in lost])
        if flags.quick:
            _check_sizes(found, rest, finished)
        else:
            _check_dataset(found, rest, finished, flags.repair_index)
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


def _in_damaged_piles(found: _Findings, progress: BuildProgress, quick: bool) -> Iterator[Shard]:
    """Check each pile as one file. Nothing in a damaged one can be mended, so it is not read."""
    for marker in progress.markers:
        if (pile := marker.pile) is None:
            continue
        own = _Findings(found.store)
        own.attempt(pile.path, partial(_check_size if quick else _check_digest, own.store, pile))
        remedy = f"delete {progress.plan.marker_path(marker.unit)} and run the build again"
        for fault in own.faults:
            found.faults.append(Fault(pile.path, f"{fault.problem}: {remedy}"))
            yield from (marker.shards[place] for place in marker.piled)


def _check_sizes(found: _Findings, manifest: Manifest, finished: bool) -> None:
    store = found.store
    files = manifest.files if finished else [f for s in manifest.shards for f in (s.tar, s.index)]

    def check(file: FileRef) -> list[Fault]:
        own = _Findings(store)
        own.attempt(file.path, lambda: _check_size(store, file))
        return own.faults

    with Progress(len(files), "files") as progress, Transfers(store.concurrency) as threads:
        for done, faults in enumerate(threads.map(check, files), 1):
            found.faults += faults
            progress.update(done)


def _check_dataset(found: _Findings, manifest: Manifest, finished: bool, repair: bool) -> None:
    store, shards = found.store, manifest.shards
    found.attempt(MANIFEST_NAME, lambda: LayoutSettings.of(manifest))
    found.attempt(manifest.tokenizer.file.path, lambda: _check_tokenizer(store, manifest))
    if finished and (rejects := manifest.rejects):
        found.attempt(rejects.path, lambda: _check_digest(store, rejects))
    owners = {shard.tar.sha256: shard.tar.path for shard in shards}
    ids, columns, done = [], set[str](), 0
    with Progress(sum(shard.tar.size for shard in shards), "bytes") as progress:
        for piece, own in manifest.pieces() if finished else [(None, shards)]:
            for shard, faults, checked in _check_piece(found, manifest, piece, own, repair):
                if checked.sha256 != shard.tar.sha256 and checked.sha256 in owners:
                    problem = f"it is swapped: it has the content of {owners[checked.sha256]}"
                    faults.insert(0, Fault(shard.tar.path, problem))
                found.faults += faults
                found.samples += checked.samples
                if checked.table is not None:
                    ids.append((shard.tar.path, checked.table.column("id")))
                    columns.update(checked.table.kept)
                progress.update(done := done + shard.tar.size)
    found.faults += _duplicates(ids)
    whole = finished and len(ids) == len(shards)
    if whole and manifest.statistics.get("columns", []) != sorted(columns):
        problem = f"it does not name the columns that the samples have: {sorted(columns)}"
        found.faults.append(Fault(MANIFEST_NAME, problem))


def _check_piece(
    found: _Findings, manifest: Manifest, piece: Piece | None, shards: Sequence[Shard], repair: bool
) -> Iterator[tuple[Shard, list[Fault], Checked]]:
    """Check a piece of the index against its shards, and give what was found in each of those."""
    store = found.store
    starts = [0, *np.cumsum([shard.samples for shard in shards], dtype=object)]
    wanted = {piece.counts: COUNT_COLUMNS, piece.keys: KEY_COLUMNS} if piece else {}
    gathered = {file: _read_gathered(found, file, wanted[file], starts[-1]) for file in wanted}

    def check(number: int) -> tuple[_Findings, Checked]:
        rows = slice(starts[number], starts[number + 1])
        parts = {file.path: t.take(rows) for file, t in gathered.items() if t is not None}
        return _check_shard(store, manifest, shards[number], parts, repair)

    lost = [file for file, table in gathered.items() if table is None] if repair else []
    tables = []
    with Transfers(min(8, store.concurrency)) as threads:
        results = threads.map(check, range(len(shards)))
        for shard, (own, checked) in zip(shards, results, strict=True):
            found.repaired += own.repaired
            tables += [checked.table] if lost and checked.table is not None else []
            yield shard, own.faults, checked
    if tables and len(tables) == len(shards):
        for file in lost:
            found.repair(file.path, join_tables(tables, wanted[file]), file)


def _check_shard(
    store: Store, manifest: Manifest, shard: Shard, gathered: dict[str, Table], repair: bool
) -> tuple[_Findings, Checked]:
    own = _Findings(store)
    listed = sidecar = own.attempt(shard.index.path, lambda: _sound(read_sidecar(store, shard)))
    if sidecar is None and len(gathered) == 2:
        listed = Table({n: v for table in gathered.values() for n, v in table.stored.items()})
    checked = check_tar(store, shard.tar.path, listed, shard, manifest)
    own.faults += checked.faults
    if checked.table is not None:
        if sidecar is None and repair:
            own.repair(shard.index.path, checked.table, shard.index)
        for path, table in {shard.index.path: sidecar, **gathered}.items():
            own.faults += () if table is None else disagreements(path, table, checked.table)
    return own, checked


def _check_lone(found: _Findings, target: Inspected, size: int, quick: bool, repair: bool) -> None:
    index = sidecar_of(target.tar)
    sidecar = found.attempt(index, lambda: read_lone_sidecar(target.store, target.tar))
    if quick:
        if sidecar is not None:
            if size != (expected := tar_size(sidecar)):
                found.faults.append(Fault(target.tar, size_problem(size, expected)))
        elif not found.faults:
            raise DatasetError(f"nothing records the size of {target.url}: leave out --quick")
        return
    checked = check_tar(target.store, target.tar, sidecar, None, None)
    found.faults += checked.faults
    found.samples = checked.samples
    found.notes.append("With no dataset above it, the tokenizer and codebook were not checked.")
    if sidecar is None and not named_hash(target.tar):
        found.notes.append("With no sidecar and no hash in its name, it has no checksum to check.")
    if checked.table is not None:
        found.faults += _duplicates([(target.tar, checked.table.column("id"))])
        if sidecar is not None:
            found.faults += disagreements(index, sidecar, checked.table)
        elif repair:
            found.repair(index, checked.table, None)


def _read_gathered(
    found: _Findings, file: FileRef, columns: Sequence[str], samples: int
) -> Table | None:
    return found.attempt(file.path, lambda: _sound(read_table(found.store, file, columns, samples)))


def _sound(table: Table) -> Table:
    """Reading a table does not decode its kept columns, so this does."""
    for name in table.kept:
        table.kept_values(name)
    return table


def _check_tokenizer(store: Store, manifest: Manifest) -> None:
    info, words = manifest.tokenizer, read_vocabulary(store, manifest)
    control = words.control_ids | {token: words.added.get(token) for token in info.control_ids}
    same = (words.size, control) == (info.vocab_size, info.control_ids)
    if not same or not all(0 <= token < words.size for token in (info.pad_id, info.eos_id)):
        raise DatasetError(f"its size or its special ids are not those in {MANIFEST_NAME}")


def _check_size(store: Store, file: FileRef) -> None:
    if (size := store.size(file.path)) != file.size:
        raise DatasetError(size_problem(size, file.size))


def _check_digest(store: Store, file: FileRef) -> None:
    digest, reader = hashlib.sha256(), StoreFile(store, file.path, store.size(file.path))
    while data := reader.read(8 << 20):
        digest.update(data)
    if digest.hexdigest() != file.sha256:
        raise DatasetError("it does not match its SHA-256")


def _duplicates(shards: Sequence[tuple[str, NDArray[np.void]]]) -> Iterator[Fault]:
    if not shards:
        return
    ids = np.concatenate([own for _, own in shards])
    ends = np.cumsum([len(own) for _, own in shards])
    order = np.argsort(ids.view("S12"), kind="stable")
    for row in order[1:][ids[order[1:]] == ids[order[:-1]]].tolist():
        path = shards[int(np.searchsorted(ends, row, "right"))][0]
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
