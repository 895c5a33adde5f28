"""What a location is: a dataset, an unfinished build, or one tar, perhaps within either.

Each is opened as a `Catalog`, so that subcommands need not care. Whatever a finished dataset would
have and this lacks is gathered in memory from the sidecars, or from a tar that has none.
"""

import argparse
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wds_load.build_files import read_progress
from wds_load.catalog import Catalog, Ints
from wds_load.dataset_files import read_manifest, read_sidecar
from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format import tar
from wds_load.format.codes import NO_CODES
from wds_load.format.index import (
    COUNT_COLUMNS,
    KEY_COLUMNS,
    SIDECAR_COLUMNS,
    Table,
    decode_table,
    encode_table,
    join_tables,
    make_sidecar,
)
from wds_load.format.manifest import (
    MANIFEST_NAME,
    FileRef,
    Geometry,
    Manifest,
    Shard,
    TokenizerInfo,
    VisionInfo,
)
from wds_load.format.sample import Sample
from wds_load.format.typed_json import dump_json
from wds_load.inspect.invariants import check_identity
from wds_load.inspect.members import Gap, Walk
from wds_load.layout.vocabulary import Vocabulary
from wds_load.selection import select_rows
from wds_load.storage import Store, Transfers, open_parent, open_store, scheme_of
from wds_load.stream import read_samples

_NO_FILE = FileRef.of("none", b"")
_SHARD_PATH = re.compile(r"(.*)/(shards/[^/]+/[^/]+/[^/]+\.tar)")
_TAR_ALIAS = "shard.tar"
_PLANNED = ("model", "fingerprint", "tokenizer", "vision", "layout", "settings", "sources")


@dataclass(frozen=True)
class Target:
    """A tar that no dataset lists has `tar`, its name in `store`, in place of a manifest."""

    url: str
    state: str
    store: Store
    manifest: Manifest | None
    tar: str = ""
    units: tuple[int, int] | None = None

    @property
    def sidecar(self) -> str:
        return self.tar.removesuffix(".tar") + ".index"

    @cached_property
    def catalog(self) -> Catalog:
        if self.manifest is None:
            return _lone_catalog(self)
        if self.state == "finished":
            return _catalog(self.store, {})
        if not self.manifest.shards:
            raise DatasetError(f"the build in {self.url} has not yet finished any sample")
        with Transfers(self.store.concurrency) as executor:
            tables = executor.map(lambda s: read_sidecar(self.store, s), self.manifest.shards)
            return _catalog(self.store, _gather(self.manifest, list(tables)))

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return self.catalog.vocabulary if self.manifest else None

    def select(self, flags: argparse.Namespace, usual_split: str | None = None) -> Ints:
        """The rows that `add_selection_flags` ask for. One tar is taken whatever its split."""
        split = flags.split or (None if self.state == "tar" else usual_split)
        rows = select_rows(self.catalog, split=split, tasks=flags.task, subset=flags.subset)
        if not len(rows):
            raise DatasetError("no sample is left: check --split, --task and --subset")
        return rows

    def samples(self, rows: Ints) -> Iterator[Sample]:
        """With every check of their structure, which a loader leaves to the checksums."""
        shards, starts, _ = self.catalog.members(rows)
        for shard, start, sample in zip(
            shards, starts, read_samples(self.catalog, rows), strict=True
        ):
            name = f"the sample at byte {start} of {self.catalog.describe(shard)}"
            for sequence in [sample] if sample.rejected is None else [sample, sample.rejected]:
                sequence.check()
            yield check_identity(sample, name)


def add_selection_flags(parser: argparse.ArgumentParser, usual_split: str = "all") -> None:
    add = parser.add_argument_group("which samples").add_argument
    add("--split", action="append", help=f"may be repeated (default: {usual_split})")
    add("--task", action="append", help="may be repeated (default: all)")
    add("--subset", metavar="FILE", help="only the samples that this subset file lists")


def open_target(location: str) -> Target:
    if _address(location)[0].endswith(".tar") and not os.path.isdir(location):
        return _open_tar(location)
    store = open_store(location)
    try:
        return Target(store.url, "finished", store, read_manifest(store))
    except MissingFileError:
        if (progress := read_progress(store)) is None:
            raise
    plan, shards = progress.plan, sorted(progress.shards, key=lambda s: (s.task, s.split))
    manifest = Manifest(
        **{name: getattr(plan, name) for name in _PLANNED},
        shards=tuple(shards),
        counts=_NO_FILE,
        keys=_NO_FILE,
        statistics={"rejects": dict(Counter(reject.kind for reject in progress.rejects))},
    )
    units = len(progress.markers), len(plan.units)
    return Target(store.url, "unfinished", store, manifest, units=units)


