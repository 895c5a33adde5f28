"""An unfinished build: its plan, and a marker for each unit of work that is done.

    build/G/plan.json
    build/G/units/K/N.json
    build/G/units/K/N-HASH.pile

`G` is the number of source files in the dataset that the build adds to, so 0 unless it appends.
Plans and markers are created only if absent and never changed; a marker is written after the
files that it names. All of `build/G` is removed once `dataset.json` stands.
"""

from dataclasses import dataclass, field

from wds_load.format import FORMAT_VERSION
from wds_load.format.manifest import FileRef, Manifest, Recipe, Shard, SourceFile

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
class Block:
    """Rows that can be read without reading those before: a row group, or a run of a stream's.

    In a stream, `start` and `line` are the byte and the line at which the first row begins.
    """

    number: int
    first_row: int
    rows: int
    size: int
    start: int = 0
    line: int = 1


@dataclass(frozen=True)
class SavedSurvey:
    """What a pass over a source file found. It holds while the file has that size and stamp."""

    path: str
    size: int
    stamp: str
    columns: tuple[str, ...]
    blocks: tuple[Block, ...]
    fingerprint: str
    container: str
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: For a built dataset's shard: by cause, a bit in base64 for each sample that is left out.
    left_out: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildPlan(Recipe):
    """`sources` are this build's own, without those of a dataset that it adds to."""

    sources: tuple[SourceFile, ...]
    units: tuple[Unit, ...]
    generation: int = 0
    surveys: tuple[SavedSurvey, ...] = ()
    format_version: int = FORMAT_VERSION

    @property
    def rows(self) -> int:
        return sum(unit.rows for unit in self.units)

    def marker_path(self, unit: int) -> str:
        return f"{BUILD_FOLDER}/{self.generation}/units/{unit // 1000}/{unit}.json"

    def pile_path(self, unit: int, sha256: str) -> str:
        """Two workers may both build a unit, and their codes may differ."""
        return f"{self.marker_path(unit).removesuffix('.json')}-{sha256[:20]}.pile"


@dataclass(frozen=True)
class Reject:
    """A bad row. `kind` is the few fixed words by which reports count its cause."""

    file: str
    row: int
    cause: str
    kind: str


@dataclass(frozen=True)
class NoticeCount:
    """How often one kind of notice arose, and in which row first."""

    kind: str
    count: int
    file: str
    row: int
    remedy: str


@dataclass(frozen=True)
class Timing:
    """`spent` has the seconds that each stage kept the others waiting."""

    worker: str = ""
    seconds: float = 0.0
    spent: dict[str, float] = field(default_factory=dict)
    peak_gpu_bytes: int = 0


@dataclass(frozen=True)
class Marker:
    """`content` is a hash of the unit's rows, and `stamp` the store's mark of their file's age.

    The shards at the places `piled` have no files of their own. Their tars and sidecars lie end to
    end in `pile`, so that a unit with a thousand tasks stores one file.
    """

    unit: int
    fingerprint: str
    shards: tuple[Shard, ...]
    rejects: tuple[Reject, ...]
    content: str
    stamp: str = ""
    timing: Timing = field(default_factory=Timing)
    notices: tuple[NoticeCount, ...] = ()
    piled: tuple[int, ...] = ()
    pile: FileRef | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if not all(self.pile and 0 <= place < len(self.shards) for place in self.piled):
            raise ValueError("its pile does not match its shards")

    @property
    def files(self) -> list[FileRef]:
        """The files that the unit has stored."""
        piled = set(self.piled)
        alone = (shard for place, shard in enumerate(self.shards) if place not in piled)
        return [f for s in alone for f in (s.tar, s.index)] + ([self.pile] if self.pile else [])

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
