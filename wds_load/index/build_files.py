"""Reading an unfinished build's plan, completion markers and partial shards from its store."""

import hashlib
from collections.abc import Iterable
from typing import TypeVar

from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.index import SIDECAR_COLUMNS, Table, decode_table
from wds_load.format.manifest import MAX_MANIFEST_BYTES
from wds_load.format.progress import (
    BUILD_FOLDER,
    BuildPlan,
    BuildProgress,
    CompletionMarker,
    FileRange,
    PartialShard,
    plan_path,
)
from wds_load.format.typed_json import decode_versioned
from wds_load.index.dataset_files import read_file
from wds_load.storage import Store, Transfers
from wds_load.storage.piles import PiledStore, Stretch

T = TypeVar("T")


def read_progress(store: Store) -> BuildProgress | None:
    """The progress of a store's first build, or `None` if that is not under way."""
    plan = read_plan(store, 0)
    if plan is None:
        return None
    return BuildProgress(plan, read_markers(store, plan, done_units(store, plan)))


def read_plan(store: Store, generation: int) -> BuildPlan | None:
    try:
        return _read(BuildPlan, store, plan_path(generation))
    except MissingFileError:
        return None


def done_units(store: Store, plan: BuildPlan) -> list[int]:
    listed = {file.path for file in store.list(f"{BUILD_FOLDER}/{plan.generation}/units")}
    return [unit for unit in range(len(plan.units)) if plan.marker_path(unit) in listed]


def read_markers(
    store: Store, plan: BuildPlan, units: Iterable[int]
) -> tuple[CompletionMarker, ...]:
    def read(unit: int) -> CompletionMarker:
        path = plan.marker_path(unit)
        marker = _read(CompletionMarker, store, path)
        if (marker.unit, marker.fingerprint) != (unit, plan.fingerprint):
            raise DatasetError(f"{store.describe(path)} is another build's: delete it")
        return marker

    with Transfers(store.concurrency) as pool:
        return tuple(pool.map(read, units))


def read_file_range(store: Store, part: FileRange) -> bytes:
    """The bytes of a partial shard's tar or sidecar, checked against their SHA-256."""
    if part.size == part.file.size:
        return read_file(store, part.file)
    end = part.offset + part.size
    data = bytes(store.read_range(part.file.path, part.offset, end))
    if hashlib.sha256(data).hexdigest() != part.sha256:
        raise DatasetError(
            f"{store.describe(part.file.path)} is damaged: its bytes {part.offset} to {end} do not "
            "match their checksum"
        )
    return data


def read_partial_sidecar(store: Store, partial: PartialShard) -> Table:
    """A partial shard's sidecar. Its offsets count from the start of the tar, not of the file."""
    name = store.describe(partial.sidecar.file.path)
    table = decode_table(read_file_range(store, partial.sidecar), SIDECAR_COLUMNS, name)
    if len(table) != partial.shard.samples:
        raise DatasetError(
            f"{name} lists {len(table)} samples, and its marker {partial.shard.samples}"
        )
    return table


# TEMP-ALIAS: use BuildProgress.partial_shards, and delete storage/piles.py with this
def with_piles(store: Store, markers: Iterable[CompletionMarker]) -> PiledStore:
    """The store, in which every shard of those markers can be read by its own paths."""
    stretches = {}
    for marker in markers:
        shards, start = (marker.shards[place] for place in marker.piled), 0
        for file in (file for shard in shards for file in (shard.tar, shard.index)):
            assert marker.pile is not None
            stretches[file.path] = Stretch(marker.pile.path, start, file.size)
            start += file.size
    return PiledStore(store, stretches)


def _read(kind: type[T], store: Store, path: str) -> T:
    return decode_versioned(kind, store.read(path, MAX_MANIFEST_BYTES), store.describe(path))
