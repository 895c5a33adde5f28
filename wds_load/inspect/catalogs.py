"""Catalogs of what has no gathered index: an unfinished build, or a single tar."""

import posixpath
from dataclasses import replace
from functools import partial

from wds_load.errors import DatasetError, MissingFileError
from wds_load.format import tar
from wds_load.format.codes import NO_CODES
from wds_load.format.index import (
    SIDECAR_COLUMNS,
    Table,
    decode_table,
    make_sidecar,
)
from wds_load.format.manifest import (
    FileRef,
    Geometry,
    Manifest,
    Shard,
    TokenizerInfo,
    VisionInfo,
)
from wds_load.index.catalog import Catalog
from wds_load.index.counts import IndexPiece
from wds_load.index.dataset_files import read_sidecar
from wds_load.inspect.members import Gap, Walk
from wds_load.storage import Store

NO_FILE = FileRef.of("none", b"")


def catalog_from_sidecars(store: Store, manifest: Manifest) -> Catalog:
    """Each shard's sidecar is a piece of the index."""
    reads = [partial(read_sidecar, store, shard) for shard in manifest.shards]
    shards = zip(manifest.shards, reads, strict=True)
    return Catalog([(store, manifest)], [IndexPiece(store, [s], read, read) for s, read in shards])


def lone_catalog(store: Store, path: str) -> Catalog:
    """The catalog of a tar that no dataset lists, from its sidecar or a walk through it."""
    size, url = store.size(path), store.describe(path)
    table, first, entries = read_lone_sidecar(store, path), None, []
    for member in Walk(store, path, size):
        try:
            if isinstance(member, Gap):
                raise DatasetError(member.problem)
            sample, entry = member.decode()
        except DatasetError as error:
            raise DatasetError(
                f"{url} is damaged, or not a shard of this format: at byte {member.start}, "
                f"{error}. `wds-inspect verify` lists all the damage."
            ) from None
        first = sample if first is None else first
        entries.append(entry)
        if table is not None:
            break
    if first is None:
        raise DatasetError(f"{url} holds no sample")
    table = make_sidecar(entries) if table is None else table
    if tar_size(table) != size or int(table.column("checksum")[0]) != entries[0]["checksum"]:
        raise DatasetError(
            f"{url} does not match {posixpath.basename(sidecar_of(path))}: "
            "`wds-inspect verify` lists the damage"
        )
    totals = (int(table.column(name).sum()) for name in ("tokens", "positions"))
    file = replace(NO_FILE, size=size)
    shard = Shard(first.task, first.split, file, NO_FILE, len(table), *totals)
    manifest = Manifest(
        model="",
        fingerprint="",
        tokenizer=TokenizerInfo(NO_FILE, 0, 0, 0, {}),
        vision=VisionInfo("", "", NO_CODES, Geometry()),
        layout={},
        settings={},
        shards=(shard,),
        index=(),
    )
    piece = IndexPiece(store, [shard], lambda: table, lambda: table)
    # A lone tar may have a name that no manifest allows.
    return Catalog([(store, manifest)], [piece], paths=[path])


def sidecar_of(path: str) -> str:
    return path.removesuffix(".tar") + ".index"


def tar_size(sidecar: Table) -> int:
    """The bytes of the tar that a sidecar describes."""
    return int(tar.member_bytes(sidecar.column("size")).sum()) + len(tar.END)


def read_lone_sidecar(store: Store, path: str) -> Table | None:
    try:
        # A sample takes less of its sidecar than of its tar.
        data = store.read(sidecar_of(path), store.size(path) + (1 << 20))
    except MissingFileError:
        return None
    return decode_table(data, SIDECAR_COLUMNS, store.describe(sidecar_of(path)))
