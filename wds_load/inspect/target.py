"""What a location is: a dataset, an unfinished build, or one tar, perhaps within either.

Each is opened as a `Catalog`, so that subcommands need not care.
"""

import argparse
import os
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format import tar
from wds_load.format.manifest import (
    NO_CODES,
    FileRef,
    Geometry,
    Manifest,
    Shard,
    TokenizerInfo,
    VisionInfo,
)
from wds_load.format.progress import BuildProgress, FileRange, PartialShard
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.format.tables import SIDECAR_COLUMNS, Table, decode_table, make_sidecar
from wds_load.index.build_files import read_partial_sidecar, read_progress
from wds_load.index.catalog import Catalog, ChunkReader
from wds_load.index.dataset_files import read_manifest, read_sidecar
from wds_load.index.filters import parse_where
from wds_load.index.integrity import Gap, Member, TarWalk, check_identity
from wds_load.index.selection import Selection
from wds_load.layout.vocabulary import Vocabulary
from wds_load.reading.samples import read_samples
from wds_load.storage import Store, open_parent, open_store, redact, scheme_of
from wds_load.terminal import tracked

_NO_FILE = FileRef.of("none", b"")
_SHARD_PATH = re.compile(r"(.*)/(shards/[^/]+/[^/]+/[^/]+\.tar)")


@dataclass(frozen=True)
class Inspected:
    """What a subcommand was given to look into."""

    url: str
    state: Literal["finished", "unfinished", "tar"]
    store: Store
    #: For one tar of a dataset, it lists only that. `None` for a *lone* tar, which none lists.
    manifest: Manifest | None
    #: A lone tar's name in `store`.
    tar: str = ""
    progress: BuildProgress | None = None

    @cached_property
    def tars_by_hash(self) -> dict[str, str]:
        shards = self.manifest.shards if self.manifest else ()
        return {shard.tar.sha256: shard.tar.path for shard in shards}

    @cached_property
    def packed_shards(self) -> dict[Shard, PartialShard]:
        """An unfinished build's shards that lie in pack files, and where they lie."""
        partials = self.progress.partial_shards if self.progress else []
        return {own.shard: own for own in partials if own.is_packed}

    def place_of(self, shard: Shard) -> FileRange:
        packed = self.packed_shards.get(shard)
        return packed.tar if packed else FileRange.whole(shard.tar)

    def read_sidecar(self, shard: Shard) -> Table:
        if packed := self.packed_shards.get(shard):
            return read_partial_sidecar(self.store, packed)
        return read_sidecar(self.store, shard)

    @cached_property
    def catalog(self) -> Catalog:
        if self.manifest is None:
            return _lone_catalog(self.store, self.tar)
        if self.state == "finished":
            return Catalog([(self.store, self.manifest)])
        if not self.manifest.shards:
            raise DatasetError(f"the build in {self.url} has not yet finished any sample")
        # There is no gathered index, so each shard's sidecar is a chunk.
        chunks = []
        stored = []
        for shard in self.manifest.shards:
            read = partial(self.read_sidecar, shard)
            place = self.place_of(shard)
            chunks.append(ChunkReader(self.store, [shard], read, read, place.offset))
            # To whoever reads its samples, a pack file is the shard.
            stored.append(replace(shard, tar=place.file))
        return Catalog([(self.store, replace(self.manifest, shards=stored))], chunks)

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return self.catalog.vocabulary if self.manifest else None

    def select(self, flags: argparse.Namespace, usual_split: str | None = None) -> Selection:
        """The samples that `add_selection_flags` ask for. One tar is taken whatever its split."""
        split = flags.split or (None if self.state == "tar" else usual_split)
        where = [condition for text in flags.where or () for condition in parse_where(text)]
        chosen = Selection.of(self.catalog).narrowed(
            split=split, tasks=flags.task, subset=flags.subset, where=where or None
        )
        if not len(chosen):
            raise DatasetError("no sample is left: check --split, --task, --subset and --where")
        return chosen

    def samples(self, rows: Ints) -> Iterator[Sample]:
        """Those samples, with every check of their structure. A loader trusts the checksums."""
        shards, starts, _ = self.catalog.members(rows)
        samples = tracked(read_samples(self.catalog, rows), len(rows), "samples")
        for shard, start, sample in zip(shards, starts, samples, strict=True):
            sample.check()
            check_identity(sample, f"the sample at byte {start} of {self.catalog.describe(shard)}")
            yield sample


def add_decoder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--decoder",
        metavar="NAME",
        help="turn codes into pictures, by the encoder's checkpoint or package.module:factory",
    )


def add_selection_flags(parser: argparse.ArgumentParser, usual_split: str = "all") -> None:
    add = parser.add_argument_group("which samples").add_argument
    add("--split", action="append", help=f"may be repeated (default: {usual_split})")
    add("--task", action="append", help="may be repeated (default: all)")
    add("--subset", metavar="FILE", help="only the samples that this subset file lists")
    add(
        "--where",
        action="append",
        metavar="CONDITION",
        help="on a kept column, as 'difficulty>=3'; may be repeated, and all must hold",
    )


def selection_flags(flags: argparse.Namespace) -> dict[str, list[str]]:
    """The values of each flag that chose samples, less a subset file's folder."""
    subset = [redact(flags.subset).rpartition("/")[2]] if flags.subset else []
    given = {"task": flags.task, "split": flags.split, "subset": subset, "where": flags.where}
    return {name: values for name, values in given.items() if values}


