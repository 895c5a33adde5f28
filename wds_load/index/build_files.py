"""Reading an unfinished build's plan and markers from its store."""

from collections.abc import Iterable
from typing import TypeVar

from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.manifest import MAX_MANIFEST_BYTES
from wds_load.format.progress import BUILD_FOLDER, BuildPlan, BuildProgress, Marker, plan_path
from wds_load.format.typed_json import decode_versioned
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


def read_markers(store: Store, plan: BuildPlan, units: Iterable[int]) -> tuple[Marker, ...]:
    def read(unit: int) -> Marker:
        path = plan.marker_path(unit)
        marker = _read(Marker, store, path)
        if (marker.unit, marker.fingerprint) != (unit, plan.fingerprint):
            raise DatasetError(f"{store.describe(path)} is another build's: delete it")
        return marker

    with Transfers(store.concurrency) as pool:
        return tuple(pool.map(read, units))


def with_piles(store: Store, markers: Iterable[Marker]) -> PiledStore:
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
