"""`--repair`: making a finished dataset's missing or damaged files again.

Of a damaged shard, the samples that still match their checksums are kept, and only the others are
built. If those come out with other bytes, as a GPU's codes may, the shard gets a new name and
`dataset.json` is replaced.
"""

import hashlib
import posixpath
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from wds_build.output.gather import read_sidecars, write_piece, write_shard_tables
from wds_build.run.agreement import check_same_settings
from wds_build.run.existing import Base
from wds_build.run.job import Job
from wds_build.run.launch import BuildPart
from wds_build.run.remake import Remaker, members_of, shard_of
from wds_load.errors import DatasetError, MissingFileError, UsageError
from wds_load.format import FORMAT_VERSION, tar
from wds_load.format.index import COUNT_COLUMNS, KEY_COLUMNS, Table
from wds_load.format.manifest import MANIFEST_NAME, REJECTS_NAME, FileRef, Manifest, Piece, Shard
from wds_load.index.dataset_files import encode_manifest, read_file, read_sidecar, read_table
from wds_load.storage import Store, Transfers
from wds_load.terminal import Progress, counted, printable

_RANGE_BYTES = 8 << 20


def repair(job: Job, part: BuildPart) -> None:
    out, base = job.out, Base.read(job.out)
    if job.append or part.count > 1:
        raise UsageError("--repair runs by itself: in one process, and without --append")
    if (old := base.manifest) is None:
        raise DatasetError(f"{out.url} has no {MANIFEST_NAME}: run the build without --repair")
    check_same_settings(job, old)
    if not (damaged := _find_damage(out, old.files)):
        print(f"{printable(out.url)} is sound: there is nothing to repair")
        return
    if old.tokenizer.file in damaged:
        out.write(old.tokenizer.file.path, job.drafter.model.vocabulary.definition.encode())

    mender, shards, pieces = _Mender(job, old, damaged), list[Shard](), []
    for piece, listed in old.pieces():
        before = [*listed]
        after = [mender.shard(piece, before, number) for number in range(len(before))]
        whole = after == before and not damaged & {piece.counts, piece.keys}
        pieces.append(piece if whole else _repair_piece(out, piece, after))
        shards += after
    new = replace(old, shards=shards, index=tuple(pieces), repaired=mender.repaired)
    if changed := shards != [*old.shards] or new.index != old.index:
        tables = write_shard_tables(out, shards)
        content = encode_manifest(replace(new, shard_tables=tables, format_version=FORMAT_VERSION))
        if not out.swap(MANIFEST_NAME, content, base.data):
            raise DatasetError(f"something else changed {out.url} during this repair: run it again")
        kept = {file.path for file in new.files}
        # Readers that go by a pattern of names would find the replaced shards too.
        for path in {f.path for shard in old.shards for f in (shard.tar, shard.index)} - kept:
            out.delete(path)
    if old.rejects in damaged:
        _repair_rejects(out, old)
    print(f"repaired {counted(len(damaged), 'file')} of {printable(out.url)}")
    print(_outcome(old, new) if changed else "they are byte for byte what they were")


def _find_damage(out: Store, files: Sequence[FileRef]) -> set[FileRef]:
    damaged, done = set(), 0
    with Transfers(out.concurrency) as pool, Progress(sum(f.size for f in files), "bytes") as bar:
        for file, sound in zip(files, pool.map(partial(_is_sound, out), files), strict=True):
            bar.update(done := done + file.size)
            if not sound:
                damaged.add(file)
    return damaged


def _is_sound(out: Store, file: FileRef) -> bool:
    if not out.exists(file.path) or out.size(file.path) != file.size:
        return False
    digest = hashlib.sha256()
    for start in range(0, file.size, _RANGE_BYTES):
        digest.update(out.read_range(file.path, start, min(start + _RANGE_BYTES, file.size)))
    return digest.hexdigest() == file.sha256


