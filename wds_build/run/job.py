"""A `Job`, which is a config with its source, model and OUT opened; and its source's units.

The list of units depends on the source and `--limit` alone, never on the workers. A unit's *cost*
estimates its work, in bytes of source.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Protocol

from wds_build.config import BuildConfig
from wds_build.model import Model
from wds_build.pipeline.identity import ContentHash, Receipt, row_hash
from wds_build.pipeline.sample_builder import DraftSample, PendingSample, SampleBuilder
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.cells import Row
from wds_build.readers.file_reader import Scan
from wds_build.rewrite.datasets import BuiltDataset, is_outdated, unless_damaged
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.manifest import (
    MANIFEST_NAME,
    Recipe,
    SourceFile,
)
from wds_load.format.progress import Block, NoticeCount, SavedScan, Unit
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import read_file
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

# Rows, each after its number in its file.
_Rows = Iterator[tuple[int, Row | BadRow]]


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
    ) -> DraftSample | PendingSample:
        """The row ready for the template, or as a sample that needs none. Raises `BadRow`."""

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
        has_own_format = self.source.may_give_codes and not self.inputs
        return not self.config.is_portable or (self.is_call and has_own_format)

    def is_overtaken(self, base: BuiltDataset | None) -> bool:
        """Whether another worker has written a manifest since OUT held `base`. It is longer."""
        with suppress(MissingFileError):
            return self.out.size(MANIFEST_NAME) != (len(base.data) if base else 0)
        return False

    def with_options(self, **changes: Any) -> "Job":
        """The job with other values for options that the model and the source do not depend on."""
        return replace(self, config=replace(self.config, **changes))

    def stored_settings(self, dtype: str | None) -> dict[str, Any]:
        """The `settings` of the plan and the manifest, for an encoder that runs in `dtype`."""
        return self.model.settings.stored_settings() | {"dtype": dtype} | self.source.recorded()


def read_recipe(out: Store) -> Recipe | None:
    """That of the dataset or the unfinished build in OUT, which a run continues."""
    # In this order: a plan is removed only after the manifest is written.
    plan = read_plan(out, 0)
    if dataset := BuiltDataset.find(out):
        return dataset.manifest
    return None if plan and is_outdated(plan) else plan  # such a plan will be replaced


def stored_tokenizer(out: Store, recipe: Recipe | None) -> str | None:
    """The text of the recipe's `tokenizer.json` in OUT, or `None` if it is missing or damaged."""
    if recipe:
        with unless_damaged():
            return read_file(out, recipe.tokenizer.file).decode()
    return None


def scan_sources(source: BuildSource, files: Sequence[FileInfo]) -> tuple[SourceFile, ...]:
    """The size, number of rows and fingerprint of those files."""
    with CancellableExecutor(source.concurrency) as pool:
        scans = pool.map(source.scan, files)
        return tuple(
            SourceFile(file.path, file.size, scan.rows, scan.fingerprint)
            for file, scan in zip(files, scans, strict=True)
        )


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
    source: BuildSource, file: FileInfo, with_files: bool, rows: _Rows | None = None
) -> Iterator[tuple[Row | BadRow, Receipt]]:
    """Those numbered rows of the file, or all, each with its hashes.

    `with_files` reads the files that a row names too.
    """
    rows = rows or enumerate(source.rows(file, source.scan(file).blocks))
    if not with_files:
        yield from ((row, Receipt(number, row_hash(row))) for number, row in rows)
        return
    with CancellableExecutor(_RECEIPT_THREADS) as pool:
        while some := list(islice(rows, 4 * _RECEIPT_THREADS)):
            yield from pool.map(lambda each: (each[1], source.receipt(file, *each)), some)


def hash_receipts(receipts: Iterable[Receipt]) -> str:
    """The `ContentHash` of those rows."""
    content = ContentHash()
    for receipt in receipts:
        content.add(*receipt)
    return content.hex()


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

    def rows(self, unit: Unit) -> _Rows:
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
