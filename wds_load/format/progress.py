"""An unfinished build: its plan, and a marker for each unit of work that is done.

    build/G/plan.json
    build/G/units/K/N.json

`G` is the number of source files in the dataset that the build adds to, so 0 unless it appends.
Plans and markers are created only if absent and never changed; a marker is written after the
shards that it names. All of `build/G` is removed once `dataset.json` stands.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from wds_load.errors import DatasetError, MissingFileError
from wds_load.format import FORMAT_VERSION, check_version
from wds_load.format.manifest import (
    MAX_MANIFEST_BYTES,
    Manifest,
    Shard,
    SourceFile,
    TokenizerInfo,
    VisionInfo,
)
from wds_load.format.typed_json import from_json, parse_json

if TYPE_CHECKING:
    from wds_load.storage import Store

T = TypeVar("T")

BUILD_FOLDER = "build"


@dataclass(frozen=True)
class Unit:
    """The rows `[start, end)` of one source file; or, under `--limit`, `only` some of those."""

    file: str
    start: int
    end: int
    cost: int
    only: tuple[int, ...] | None = None

    @property
    def rows(self) -> int:
        return self.end - self.start if self.only is None else len(self.only)


@dataclass(frozen=True)
class BuildPlan:
    """The fields that a manifest also has mean the same here. `sources` are this build's own."""

    model: str
    fingerprint: str
    tokenizer: TokenizerInfo
    vision: VisionInfo
    layout: dict[str, Any]
    settings: dict[str, Any]
    sources: tuple[SourceFile, ...]
    units: tuple[Unit, ...]
    generation: int = 0
    format_version: int = FORMAT_VERSION

    @property
    def rows(self) -> int:
        return sum(unit.rows for unit in self.units)

    def marker_path(self, unit: int) -> str:
        return f"{BUILD_FOLDER}/{self.generation}/units/{unit // 1000}/{unit}.json"


@dataclass(frozen=True)
class Reject:
    """A bad row. `kind` is the few fixed words by which reports count its cause."""

    file: str
    row: int
    cause: str
    kind: str


@dataclass(frozen=True)
class Timing:
    """`spent` has the seconds that each stage kept the others waiting."""

    worker: str = ""
    seconds: float = 0.0
    spent: dict[str, float] = field(default_factory=dict)
    peak_gpu_bytes: int = 0


@dataclass(frozen=True)
class Marker:
    """`content` is a hash of the unit's rows, and `stamp` the store's mark of their file's age."""

    unit: int
    fingerprint: str
    shards: tuple[Shard, ...]
    rejects: tuple[Reject, ...]
    content: str
    stamp: str = ""
    timing: Timing = field(default_factory=Timing)
    format_version: int = FORMAT_VERSION

    @property
    def rows(self) -> int:
        return sum(shard.samples for shard in self.shards) + len(self.rejects)


@dataclass(frozen=True)
class BuildProgress:
    """What is done so far. The shards are whole, with sidecars, but small ones are not joined."""

    plan: BuildPlan
    markers: tuple[Marker, ...]

    @property
    def shards(self) -> tuple[Shard, ...]:
        return tuple(shard for marker in self.markers for shard in marker.shards)

    @property
    def rejects(self) -> tuple[Reject, ...]:
        return tuple(reject for marker in self.markers for reject in marker.rejects)

    @property
    def rows_done(self) -> int:
        return sum(marker.rows for marker in self.markers)


def generation_after(base: Manifest | None) -> int:
    return len(base.sources) if base else 0


def plan_path(generation: int) -> str:
    return f"{BUILD_FOLDER}/{generation}/plan.json"


def read_progress(store: "Store", base: Manifest | None = None) -> BuildProgress | None:
    """The first build under way in a store, or with `base` an append to it; `None` if none is."""
    plan = read_plan(store, generation_after(base))
    if plan is None:
        return None
    return BuildProgress(plan, read_markers(store, plan, done_units(store, plan)))


def read_plan(store: "Store", generation: int) -> BuildPlan | None:
    try:
        return _read(BuildPlan, store, plan_path(generation))
    except MissingFileError:
        return None


def done_units(store: "Store", plan: BuildPlan) -> list[int]:
    listed = {file.path for file in store.list(f"{BUILD_FOLDER}/{plan.generation}/units")}
    return [unit for unit in range(len(plan.units)) if plan.marker_path(unit) in listed]


def read_markers(store: "Store", plan: BuildPlan, units: Iterable[int]) -> tuple[Marker, ...]:
    def read(unit: int) -> Marker:
        path = plan.marker_path(unit)
        marker = _read(Marker, store, path)
        if (marker.unit, marker.fingerprint) != (unit, plan.fingerprint):
            raise DatasetError(f"{store.describe(path)} is another build's: delete it")
        return marker

    with ThreadPoolExecutor(store.concurrency) as pool:
        return tuple(pool.map(read, units))


def _read(kind: type[T], store: "Store", path: str) -> T:
    name = store.describe(path)
    content = parse_json(store.read(path, MAX_MANIFEST_BYTES), name)
    check_version(content.get("format_version") if isinstance(content, dict) else None, name)
    return from_json(kind, content, name)
