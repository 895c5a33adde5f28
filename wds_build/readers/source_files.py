"""A source's files and their rows: the interface, SOURCE on a store, and rows held in memory."""

import os
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

import xxhash

from wds_build.media.paths import MediaFinder
from wds_build.notices import merge_notices, unused_column
from wds_build.pipeline.identity import serialise_row
from wds_build.pipeline.splits import SPLIT_NAMES
from wds_build.readers import arrow_files, layouts
from wds_build.readers.cells import Row
from wds_build.readers.file_reader import BlockCutter, FileReader, Scan, merge_blocks
from wds_build.readers.listing import list_source, media_kind
from wds_build.readers.other_files import PassedOver, Probe, find_data_files, passed_over
from wds_build.readers.tar_file import DOWNLOAD_NOTES
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError, UsageError
from wds_load.format.progress import Block, NoticeCount, SavedScan, Unit, generation_after
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import read_manifest
from wds_load.storage import FileInfo, open_store

#: Says whether a file's columns are those of a row format.
FitsAFormat = Callable[[FileInfo], bool]


class SourceFiles(ABC):
    """The files of a source, by their paths from the source root. Safe on many threads."""

    #: How many files are worth reading at once.
    concurrency = 1

    @abstractmethod
    def choose_files(self, fits_a_format: FitsAFormat, out: str | None = None) -> list[FileInfo]:
        """The files to build, none of which lies in `out`. It is called once, before the rest."""

    @abstractmethod
    def scan(self, file: FileInfo) -> Scan: ...

    @abstractmethod
    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""

    @abstractmethod
    def media_finder(self, file: FileInfo) -> MediaFinder: ...

    @abstractmethod
    def size(self, path: str) -> int:
        """The file's size now."""

    @abstractmethod
    def etag(self, path: str) -> str:
        """A text that changes whenever the file is written. Empty if there is none."""

    @abstractmethod
    def describe(self, path: str) -> str:
        """The file as messages name it."""

    @property
    def notices(self) -> list[NoticeCount]:
        """The notices about the source as a whole, such as files that were passed over."""
        return []

    def saved_scans(self, units: Sequence[Unit]) -> tuple[SavedScan, ...]:
        """The scans for the plan to keep, so that resuming need not read each file again."""
        return ()

    def recall(self, saved: Sequence[SavedScan]) -> None:  # noqa: B027
        """Take over a plan's saved scans, for the files that have not been written since."""


