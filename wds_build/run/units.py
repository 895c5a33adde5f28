"""Cutting a source into units, and reading their rows. The list never depends on the workers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise

from wds_build.readers.cells import Row
from wds_build.readers.survey import Block
from wds_build.rows.columns import top_column
from wds_build.rows.source import Source
from wds_build.run.job import Job
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.manifest import SourceFile
from wds_load.format.progress import Unit
from wds_load.storage import FileInfo, Transfers

# A cost is in bytes of source. A row costs something however small it is: its images may be files.
ROW_COST = 16 << 10
# Enough units to keep dozens of workers level, and for a crash to lose under 1% of the work.
WANTED_UNITS = 128
# About a minute of a GPU. It gives a shard or so, which then need not be written a second time.
MAX_UNIT_COST = 512 << 20
# A row group can only be read from its start, so each further part of one costs more reading.
MIN_PART_COST = 32 << 20
MAX_PARTS = 16


def survey_sources(
    source: Source, files: Sequence[FileInfo] | None = None
) -> tuple[SourceFile, ...]:
    files = source.files if files is None else files
    with Transfers(source.store.concurrency) as pool:
        surveys = pool.map(source.survey, files)
        return tuple(
            SourceFile(file.path, file.size, survey.rows, survey.fingerprint)
            for file, survey in zip(files, surveys, strict=True)
        )


def plan_units(job: Job, sources: Sequence[SourceFile]) -> tuple[Unit, ...]:
    paths = {file.path for file in sources if file.rows}
    files = [file for file in job.source.files if file.path in paths]
    if not files:
        raise DatasetError(f"there is nothing to build: {sources[0].path} has no rows")
    for file in files:
        column, columns = job.splits.group_by, job.source.survey(file).columns
        if column and top_column(column, columns) not in columns:
            raise DatasetError(f"--group-by {column}: {file.path} has only {', '.join(columns)}")
    return make_units(job.source, files, job.limit)


def make_units(source: Source, files: Sequence[FileInfo], limit: int | None) -> tuple[Unit, ...]:
    source.check_columns()
    blocks = [
        Unit(file.path, block.first_row, block.first_row + block.rows, _cost(block))
        for file in files
        for block in source.survey(file).blocks
        if block.rows
    ]
    if limit is not None:
        blocks = [*_first_rows(source, blocks, limit)]
    target = min(MAX_UNIT_COST, sum(block.cost for block in blocks) // WANTED_UNITS)
    units: list[Unit] = []
    if source.cuts_blocks:
        blocks = [part for block in blocks for part in _parts(block, max(target, MIN_PART_COST))]
    for part in blocks:
        last = units[-1] if units else None
        if last and _adjoin(last, part) and last.cost + part.cost // 2 < target:
            units[-1] = replace(last, end=part.end, cost=last.cost + part.cost)
        else:
            units.append(part)
    return tuple(units)


class UnitReader:
    """Reads one unit after another. A later part of the row group in hand is not read afresh."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.files = {file.path: file for file in source.files}
        self._rows: Iterator[Row | BadRow] = iter(())
        self._file, self._next, self._end = "", 0, 0

    def rows(self, unit: Unit) -> Iterator[tuple[int, Row | BadRow]]:
        if unit.file != self._file or not self._next <= unit.start < unit.end <= self._end:
            self._open(unit)
        wanted = range(unit.start, unit.end) if unit.only is None else set(unit.only)
        for row in islice(self._rows, unit.end - self._next):
            self._next += 1
            if self._next - 1 in wanted:
                yield self._next - 1, row
        if self._next < unit.end:
            raise DatasetError(f"{unit.file} has no row {self._next}: it changed as it was read")

    def _open(self, unit: Unit) -> None:
        file = self.files[unit.file]
        blocks = [
            block
            for block in self._source.survey(file).blocks
            if block.first_row < unit.end and unit.start < block.first_row + block.rows
        ]
        if not blocks:
            raise DatasetError(f"{unit.file} has no row {unit.start}: it changed as it was read")
        self._rows, self._file = iter(self._source.rows(file, blocks)), unit.file
        self._next, self._end = blocks[0].first_row, blocks[-1].first_row + blocks[-1].rows


def _cost(block: Block) -> int:
    return block.size + ROW_COST * block.rows


def _adjoin(first: Unit, second: Unit) -> bool:
    whole = first.only is None and second.only is None
    return whole and (first.file, first.end) == (second.file, second.start)


def _parts(block: Unit, target: int) -> list[Unit]:
    count = min(block.cost // target, MAX_PARTS, block.rows)
    if count < 2 or block.only is not None:
        return [block]
    edges = [block.start + block.rows * part // count for part in range(count + 1)]
    return [Unit(block.file, start, end, block.cost // count) for start, end in pairwise(edges)]


def _first_rows(source: Source, blocks: list[Unit], limit: int) -> Iterator[Unit]:
    """The first `limit` rows of each task. Only a file whose rows name their tasks is read."""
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
            start, end = kept[0], kept[-1] + 1
            only = None if len(kept) == end - start else tuple(kept)
            yield Unit(block.file, start, end, block.cost * len(kept) // block.rows, only)
