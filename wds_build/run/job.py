"""A `Job`, which is a config with its source, model and OUT opened; and its source's units.

The list of units depends on the source and `--limit` alone, never on the workers. A unit's *cost*
estimates its work, in bytes of source.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Protocol

from wds_build.config import BuildConfig
from wds_build.model import Model
from wds_build.pipeline.identity import Receipt, row_hash
from wds_build.pipeline.sample_builder import PendingSample, RenderedSample, SampleBuilder
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.cells import Row
from wds_build.readers.file_reader import Scan
from wds_build.rewrite.datasets import BuiltDataset, is_outdated
from wds_build.rows.columns import top_column
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    FileRef,
    Manifest,
    Recipe,
    SourceFile,
)
from wds_load.format.progress import Block, NoticeCount, SavedScan, Unit
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import decode_manifest
from wds_load.storage import CancellableExecutor, FileInfo, Store

# A row costs something however small it is: its images may be files.
ROW_COST = 16 << 10
# Enough units to keep dozens of workers level, and for a crash to lose under 1% of the work.
WANTED_UNITS = 128
# About a minute of a GPU. It gives a shard or so, which then need not be written a second time.
MAX_UNIT_COST = 512 << 20
# A row group can only be read from its start, so each further part of one costs more reading.
MIN_PART_COST = 32 << 20
MAX_PARTS = 16
_RECEIPT_THREADS = 8


class BuildSource(Protocol):
    """What a build reads: a `RowSource` for rows, or a `DatasetSource` for built datasets.

    The blocks that `scan` gives are cut into units, and a unit is read by `rows`. All methods
    are safe on many threads.
    """

    files: list[FileInfo]
    #: Whether images may come as codes, so that the encoder may never be needed.
    may_give_codes: bool
    #: Whether a large block is worth cutting into several units.
    cuts_blocks: bool

    @property
    def concurrency(self) -> int:
        """How many files are worth asking about at once."""

    @property
    def notices(self) -> list[NoticeCount]:
        """Those about the source as a whole, such as files that were passed over."""

    def size(self, path: str) -> int:
        """A file's size now."""

    def etag(self, path: str) -> str:
        """A text that changes when the file is written. Empty if its store has none."""

    def scan(self, file: FileInfo) -> Scan:
        """A file's columns, blocks of rows and fingerprint."""

    def saved_scans(self, units: Sequence[Unit]) -> tuple[SavedScan, ...]:
        """What the plan should keep, so that resuming need not read each file again."""

    def recall(self, saved: Sequence[SavedScan]) -> None:
        """Take over what a plan has kept."""

    def check_columns(self) -> None:
        """Refuse an option that names a column which no file has."""

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""

    def task(self, file: FileInfo, row: Row | None = None) -> str | None:
        """A row's task. With no row: that of all the file's rows, if it is known."""

    def receipt(self, file: FileInfo, number: int, row: Row | BadRow) -> Receipt:
        """The hashes of a row and of the files that it names, as `draft` gives them."""

    def provenance(self, file: FileInfo, number: int, row: Row | BadRow) -> tuple[str, int]:
        """The file and the row that messages and the list of rejects name."""

    def draft(
        self, file: FileInfo, number: int, row: Row, splits: SplitSettings, builder: SampleBuilder
    ) -> RenderedSample | PendingSample:
        """The row as text for the tokenizer, or as a sample that needs none. Raises `BadRow`."""

    def recorded(self) -> dict[str, Any]:
        """The entries of the stored settings that the source adds to the config's, or replaces."""

    def left_out(
        self, files: Sequence[SourceFile], built: int, before: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The statistics' `left_out` entry, if any, once `built` rows of `files` are built.

        `before` are the statistics of the dataset that is appended to.
        """


@dataclass(frozen=True)
class Job:
    """One run of a build. `config` has what it takes over from OUT, or inherits in a rewrite."""

    config: BuildConfig
    source: BuildSource
    model: Model
    out: Store
    #: The built datasets that SOURCE names. Empty if it names rows.
    inputs: Sequence[BuiltDataset] = ()
    #: The report's lines on the template, and on what was compared with the model's own code.
    parity: tuple[str, ...] = ()
    #: Whether a script has called `build`, and no command was run.
    is_call: bool = False

    @cached_property
    def builder(self) -> SampleBuilder:
        return SampleBuilder(self.model)

    @property
    def needs_this_process(self) -> bool:
        """Whether a child would miss data in memory, or state that a script set in its format."""
        in_memory = not self.config.is_portable or "memory://" in self.config.to_json()
        return in_memory or (self.is_call and self.source.may_give_codes)

    def with_options(self, **changes: Any) -> "Job":
        """The job with other values for options that the model and the source do not depend on."""
        return replace(self, config=replace(self.config, **changes))

    def stored_settings(self, dtype: str | None) -> dict[str, Any]:
        """The `settings` of the plan and the manifest, for an encoder that runs in `dtype`."""
        return self.model.settings.stored_settings() | {"dtype": dtype} | self.source.recorded()


@dataclass(frozen=True)
class BaseDataset:
    """OUT's `dataset.json` as it was read. Both fields are `None` where there was none."""

    data: bytes | None
    manifest: Manifest | None

    @classmethod
    def read(cls, store: Store) -> "BaseDataset":
        try:
            data = store.read(MANIFEST_NAME, MAX_MANIFEST_BYTES)
        except MissingFileError:
            return cls(None, None)
        try:
            return cls(data, decode_manifest(store, data))
        except DatasetError as error:
            raise DatasetError(f"{store.url} is not empty, and {error}") from None

    def is_replaced(self, store: Store) -> bool:
        """Whether another worker has written a manifest since. One with more sources is longer."""
        try:
            return store.size(MANIFEST_NAME) != len(self.data or b"")
        except MissingFileError:
            return False


@dataclass(frozen=True)
class ExistingBuild:
    """The dataset or unfinished build in OUT, which a run continues. Empty if OUT holds neither."""

    recipe: Recipe | None = None
    #: The text of its `tokenizer.json`, unless that is lost.
    tokenizer: str | None = None

    @classmethod
    def read(cls, out: Store) -> "ExistingBuild":
        # In this order: a plan is removed only after the manifest is written.
        plan = read_plan(out, 0)
        if plan and is_outdated(plan):
            plan = None  # it will be replaced
        recipe = BaseDataset.read(out).manifest or plan
        return cls(recipe, stored_tokenizer(out, recipe.tokenizer.file)) if recipe else cls()


def stored_tokenizer(out: Store, file: FileRef) -> str | None:
    """The text of OUT's `tokenizer.json`, or `None` if it is missing or damaged."""
    with suppress(MissingFileError):
        data = out.read(file.path)
        if FileRef.of(file.path, data) == file:
            return data.decode()
    return None


def scan_sources(
    source: BuildSource, files: Sequence[FileInfo] | None = None
) -> tuple[SourceFile, ...]:
    """The size, number of rows and fingerprint of those files, or of all the source's."""
    files = source.files if files is None else files
    with CancellableExecutor(source.concurrency) as pool:
        scans = pool.map(source.scan, files)
        return tuple(
            SourceFile(file.path, file.size, scan.rows, scan.fingerprint)
            for file, scan in zip(files, scans, strict=True)
        )


def plan_units(job: Job, sources: Sequence[SourceFile]) -> tuple[Unit, ...]:
    """The units of a new build of those files. Refuses files that cannot be built."""
    paths = {file.path for file in sources if file.rows}
    files = [file for file in job.source.files if file.path in paths]
    if not files:
        raise DatasetError(f"there is nothing to build: {sources[0].path} has no rows")
    group_by = job.config.group_by
    for file in files:
        columns = job.source.scan(file).columns
        if group_by and top_column(group_by, columns) not in columns:
            raise DatasetError(f"--group-by {group_by}: {file.path} has only {', '.join(columns)}")
    return make_units(job.source, files, job.config.limit)


def make_units(
    source: BuildSource, files: Sequence[FileInfo], limit: int | None
) -> tuple[Unit, ...]:
    """Start from a unit for each block of rows, cut the large ones, and merge the small ones."""
    source.check_columns()
    blocks = [block for file in files for block in _blocks_as_units(source, file)]
    if limit is not None:
        blocks = list(_apply_limit(source, blocks, limit))
    target_cost = min(MAX_UNIT_COST, sum(block.cost for block in blocks) // WANTED_UNITS)
    if source.cuts_blocks:
        blocks = [part for block in blocks for part in _cut(block, max(target_cost, MIN_PART_COST))]

    units: list[Unit] = []
    for block in blocks:
        if units and _should_merge(units[-1], block, target_cost):
            units[-1] = replace(units[-1], end=block.end, cost=units[-1].cost + block.cost)
        else:
            units.append(block)
    return tuple(units)


def _blocks_as_units(source: BuildSource, file: FileInfo) -> Iterator[Unit]:
    for block in source.scan(file).blocks:
        if block.rows:
            cost = block.size + ROW_COST * block.rows
            yield Unit(file.path, block.first_row, block.first_row + block.rows, cost)


def _cut(block: Unit, target_cost: int) -> list[Unit]:
    count = min(block.cost // target_cost, MAX_PARTS, block.rows)
    if count < 2 or block.only is not None:
        return [block]
    edges = [block.start + block.rows * part // count for part in range(count + 1)]
    return [Unit(block.file, start, end, block.cost // count) for start, end in pairwise(edges)]


def _should_merge(unit: Unit, block: Unit, target_cost: int) -> bool:
    have_all_rows = unit.only is None and block.only is None
    adjoin = unit.file == block.file and unit.end == block.start
    comes_nearer = unit.cost + block.cost // 2 < target_cost
    return have_all_rows and adjoin and comes_nearer


def _apply_limit(source: BuildSource, blocks: Sequence[Unit], limit: int) -> Iterator[Unit]:
    """Keep the first `limit` rows of each task. Only a file whose rows name their tasks is read."""
    reader = UnitReader(source)
    taken: Counter[str | None] = Counter()
    for block in blocks:
        file = reader.files[block.file]
        kept: Sequence[int]
        if task := source.task(file):
            kept = range(block.start, block.end)[: max(0, limit - taken[task])]
            taken[task] += len(kept)
        else:
            kept = []
            for number, row in reader.rows(block):
                task = source.task(file, {} if isinstance(row, BadRow) else row)
                taken[task] += 1
                if taken[task] <= limit:
                    kept.append(number)
        if kept:
            start = kept[0]
            end = kept[-1] + 1
            only = None if len(kept) == end - start else tuple(kept)
            yield Unit(block.file, start, end, block.cost * len(kept) // block.rows, only)


def read_receipts(
    source: BuildSource, file: FileInfo, rows: Iterator[tuple[int, Row | BadRow]], with_files: bool
) -> Iterator[tuple[Row | BadRow, Receipt]]:
    """Each numbered row with its hashes. `with_files` reads the files that it names too."""
    if not with_files:
        yield from ((row, Receipt(number, row_hash(row))) for number, row in rows)
        return
    with CancellableExecutor(_RECEIPT_THREADS) as pool:
        while some := list(islice(rows, 4 * _RECEIPT_THREADS)):
            yield from pool.map(lambda each: (each[1], source.receipt(file, *each)), some)


class UnitReader:
    """Reads one unit after another. A later part of the open row group is not read afresh."""

    def __init__(self, source: BuildSource) -> None:
        self._source = source
        self.files = {file.path: file for file in source.files}
        # `_rows` has yet to give the rows `[_next, _end)` of the file `_path`.
        self._rows: Iterator[Row | BadRow] = iter(())
        self._path = ""
        self._next = 0
        self._end = 0

    def rows(self, unit: Unit) -> Iterator[tuple[int, Row | BadRow]]:
        """The unit's rows, each with its number in the file."""
        if unit.file != self._path or not self._next <= unit.start < unit.end <= self._end:
            self._open(unit)
        # Should this unit fail, the next one opens the file again.
        self._path = ""
        wanted = range(unit.start, unit.end) if unit.only is None else set(unit.only)
        for row in islice(self._rows, unit.end - self._next):
            number = self._next
            self._next += 1
            if number in wanted:
                yield number, row
        if self._next < unit.end:
            raise DatasetError(f"{unit.file} has no row {self._next}: it changed as it was read")
        self._path = unit.file

    def _open(self, unit: Unit) -> None:
        file = self.files[unit.file]
        blocks = self._source.scan(file).blocks
        first = bisect_right(blocks, unit.start, key=lambda block: block.first_row + block.rows)
        blocks = blocks[first : bisect_left(blocks, unit.end, key=lambda block: block.first_row)]
        if not blocks:
            raise DatasetError(f"{unit.file} has no row {unit.start}: it changed as it was read")
        self._rows = iter(self._source.rows(file, blocks))
        self._next = blocks[0].first_row
        self._end = blocks[-1].first_row + blocks[-1].rows