class ListedFiles(SourceFiles):
    """SOURCE on a store: a folder, a file or a glob."""

    def __init__(self, location: str, source_root: str | None, media_root: str | None) -> None:
        self._listing = list_source(
            os.fspath(location), source_root, layouts.ENDINGS, layouts.ENDINGS_SHOWN
        )
        self._store = self._listing.store
        self.concurrency = self._store.concurrency
        zips = [file.path for file in self._listing.files if file.path.lower().endswith(".zip")]
        self._media = MediaFinder(self._store, media_root, zips)
        self._scans: dict[FileInfo, Scan] = {}
        self._etags_at_scan: dict[FileInfo, str] = {}
        self._saved_scans: dict[FileInfo, SavedScan] = {}
        # What `choose_files` makes of the listing.
        self._data_files: list[FileInfo] = []
        self._loose_rows: dict[FileInfo, list[layouts.LooseRow]] = {}
        #: The size of each `FOLDER/*`, which the store does not know.
        self._folder_sizes: dict[str, int] = {}
        self._unused_files: list[FileInfo] = []
        self._dataset_files: list[FileInfo] = []
        self._img2dataset_tables: list[FileInfo] = []

    def choose_files(self, fits_a_format: FitsAFormat, out: str | None = None) -> list[FileInfo]:
        files, self._dataset_files = self._listing.split_off_datasets(out)
        if not self._listing.is_one_file:
            self._choose_by_layout(files, fits_a_format, out)
        elif layouts.reader_of(files[0].path):
            self._data_files = files
        else:
            self._loose_rows = {files[0]: [layouts.LooseRow(files[0])]}
        if not self._data_files and not self._loose_rows:
            raise self._no_rows()
        return [*self._data_files, *self._loose_rows]

    def _choose_by_layout(
        self, files: list[FileInfo], fits_a_format: FitsAFormat, out: str | None
    ) -> None:
        built_paths = cache(lambda: _source_paths_of(out))
        probe = Probe(self._store, self.scan, fits_a_format, lambda f: f.path in built_paths())
        found = find_data_files(files, probe)
        folder = layouts.Folder(files, found.with_rows, found.doubtful, self.scan)
        self._data_files, loose_rows = layouts.choose_rows(folder)
        self._loose_rows = layouts.group_loose_rows(loose_rows)
        self._folder_sizes = {file.path: file.size for file in self._loose_rows}
        used = {*self._data_files, *(file for row in loose_rows for file in row.files)}
        for file in files:
            if file.path in found.tool_paths:
                if file.path.endswith(".parquet"):
                    self._img2dataset_tables.append(file)
            elif file not in used:
                self._unused_files.append(file)

    def _no_rows(self) -> DatasetError:
        message = (
            f"{self._listing.shown} has no parquet, JSON, Arrow, tar, CSV or text file of rows"
        )
        endings = sorted({PurePosixPath(file.path).suffix for file in self._listing.files} - {""})
        if endings:
            message += f", only {', '.join(endings[:10])}"
        if any(map(media_kind, endings)):
            message += ". Images need a metadata.csv with file_name, or a .txt beside each"
        return DatasetError(message)

    def scan(self, file: FileInfo) -> Scan:
        if file not in self._scans:
            self._scans[file] = self._scan(file)
        return self._scans[file]

    def _scan(self, file: FileInfo) -> Scan:
        if file in self._loose_rows:
            return layouts.scan_loose_rows(self._loose_rows[file])
        if not file.size:
            self._store.size(file.path)  # fails for a broken link, which is listed as an empty file
        reader = _reader_for(file)
        if reader.is_stream:
            # Taken first, so that an edit during the scan makes it stale.
            etag = self._etags_at_scan[file] = self.etag(file.path)
            saved = self._saved_scans.get(file)
            if saved and saved.stamp == etag:
                return Scan(
                    saved.columns,
                    saved.blocks,
                    saved.fingerprint,
                    saved.container,
                    saved.class_names,
                )
        return reader.scan(self._store, file)

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        if not blocks:
            return
        if file in self._loose_rows:
            rows = layouts.read_loose_rows(self._store, self._loose_rows[file], blocks)
        else:
            rows = _reader_for(file).read_rows(self._store, file, self.scan(file), blocks)
        remaining = sum(block.rows for block in blocks)
        for row in islice(rows, remaining):
            remaining -= 1
            yield row
        if remaining:
            raise DatasetError(f"{self.describe(file.path)} changed while it was being read")

    def media_finder(self, file: FileInfo) -> MediaFinder:
        return self._media.for_loose_files() if file in self._loose_rows else self._media

    def size(self, path: str) -> int:
        return self._folder_sizes[path] if path in self._folder_sizes else self._store.size(path)

    def etag(self, path: str) -> str:
        return "" if path in self._folder_sizes else self._store.etag(path)

    def describe(self, path: str) -> str:
        return self._store.describe(path)

    @cached_property
    def notices(self) -> list[NoticeCount]:
        scans = ((file, self.scan(file)) for file in self._data_files)
        data = ((file.path, scan.columns, self.rows(file, scan.blocks)) for file, scan in scans)
        causes = list(passed_over(self._unused_files, data, self._media.zip_members))
        causes += [(file.path, PassedOver.BUILT_DATASET) for file in self._dataset_files]
        of_files = merge_notices(cause.notice.at(path, 0) for path, cause in causes)
        return [*of_files, *merge_notices(self._columns_outside_the_shards())]

    def _columns_outside_the_shards(self) -> Iterator[NoticeCount]:
        """A notice for each column of img2dataset's parquet files that its shards lack."""
        if not self._img2dataset_tables:
            return
        shards = (*self._data_files, *self._loose_rows)
        in_shards = {name for file in shards for name in self.scan(file).columns}
        remedy = "only the shards are read: put it in each KEY.json, or --ignore it"
        for file in self._img2dataset_tables:
            # Nothing else needs the file, so a damaged one does not stop the build.
            with suppress(DatasetError):
                for name in self.scan(file).columns:
                    if name not in in_shards and not DOWNLOAD_NOTES.fullmatch(name):
                        yield replace(unused_column(name), remedy=remedy).at(file.path, 0)

    def saved_scans(self, units: Sequence[Unit]) -> tuple[SavedScan, ...]:
        """The scans of streams, with their blocks merged so that a unit starts in each."""
        unit_starts: dict[str, list[int]] = {}
        for unit in units:
            unit_starts.setdefault(unit.file, []).append(unit.start)
        saved = []
        for file in self._data_files:
            etag = self._etags_at_scan.get(file)
            if not etag or file.path not in unit_starts:
                continue
            scan = self.scan(file)
            first_rows = [block.first_row for block in scan.blocks]
            kept = {first_rows[bisect_right(first_rows, row) - 1] for row in unit_starts[file.path]}
            blocks = merge_blocks(scan.blocks, kept)
            content = scan.columns, blocks, scan.fingerprint, scan.framing, scan.class_names
            saved.append(SavedScan(file.path, file.size, etag, *content))
        return tuple(saved)

    def recall(self, saved: Sequence[SavedScan]) -> None:
        self._saved_scans = {FileInfo(scan.path, scan.size): scan for scan in saved}


