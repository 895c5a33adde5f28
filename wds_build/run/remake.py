"""Building some samples of a finished dataset a second time, and a shard from its members."""

import io
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import numpy as np

from wds_build.output.shard_writer import PackedShard
from wds_build.output.timings import read_timings
from wds_build.pipeline.pipeline import Pipeline
from wds_build.run.changes import ContentCheck, refuse, source_changes
from wds_build.run.devices import choose_devices, choose_patch_budget, choose_workers, load_encoder
from wds_build.run.job import Job
from wds_build.run.units import make_units, survey_sources
from wds_build.run.worker import build_units
from wds_load.errors import DatasetError
from wds_load.format import tar
from wds_load.format.encoding import decode_sample
from wds_load.format.index import COUNT_COLUMNS, Table, encode_table, make_sidecar, sidecar_entry
from wds_load.format.manifest import FileRef, Manifest, Shard, shard_stem
from wds_load.format.progress import Unit
from wds_load.storage import open_store

# What another GPU's codes, or another release's records, may change of a sample.
_MAY_DIFFER = ("size", "checksum")


class Remaker:
    """Builds listed samples again. It loads the encoder and checks the source only on need."""

    def __init__(self, job: Job, manifest: Manifest) -> None:
        self._job, self._manifest = replace(job, skip_bad_rows=True, strict=False), manifest
        self._built = {file.path for file in manifest.sources}
        self._files = [file for file in job.source.files if file.path in self._built]
        self._source_is_checked = False

    def members(self, shard: Shard, keys: Table) -> list[bytes]:
        """The tar members of the samples of `shard` that `keys` lists."""
        own = self._job.splits
        # An append may have given its files a --split of their own.
        for splits in dict.fromkeys([own, replace(own, split=shard.split)]):
            found = self._build(replace(self._job, splits=splits), shard.split, keys)
            if all(found):
                return found
        self._check_source()
        place = found.index(b"")
        raise DatasetError(
            f"{keys.files[keys.column('file')[place]]}, row {keys.column('row')[place]} no longer "
            f"gives the sample that {shard.tar.path} had. --dry-run shows the rows that are bad."
        )

    def check_same_samples(self, shard: Shard, before: Table, after: Table) -> None:
        """Refuse samples with other bytes unless their rows and their counts are unchanged."""
        self._check_source()
        # The split score is a hash of the first given image, whose file the source's hash omits.
        for name in (*COUNT_COLUMNS, "split_score"):
            differing = np.flatnonzero(before.column(name) != after.column(name))
            if len(differing) and name not in _MAY_DIFFER:
                raise DatasetError(
                    f"the sample {before.sample_ids(differing)[0]} of {shard.tar.path} comes out "
                    f"with other {name} than it had: a file that its row names, a plug-in or the "
                    "video decoder has changed. Undo that, or build the dataset again."
                )

    def _build(self, job: Job, split: str, keys: Table) -> list[bytes]:
        """Each listed sample's member, or no bytes if the job does not give it in that split."""
        found = dict.fromkeys(keys.sample_ids(), b"")
        units = enumerate(self._units(keys))
        with closing(build_units(job, self._pipeline, units, lambda _: None)) as made:
            for packed in (item for item in made if isinstance(item, PackedShard)):
                with tempfile.TemporaryDirectory() as folder:
                    scratch = open_store(folder)
                    stored = packed.store(scratch)
                    data = scratch.read(stored.tar.path)
                if stored.split == split:
                    found |= {name: member for name, member in members_of(data) if name in found}
                if all(found.values()):
                    break
        return [*found.values()]

    @cached_property
    def _pipeline(self) -> Pipeline:
        job, device = self._job, choose_devices(self._job)[0]
        encoder = load_encoder(job, device, self._manifest.settings.get("dtype"))
        budget = choose_patch_budget(job, device)
        return Pipeline(job.drafter, encoder, choose_workers(job, 1), budget)

    def _units(self, keys: Table) -> Sequence[Unit]:
        rows: dict[str, list[int]] = {}
        for file, row in zip(keys.column("file"), keys.column("row").tolist(), strict=True):
            rows.setdefault(keys.files[file], []).append(row)
        # A rewritten dataset's samples name their first source, so all of this one is searched.
        if not rows.keys() <= self._built:
            return make_units(self._job.source, self._files, self._job.limit)
        if absent := rows.keys() - {file.path for file in self._files}:
            raise DatasetError(
                f"the lost samples came from {min(absent)}, which is not in SOURCE: "
                "give the SOURCE and the --source-root of its build"
            )
        return [Unit(file, min(own), max(own) + 1, 0, tuple(own)) for file, own in rows.items()]

    def _check_source(self) -> None:
        if not self._source_is_checked:
            job, built = self._job, self._manifest.sources
            units, stamps = (
                make_units(job.source, self._files, job.limit),
                read_timings(job.out).stamps,
            )
            changes = source_changes(built, survey_sources(job.source, self._files), whole=False)
            refuse(
                changes or ContentCheck(job.source).of_files(built, units, stamps),
                f"{job.out.url} was not built from this SOURCE",
                "Undo that, or build the dataset again.",
            )
        self._source_is_checked = True


def members_of(archive: bytes) -> Iterator[tuple[str, bytes]]:
    """Each sample's id and whole member, in a sound shard."""
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as entries:
        for entry in entries:
            end = entry.offset + tar.member_bytes(entry.size)
            yield entry.name.partition(".")[0], archive[entry.offset : end]


def shard_of(like: Shard, members: Sequence[bytes]) -> tuple[Shard, Table, dict[FileRef, bytes]]:
    """The shard that holds these members, its sidecar's table, and its two files' contents."""
    entries, offset = [], tar.BLOCK
    for member in members:
        size = tarfile.TarInfo.frombuf(member[: tar.BLOCK], "ascii", "strict").size
        sample = decode_sample(member[tar.BLOCK : tar.BLOCK + size])
        entries.append(sidecar_entry(sample, offset, size, tar.member_checksum(member)))
        offset += len(member)
    table = make_sidecar(entries)
    archive, sidecar = b"".join([*members, tar.END]), encode_table(table)
    unnamed = FileRef.of("shard", archive)
    stem = shard_stem(like.split, like.task, unnamed.sha256)
    file, index = replace(unnamed, path=f"{stem}.tar"), FileRef.of(f"{stem}.index", sidecar)
    shard = replace(like, tar=file, index=index)
    return shard, table, {file: archive, index: sidecar}
