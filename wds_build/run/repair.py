"""`--repair`: making a finished dataset's missing or damaged files again.

Of a damaged shard, the samples that still match their checksums are kept, and only the others are
built. If those come out with other bytes, as a GPU's codes may, the shard gets a new name and
`dataset.json` is replaced.
"""

import posixpath
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from wds_build.pipeline.pipeline import BuiltSample, Pipeline, Result
from wds_build.rewrite.datasets import (
    BuiltDataset,
    Lineage,
    is_outdated,
    is_rewrite,
    is_shard,
    read_either,
)
from wds_build.run.agreement import check_same_settings
from wds_build.run.changes import ContentCheck, refuse_changes, reuse_remedy, source_changes
from wds_build.run.devices import (
    BuildPart,
    choose_devices,
    choose_workers,
)
from wds_build.run.finish import read_sidecars, write_index_chunk, write_shard_tables
from wds_build.run.job import Job, make_units, scan_sources
from wds_build.run.shards import FileBuffer, close_shard
from wds_build.run.worker import build_samples, open_pipeline
from wds_load.errors import DatasetError, MissingFileError, UsageError
from wds_load.format import FORMAT_VERSION, tar
from wds_load.format.manifest import (
    MANIFEST_NAME,
    REJECTS_NAME,
    FileRef,
    IndexChunk,
    Manifest,
    Shard,
)
from wds_load.format.progress import Unit
from wds_load.format.record import IMAGE_HASH_KEYS, encode_sample
from wds_load.format.sample import Sample
from wds_load.format.tables import COUNT_COLUMNS, KEY_COLUMNS, OPTIONAL_COLUMNS, Table
from wds_load.index.dataset_files import encode_manifest, read_file, read_sidecar, read_table
from wds_load.index.ids import keys_in
from wds_load.index.integrity import is_intact, members_of, sidecar_of_members
from wds_load.storage import CancellableExecutor, Store
from wds_load.terminal import counted, printable, tracked

# The columns that a rebuilt sample must keep. Another GPU's codes, or another release's records,
# may change its size and checksum. The split score stands for the first given image, whose file is
# not in the hash of the source.
_STABLE_COLUMNS = [
    *(name for name in COUNT_COLUMNS if name not in ("size", "checksum", *OPTIONAL_COLUMNS)),
    "split_score",
]


def repair(job: Job, part: BuildPart) -> None:
    out = job.out
    base = BuiltDataset.find(out)
    if job.config.append or part.count > 1:
        raise UsageError("--repair runs by itself: in one process, and without --append")
    if base is None:
        raise DatasetError(f"{out.url} has no {MANIFEST_NAME}: run the build without --repair")
    old = base.manifest
    check_same_settings(job, old)
    files = old.files
    with CancellableExecutor(out.concurrency) as pool:
        checks = tracked(pool.map(partial(is_intact, out), files), len(files), "files")
        damaged = {file for intact, file in zip(checks, files, strict=True) if not intact}
    if not damaged:
        print(f"{printable(out.url)} is sound: there is nothing to repair")
        return

    if old.tokenizer.file in damaged:
        out.write(old.tokenizer.file.path, job.model.vocabulary.definition.encode())
    for file in damaged.intersection(old.lineage):
        out.write(file.path, read_either(out, old.lineage))
    new = _ShardRepair(job, old, damaged).run()
    has_changed = list(new.shards) != list(old.shards) or new.index != old.index
    if has_changed:
        _replace_manifest(base, new)
    if old.rejects and old.rejects in damaged:
        _repair_rejects(out, old.rejects)
    print(f"repaired {counted(len(damaged), 'file')} of {printable(out.url)}")
    print(_describe_changes(old, new) if has_changed else "they are byte for byte what they were")


def _name_makers(job: Job) -> str:
    """The remedy where SOURCE alone does not give a rewritten dataset's samples."""
    return (
        "name as SOURCE all the datasets that it was made from, or its rows, with any --join. "
        "Build one that is gone again from its rows, and then run "
        + shlex.join(["wds-build", "DATASET...", job.out.url, "--repair"])
    )