def _reader_for(file: FileInfo) -> FileReader:
    reader = layouts.reader_of(file.path)
    assert reader is not None
    return reader


def _source_paths_of(out: str | None) -> set[str]:
    """The source files of the dataset in OUT, and of the build that is under way there."""
    if not out:
        return set()
    store = open_store(out)
    manifest = None
    with suppress(MissingFileError):
        manifest = read_manifest(store)
    plan = read_plan(store, generation_after(manifest))
    return {file.path for build in (manifest, plan) if build for file in build.sources}


class MemoryRows(SourceFiles):
    """Rows that a Python caller holds: a sequence of dicts, or a `datasets.Dataset`.

    They count as one file, named for a hash of them all, so that two lists never share an id.
    """

    def __init__(self, rows: Any, media_root: str | None) -> None:
        self._rows = rows
        self._media = MediaFinder(open_store("."), media_root, ())
        # Nobody holds a `Dataset` without having imported its library.
        self._is_dataset = isinstance(rows, getattr(sys.modules.get("datasets"), "Dataset", ()))
        if not self._is_dataset and (not isinstance(rows, Sequence) or isinstance(rows, bytes)):
            raise UsageError(
                f"source is a {type(rows).__name__}: give a path, a list of dicts, or one split of "
                "a `datasets` dataset that is not streamed"
            )
        if self._is_dataset and rows.format["type"] == "custom":
            raise UsageError("the dataset's transform would not be applied: use map, or format=")
        self._scan = self._scan_rows()
        split = str(rows.split).partition("[")[0] if self._is_dataset else ""
        stem = split if split in SPLIT_NAMES else "rows"
        size = sum(block.size for block in self._scan.blocks)
        self._file = FileInfo(f"{stem}-{self._scan.fingerprint[:16]}", size)

    def _scan_rows(self) -> Scan:
        cutter = BlockCutter()
        digest = xxhash.xxh3_128()
        columns: dict[str, None] = {}
        for row in self._read(0, len(self._rows)):
            packed = b""
            if not isinstance(row, BadRow):
                packed = serialise_row(row)
                columns.update(dict.fromkeys(row))
            digest.update(packed)
            cutter.add_next(len(packed))
        scan = Scan(tuple(columns), cutter.blocks(), digest.hexdigest(), "list")
        if not self._is_dataset:
            return scan
        class_names = arrow_files.class_names(self._rows.features.arrow_schema)
        return replace(scan, framing=arrow_files.ArrowFraming.ARROW.value, class_names=class_names)

    def choose_files(self, fits_a_format: FitsAFormat, out: str | None = None) -> list[FileInfo]:
        return [self._file]

    def scan(self, file: FileInfo) -> Scan:
        return self._scan

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        for block in blocks:
            yield from self._read(block.first_row, block.first_row + block.rows)

    def media_finder(self, file: FileInfo) -> MediaFinder:
        return self._media

    def size(self, path: str) -> int:
        return self._file.size

    def etag(self, path: str) -> str:
        return path

    def describe(self, path: str) -> str:
        return "the source"

    def _read(self, start: int, end: int) -> Iterator[Row | BadRow]:
        if self._is_dataset:
            yield from self._read_dataset(start, end)
            return
        for index in range(start, end):
            row = self._rows[index]
            if isinstance(row, Mapping) and all(isinstance(key, str) for key in row):
                yield row
            else:
                yield BadRow(f"the row is a {type(row).__name__}, not a dict of columns")

    def _read_dataset(self, start: int, end: int) -> Iterator[Row | BadRow]:
        from datasets.table import embed_table_storage

        # As Arrow, images stay the files that they are, and are not decoded to be saved again.
        tables = self._rows.with_format("arrow")
        for first in range(start, end, arrow_files.BATCH_ROWS):
            table = embed_table_storage(tables[first : min(first + arrow_files.BATCH_ROWS, end)])
            for batch in table.to_batches():
                yield from arrow_files.rows_of_batch(batch, arrow_files.json_fields(table.schema))