def read_lone_sidecar(target: Target) -> Table | None:
    try:
        # A sample takes less of its sidecar than of its tar.
        data = target.store.read(target.sidecar, target.store.size(target.tar) + (1 << 20))
    except MissingFileError:
        return None
    return decode_table(data, SIDECAR_COLUMNS, target.store.describe(target.sidecar))


def _address(location: str) -> tuple[str, str]:
    """A whole path or URL, and a URL's query."""
    if not scheme_of(location):
        return os.path.abspath(os.path.expanduser(location)), ""
    address, mark, query = location.partition("?")
    return address, mark + query


def _open_tar(location: str) -> Target:
    store, name = open_parent(location)
    url = store.describe(name)
    address, query = _address(location)
    if inside := _SHARD_PATH.fullmatch(address):
        try:
            above = open_target(f"{inside[1]}/{query}")
        except (MissingFileError, StoreError):
            # Access to one shard is no promise of access to what lies above it.
            above = None
        if above and above.manifest:
            shards = tuple(s for s in above.manifest.shards if s.tar.path == inside[2])[:1]
            if shards:
                manifest = replace(above.manifest, shards=shards, rejects=None, statistics={})
                return Target(url, "tar", above.store, manifest)
    return Target(url, "tar", store, None, name)


def _lone_catalog(target: Target) -> Catalog:
    store, size = target.store, target.store.size(target.tar)
    table, first, entries = read_lone_sidecar(target), None, []
    for member in Walk(store, target.tar, size):
        try:
            if isinstance(member, Gap):
                raise DatasetError(member.problem)
            sample, entry = member.decode()
        except DatasetError as error:
            raise DatasetError(
                f"{target.url} is damaged, or not a shard of this format: at byte {member.start}, "
                f"{error}. `wds-inspect verify` lists all the damage."
            ) from None
        first = sample if first is None else first
        entries.append(entry)
        if table is not None:
            break
    if first is None:
        raise DatasetError(f"{target.url} holds no sample")
    table = make_sidecar(entries) if table is None else table
    if tar.member_bytes(table.column("size")).sum() + len(tar.END) != size or (
        int(table.column("checksum")[0]) != entries[0]["checksum"]
    ):
        raise DatasetError(
            f"{target.url} does not match {posixpath.basename(target.sidecar)}: "
            "`wds-inspect verify` lists the damage"
        )
    totals = (int(table.column(name).sum()) for name in ("tokens", "positions"))
    file = replace(_NO_FILE, path=_TAR_ALIAS, size=size)
    shard = Shard(first.task, first.split, file, _NO_FILE, len(table), *totals)
    manifest = Manifest(
        model="",
        fingerprint="",
        tokenizer=TokenizerInfo(_NO_FILE, 0, 0, 0, {}),
        vision=VisionInfo("", "", NO_CODES, Geometry()),
        layout={},
        settings={},
        shards=(shard,),
        counts=_NO_FILE,
        keys=_NO_FILE,
    )
    return _catalog(store, _gather(manifest, [table]), target.tar)


def _gather(manifest: Manifest, sidecars: Sequence[Table]) -> dict[str, bytes]:
    counts, keys = (encode_table(join_tables(sidecars, c)) for c in (COUNT_COLUMNS, KEY_COLUMNS))
    # The catalog is asked only for samples and the tokenizer.
    bare = replace(manifest, layout={}, settings={}, statistics={}, sources=())
    whole = replace(bare, counts=FileRef.of("counts", counts), keys=FileRef.of("keys", keys))
    return {"counts": counts, "keys": keys, MANIFEST_NAME: dump_json(whole)}


def _catalog(store: Store, files: Mapping[str, bytes], lone_tar: str = "") -> Catalog:
    # A catalog passes its locations to `open_store`, which takes a store as it is.
    stores: list[Any] = [_Overlay(store, files, {_TAR_ALIAS: lone_tar} if lone_tar else {})]
    return Catalog(stores)


class _Overlay(Store):
    """A store with a few files held in memory. A lone tar may have a name no manifest allows."""

    def __init__(self, store: Store, files: Mapping[str, bytes], names: Mapping[str, str]) -> None:
        self._store, self._files, self._names = store, files, names
        self.url, self.concurrency = store.url, store.concurrency

    def describe(self, path: str) -> str:
        return self._store.describe(self._names.get(path, path))

    def size(self, path: str) -> int:
        return self._store.size(self._names.get(path, path))

    def read(self, path: str, limit: int | None = None) -> bytes:
        return self._files[path] if path in self._files else self._store.read(path, limit)

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        return self._store.read_into(self._names.get(path, path), start, buffer)
