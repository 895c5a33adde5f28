"""Catalogs of what is not a whole dataset. What it lacks is gathered in memory."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from wds_load.errors import DatasetError, MissingFileError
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
from wds_load.format.typed_json import dump_json
from wds_load.index.catalog import Catalog
from wds_load.index.dataset_files import read_sidecar
from wds_load.inspect.members import Gap, Walk
from wds_load.storage import Store, Transfers

NO_FILE = FileRef.of("none", b"")
_TAR_ALIAS = "shard.tar"


def catalog_from_sidecars(store: Store, manifest: Manifest) -> Catalog:
    with Transfers(store.concurrency) as executor:
        sidecars = list(executor.map(partial(read_sidecar, store), manifest.shards))
    return _gathered(store, manifest, sidecars, {})


def lone_catalog(store: Store, path: str) -> Catalog:
    """Of a tar that no dataset lists: from its sidecar or, with none, from a walk through it."""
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
    if tar.member_bytes(table.column("size")).sum() + len(tar.END) != size or (
        int(table.column("checksum")[0]) != entries[0]["checksum"]
    ):
        raise DatasetError(
            f"{url} does not match {posixpath.basename(sidecar_of(path))}: "
            "`wds-inspect verify` lists the damage"
        )
    totals = (int(table.column(name).sum()) for name in ("tokens", "positions"))
    file = replace(NO_FILE, path=_TAR_ALIAS, size=size)
    shard = Shard(first.task, first.split, file, NO_FILE, len(table), *totals)
    manifest = Manifest(
        model="",
        fingerprint="",
        tokenizer=TokenizerInfo(NO_FILE, 0, 0, 0, {}),
        vision=VisionInfo("", "", NO_CODES, Geometry()),
        layout={},
        settings={},
        shards=(shard,),
        counts=NO_FILE,
        keys=NO_FILE,
    )
    return _gathered(store, manifest, [table], {_TAR_ALIAS: path})


def sidecar_of(path: str) -> str:
    return path.removesuffix(".tar") + ".index"


def read_lone_sidecar(store: Store, path: str) -> Table | None:
    try:
        # A sample takes less of its sidecar than of its tar.
        data = store.read(sidecar_of(path), store.size(path) + (1 << 20))
    except MissingFileError:
        return None
    return decode_table(data, SIDECAR_COLUMNS, store.describe(sidecar_of(path)))


def _gathered(
    store: Store, manifest: Manifest, sidecars: Sequence[Table], names: Mapping[str, str]
) -> Catalog:
    counts, keys = (encode_table(join_tables(sidecars, c)) for c in (COUNT_COLUMNS, KEY_COLUMNS))
    # The catalog is asked only for samples and the tokenizer.
    bare = replace(manifest, layout={}, settings={}, statistics={}, sources=())
    whole = replace(bare, counts=FileRef.of("counts", counts), keys=FileRef.of("keys", keys))
    files = {"counts": counts, "keys": keys, MANIFEST_NAME: dump_json(whole)}
    return Catalog([_Overlay(store, files, names)])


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