class _Mender:
    def __init__(self, job: Job, manifest: Manifest, damaged: Collection[FileRef]) -> None:
        self._out, self._manifest, self._damaged = job.out, manifest, damaged
        self._remaker, self.repaired = Remaker(job, manifest), dict(manifest.repaired)

    def shard(self, piece: Piece, shards: Sequence[Shard], number: int) -> Shard:
        """One of a piece's shards, once both its files are sound."""
        old, listing, remains = shards[number], None, b""
        if old.tar not in self._damaged and old.index not in self._damaged:
            return old
        with suppress(MissingFileError):
            remains = self._out.read(old.tar.path)
        if old.tar in self._damaged:
            members = self._members(old, remains, listing := self._listing(piece, shards, number))
        else:
            members = [member for _, member in members_of(remains)]
        new, table, files = shard_of(old, members)
        if listing and new.tar != old.tar:
            self._remaker.check_same_samples(old, listing, table)
            # The order of an epoch follows from the samples' sizes, and not from their bytes.
            if np.array_equal(listing.column("size"), table.column("size")):
                self.repaired[new.tar.sha256] = self._manifest.identity(old)
        for file, data in files.items():
            if file in self._damaged or file not in (old.tar, old.index):
                self._out.write(file.path, data)
        return new

    def _listing(self, piece: Piece, shards: Sequence[Shard], number: int) -> Table:
        """The counts and keys of a shard's samples: from its sidecar, or else from the index."""
        out, shard = self._out, shards[number]
        if shard.index not in self._damaged:
            return read_sidecar(out, shard)
        if piece.counts in self._damaged or piece.keys in self._damaged:
            raise DatasetError(
                f"{out.describe(shard.tar.path)} is lost with its sidecar and its part of the "
                "index, so nothing says which rows it held: build the dataset again"
            )
        first, total = (sum(each.samples for each in some) for some in (shards[:number], shards))
        counts = read_table(out, piece.counts, COUNT_COLUMNS, total)
        keys = read_table(out, piece.keys, KEY_COLUMNS, total)
        both = Table({**counts.stored, **keys.stored}, keys.files)
        return both.take(slice(first, first + shard.samples))

    def _members(self, shard: Shard, remains: bytes, listing: Table) -> list[bytes]:
        """The members that are sound in what is left of a shard, and the others made again."""
        ends = tar.member_bytes(listing.column("size")).cumsum().tolist()
        members = [remains[start:end] for start, end in pairwise([0, *ends])]
        checksums = np.array([*map(tar.member_checksum, members)], np.uint64)
        lost = np.flatnonzero(checksums != listing.column("checksum"))
        print(f"{shard.tar.path}: building {len(lost):,} of its {counted(shard.samples, 'sample')}")
        made = self._remaker.members(shard, listing.take(lost)) if len(lost) else []
        for place, member in zip(lost, made, strict=True):
            members[place] = member
        return members


def _repair_piece(out: Store, old: Piece, shards: Sequence[Shard]) -> Piece:
    return write_piece(out, [*read_sidecars(out, shards)], posixpath.dirname(old.keys.path))


def _repair_rejects(out: Store, manifest: Manifest) -> None:
    assert manifest.rejects
    copy = replace(manifest.rejects, path=REJECTS_NAME)
    if not _is_sound(out, copy):
        raise DatasetError(
            f"{out.describe(manifest.rejects.path)} is lost with its copy, {REJECTS_NAME}. Every "
            "sample is sound now, but only a new build can list the rejects again"
        )
    out.write(manifest.rejects.path, read_file(out, copy))


def _outcome(old: Manifest, new: Manifest) -> str:
    changed = [(a, b) for a, b in zip(old.shards, new.shards, strict=True) if a.tar != b.tar]
    same_order = all(old.identity(before) == new.identity(after) for before, after in changed)
    return (
        f"{counted(len(changed), 'shard')} came out with other bytes, as under another GPU or "
        "release, or from an image file that was edited since. "
        f"So {MANIFEST_NAME} was replaced: restart any loader that has it open. "
        + ("Saved states still load." if same_order else "Saved states will be refused.")
    )