def _replace_manifest(base: BuiltDataset, new: Manifest) -> None:
    out = base.store
    shard_tables = write_shard_tables(out, new.shards)
    data = encode_manifest(replace(new, shard_tables=shard_tables, format_version=FORMAT_VERSION))
    if not out.compare_and_swap(MANIFEST_NAME, data, base.data):
        raise DatasetError(f"something else changed {out.url} during this repair: run it again")
    # Readers that go by a pattern of names would otherwise find the replaced shards too.
    old_paths = {file.path for shard in base.manifest.shards for file in (shard.tar, shard.index)}
    for path in old_paths - {file.path for file in new.files}:
        out.delete(path)


def _repair_rejects(out: Store, file: FileRef) -> None:
    copy = replace(file, path=REJECTS_NAME)
    if not is_intact(out, copy):
        raise DatasetError(
            f"{out.describe(file.path)} is lost with its copy, {REJECTS_NAME}. Every "
            "sample is sound now, but only a new build can list the rejects again"
        )
    out.write(file.path, read_file(out, copy))


def _describe_changes(old: Manifest, new: Manifest) -> str:
    pairs = zip(old.shards, new.shards, strict=True)
    changed = [(before, after) for before, after in pairs if before.tar != after.tar]
    same_order = all(old.identity(before) == new.identity(after) for before, after in changed)
    return (
        f"{counted(len(changed), 'shard')} came out with other bytes, as under another GPU or "
        "release, or from an image file that was edited since. "
        f"So {MANIFEST_NAME} was replaced: restart any loader that has it open. "
        + ("Saved states still load." if same_order else "Saved states will be refused.")
    )


class _ShardRepair:
    """Writes the damaged shards, sidecars and index chunks again."""

    def __init__(self, job: Job, manifest: Manifest, damaged: Collection[FileRef]) -> None:
        self._job = job
        self._out = job.out
        self._manifest = manifest
        self._damaged = damaged
        self._rebuilder = _SampleRebuilder(job, manifest)
        # By a rebuilt tar's hash, the hash of the one that it stands for in an epoch's order.
        self._repaired = dict(manifest.repaired)

    def run(self) -> Manifest:
        """Returns the manifest that names the files as they now are."""
        shards: list[Shard] = []
        chunks = []
        for chunk, listed in self._manifest.chunks():
            before = list(listed)
            after = [self._repair_shard(chunk, before, number) for number in range(len(before))]
            if after != before or self._is_damaged(chunk.counts, chunk.keys):
                sidecars = list(read_sidecars(self._out, after))
                chunk = write_index_chunk(self._out, sidecars, posixpath.dirname(chunk.keys.path))
            chunks.append(chunk)
            shards += after
        return replace(self._manifest, shards=shards, index=tuple(chunks), repaired=self._repaired)

    def _is_damaged(self, *files: FileRef) -> bool:
        return any(file in self._damaged for file in files)

    def _repair_shard(self, chunk: IndexChunk, shards: Sequence[Shard], number: int) -> Shard:
        """Make both files of one of a chunk's shards intact, and return it as it then is."""
        old = shards[number]
        if self._is_damaged(old.tar):
            old_table = self._read_table(chunk, shards, number)
            members = self._recover_members(old, old_table)
        elif self._is_damaged(old.index):
            old_table = None
            members = [member.data for member in members_of(self._out.read(old.tar.path))]
        else:
            return old

        buffer = FileBuffer()
        for member in members:
            buffer.write(member)
        sidecar = sidecar_of_members(members).as_recorded(old.index)
        closed = close_shard(old.task, old.split, buffer, sidecar)
        new = closed.shard
        if old_table is not None and new.tar != old.tar:
            self._rebuilder.check_source(old_table)
            _check_same_samples(self._job, old, old_table, closed.table)
            # The order of an epoch follows from the samples' sizes, and not from their bytes.
            if np.array_equal(old_table.column("size"), closed.table.column("size")):
                self._repaired[new.tar.sha256] = self._manifest.identity(old)
        if new.tar != old.tar or self._is_damaged(old.tar):
            closed.tar.store(self._out, new.tar.path)
        if new.index != old.index or self._is_damaged(old.index):
            self._out.write(new.index.path, closed.sidecar)
        return new

    def _read_table(self, chunk: IndexChunk, shards: Sequence[Shard], number: int) -> Table:
        """The counts and keys of a shard's samples: from its sidecar, or else from the index."""
        shard = shards[number]
        if not self._is_damaged(shard.index):
            return read_sidecar(self._out, shard)
        if self._is_damaged(chunk.counts, chunk.keys):
            raise DatasetError(
                f"{self._out.describe(shard.tar.path)} is lost with its sidecar and its part of "
                "the index, so nothing says which rows it held. To go on, "
                + reuse_remedy(self._job.config)
            )
        first = sum(other.samples for other in shards[:number])
        total = sum(other.samples for other in shards)
        counts = read_table(self._out, chunk.counts, COUNT_COLUMNS, total)
        keys = read_table(self._out, chunk.keys, KEY_COLUMNS, total)
        both = Table({**counts.stored, **keys.stored}, keys.files)
        return both.take(slice(first, first + shard.samples))

    def _recover_members(self, shard: Shard, table: Table) -> list[bytes]:
        """A damaged tar's members: those that match their checksums, and the others built again."""
        try:
            remains = self._out.read(shard.tar.path)
        except MissingFileError:
            remains = b""
        ends = tar.member_bytes(table.column("size")).cumsum().tolist()
        members = [remains[start:end] for start, end in pairwise([0, *ends])]
        checksums = np.array([tar.member_checksum(member) for member in members], np.uint64)
        lost = np.flatnonzero(checksums != table.column("checksum"))
        print(f"{shard.tar.path}: building {len(lost):,} of its {counted(shard.samples, 'sample')}")
        if len(lost):
            rebuilt = self._rebuilder.members(shard, table.take(lost))
            for index, member in zip(lost, rebuilt, strict=True):
                members[index] = member
        return members