def selection_text(flags: argparse.Namespace) -> str:
    """Those flags as a shell takes them. Empty if there were none."""
    given = selection_flags(flags)
    return " ".join(f"--{name} {shlex.quote(value)}" for name in given for value in given[name])


def open_target(location: str) -> Inspected:
    address, _ = _split_query(location)
    if address.endswith(".tar") and not os.path.isdir(location):
        return _open_tar(location)
    store = open_store(location)
    try:
        return Inspected(store.url, "finished", store, read_manifest(store))
    except MissingFileError:
        progress = read_progress(store)
        if progress is None:
            raise
    manifest = Manifest(
        **progress.plan.recipe(),
        sources=progress.plan.sources,
        shards=tuple(sorted(progress.shards, key=lambda shard: (shard.task, shard.split))),
        index=(),
        statistics=_statistics(progress),
        package_version="",
    )
    return Inspected(store.url, "unfinished", store, manifest, progress=progress)


def _statistics(progress: BuildProgress) -> dict[str, Any]:
    """The rejects and notices so far, as a manifest will have them."""
    notices: dict[str, dict[str, Any]] = {}
    for notice in (notice for marker in progress.markers for notice in marker.notices):
        notices.setdefault(notice.kind, asdict(notice) | {"count": 0})["count"] += notice.count
    rejects = Counter(reject.kind for reject in progress.rejects)
    return {"rejects": dict(rejects), "notices": [*notices.values()]}


def _split_query(location: str) -> tuple[str, str]:
    """An absolute path or a URL without its query, and that query with its `?`."""
    if not scheme_of(location):
        return os.path.abspath(os.path.expanduser(location)), ""
    address, mark, query = location.partition("?")
    return address, mark + query


def _open_tar(location: str) -> Inspected:
    """A tar, with the dataset or the build above it if one lists it."""
    store, name = open_parent(location)
    lone = Inspected(store.describe(name), "tar", store, None, name)
    address, query = _split_query(location)
    match = _SHARD_PATH.fullmatch(address)
    if match is None:
        return lone
    root, path = match.groups()
    try:
        above = open_target(f"{root}/{query}")
    except (MissingFileError, StoreError):
        # Access to one shard is no promise of access to what lies above it.
        return lone
    if above.manifest:
        for shard in above.manifest.shards:
            if shard.tar.path == path:
                manifest = replace(above.manifest, shards=(shard,), rejects=None, statistics={})
                return Inspected(lone.url, "tar", above.store, manifest)
    return lone


def _lone_catalog(store: Store, path: str) -> Catalog:
    """The catalog of a tar that no dataset lists."""
    first, table = _read_lone_tar(store, path)
    shard = Shard(
        first.task,
        first.split,
        tar=replace(_NO_FILE, size=tar_size(table)),
        index=_NO_FILE,
        samples=len(table),
        tokens=int(table.column("tokens").sum()),
        positions=int(table.column("positions").sum()),
    )
    # Nothing says how its samples were made, so the manifest is blank but for the shard.
    tokenizer = TokenizerInfo(_NO_FILE, 0, 0, 0, {})
    vision = VisionInfo("", "", NO_CODES, Geometry())
    manifest = Manifest("", "", tokenizer, vision, {}, {}, shards=(shard,), index=())
    chunk = ChunkReader(store, [shard], lambda: table, lambda: table)
    # A lone tar may have a name that no manifest allows.
    return Catalog([(store, manifest)], [chunk], paths=[path])


def _read_lone_tar(store: Store, path: str) -> tuple[Sample, Table]:
    """A tar's first sample and its sidecar. With none beside it, one is made from all the tar."""
    size = store.size(path)
    url = store.describe(path)
    table = read_lone_sidecar(store, path)

    def decode(member: Member | Gap) -> tuple[Sample, dict[str, Any]]:
        try:
            if isinstance(member, Gap):
                raise DatasetError(member.problem)
            return member.decode()
        except DatasetError as error:
            raise DatasetError(
                f"{url} is damaged, or not a shard of this format: at byte {member.start}, "
                f"{error}. `wds-inspect verify` lists all the damage."
            ) from None

    decoded = map(decode, TarWalk.of_stored(store, path, size))
    first, entry = next(decoded, (None, {}))
    if first is None:
        raise DatasetError(f"{url} holds no sample")
    if table is None:
        table = make_sidecar([entry, *(later for _, later in decoded)])
    if tar_size(table) != size or int(table.column("checksum")[0]) != entry["checksum"]:
        raise DatasetError(
            f"{url} does not match {posixpath.basename(sidecar_path(path))}: "
            "`wds-inspect verify` lists the damage"
        )
    return first, table


def sidecar_path(path: str) -> str:
    return path.removesuffix(".tar") + ".index"


def tar_size(sidecar: Table) -> int:
    """The bytes of the tar that a sidecar describes."""
    return int(tar.member_bytes(sidecar.column("size")).sum()) + len(tar.END)


def read_lone_sidecar(store: Store, path: str) -> Table | None:
    try:
        # A sample takes less of its sidecar than of its tar.
        data = store.read(sidecar_path(path), store.size(path) + (1 << 20))
    except MissingFileError:
        return None
    return decode_table(data, SIDECAR_COLUMNS, store.describe(sidecar_path(path)))