def _check_same_samples(job: Job, shard: Shard, before: Table, after: Table) -> None:
    if before.kept != after.kept:
        remedy = _name_makers(job)
        raise DatasetError(f"{shard.tar.path} comes out with other columns than it had: {remedy}")
    for name in _STABLE_COLUMNS:
        differing = np.flatnonzero(before.column(name) != after.column(name))
        if len(differing):
            raise DatasetError(
                f"the sample {before.sample_ids(differing)[0]} of {shard.tar.path} comes out "
                f"with other {name} than it had: the rules of this release, a file that its "
                "row names, a plug-in or the video decoder has changed. Undo that, or "
                + reuse_remedy(job.config)
            )


class _SampleRebuilder:
    """Builds samples again from their rows. It loads the encoder only when it is first needed."""

    def __init__(self, job: Job, manifest: Manifest) -> None:
        self._job = job.with_options(on_error="skip", strict=False)
        self._manifest = manifest
        # A sample is known by its content, so any dataset that has it will do.
        self._from_datasets = bool(job.inputs)
        self._is_rewrite = is_rewrite(manifest)
        paths = {file.path for file in Lineage.read(job.out, manifest).files}
        self._files = [f for f in job.source.files if self._from_datasets or f.path in paths]
        self._source_is_checked = False

    def members(self, shard: Shard, keys: Table) -> list[bytes]:
        """The tar members of those samples of `shard` that `keys` lists."""
        members = self._build(self._job, shard, keys)
        if not all(members) and self._job.config.split != shard.split:
            # An append may have given its files a --split of their own.
            members = self._build(self._job.with_options(split=shard.split), shard, keys)
        if all(members):
            return members
        self.check_source(keys)
        missing = members.index(b"")
        file = keys.files[keys.column("file")[missing]]
        if self._is_rewrite or self._from_datasets:
            raise DatasetError(
                f"SOURCE does not give the sample {keys.sample_ids()[missing]} that "
                f"{shard.tar.path} had, from row {keys.column('row')[missing]} of {file}: "
                + _name_makers(self._job)
            )
        raise DatasetError(
            f"{file}, row {keys.column('row')[missing]} no longer gives the sample that "
            f"{shard.tar.path} had. --dry-run shows the rows that are bad. Or "
            + reuse_remedy(self._job.config)
        )

    def check_source(self, keys: Table) -> None:
        """Refuse a source that has changed. It may read every row, so it is done only on need."""
        shards = {file.path for file in self._manifest.sources if is_shard(file.path)}
        lacks_shards = shards - {file.path for file in self._files}
        # With only ids to go by, another dataset's sample could pass for the lost one. And the
        # content does not cover the columns, so those must come from where they came before.
        is_blind = lacks_shards and b"" in keys_in(keys)["content"]
        is_stranger = self._from_datasets and lacks_shards == shards
        joined = set(self._job.source.recorded()["join"] or ())
        if is_blind or is_stranger or not joined <= set(self._manifest.settings.get("join") or ()):
            remedy = _name_makers(self._job)
            raise DatasetError(f"{self._job.out.url} was not made from this SOURCE alone: {remedy}")
        if self._source_is_checked or self._from_datasets:
            return
        job = self._job
        scanned = scan_sources(job.source, self._files)
        changes = source_changes(self._manifest.sources, scanned, whole=False)
        changes = changes or ContentCheck(job).of_dataset(self._manifest)
        heading = f"{job.out.url} was not built from this SOURCE"
        refuse_changes(changes, heading, f"Undo that, or {reuse_remedy(job.config)}")
        self._source_is_checked = True

    def _build(self, job: Job, shard: Shard, keys: Table) -> list[bytes]:
        """Each listed sample's member, or no bytes if the job does not give it for that shard.

        A merge may have changed its id, so a sample is found by its row and its content. The search
        goes on until each has its old checksum, since two datasets may have a row in common.
        """
        ids = keys.sample_ids()
        sizes, checksums = keys.column("size").tolist(), keys.column("checksum").tolist()
        contents = keys.column("content").tolist()
        # By source file and row, the numbers of the listed samples.
        wanted: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for number, file in enumerate(keys.column("file")):
            wanted[keys.files[file], keys.column("row").item(number)].append(number)
        members = [b""] * len(ids)
        found_sizes = [0] * len(ids)
        inexact = set(range(len(ids)))
        with closing(build_samples(job, self._pipeline, enumerate(self._units(wanted)))) as results:
            for sample in self._stored_forms(results):
                if (sample.task, sample.split) != (shard.task, shard.split):
                    continue
                numbers = wanted.get((sample.record["file"], sample.record["row"]), [])
                for number in inexact.intersection(numbers):
                    record = encode_sample(Sample(sample.record | {"id": ids[number]}))
                    member = tar.make_member(ids[number], record)
                    # It must do where the index has no content.
                    has_its_id = ids[number] == sample.sample_id and not any(contents[number])
                    if tar.member_checksum(member) == checksums[number]:
                        inexact.remove(number)
                    elif contents[number] != sample.content_hash and not has_its_id:
                        continue
                    # With other codes no form is exact, and the one of the old size is right.
                    is_better = len(record) == sizes[number] != found_sizes[number]
                    if number not in inexact or not members[number] or is_better:
                        members[number] = member
                        found_sizes[number] = len(record)
                if not inexact:
                    break
        return members

    def _stored_forms(self, results: Iterable[Result]) -> Iterator[Sample]:
        """The built samples. An earlier release's dataset may have them without hashes of media."""
        is_old = is_outdated(self._manifest)
        for built in (each for each in results if isinstance(each, BuiltSample)):
            if is_old:
                receipt = built.pending.receipt
                cells = {"row_hash": receipt.cells} if receipt.files else {}
                yield Sample(built.sample.record | dict.fromkeys(IMAGE_HASH_KEYS, b"") | cells)
            yield built.sample

    @cached_property
    def _pipeline(self) -> Pipeline:
        job = self._job
        threads = choose_workers(job.config, 1)
        return open_pipeline(job, self._manifest, choose_devices(job)[0], threads)

    def _units(self, places: Iterable[tuple[str, int]]) -> Sequence[Unit]:
        """Units that hold those rows of those source files."""
        # A rewritten dataset's samples name their first source, so all of this one is searched.
        if self._from_datasets:
            return make_units(self._job.source, self._files, self._job.config.limit)
        by_file = defaultdict(list)
        for path, row in places:
            by_file[path].append(row)
        if absent := by_file.keys() - {file.path for file in self._files}:
            usual = "give the SOURCE and the --source-root of its build"
            raise DatasetError(
                f"the lost samples came from {min(absent)}, which is not in SOURCE: "
                f"{_name_makers(self._job) if self._is_rewrite else usual}"
            )
        units = []
        for file in (file for file in self._files if file.path in by_file):
            # After a merge, the rows of another file of that name may lie beyond this one's end.
            end = self._job.source.scan(file).rows
            if rows := tuple(row for row in by_file[file.path] if row < end):
                units.append(Unit(file.path, min(rows), max(rows) + 1, cost=0, only=rows))
        return units
