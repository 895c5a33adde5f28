"""The files of a source, each as a reader: SOURCE on a store, or rows that are held in memory."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import xxhash

from wds_build.media.paths import MediaFinder
from wds_build.notices import merge_notices, unused_column
from wds_build.pipeline.identity import serialise_row
from wds_build.pipeline.splits import SPLIT_NAMES
from wds_build.readers import arrow_files, layouts, other_files
from wds_build.readers.cells import Row, media_kind
from wds_build.readers.file_reader import BlockCutter, FileReader, Scan
from wds_build.readers.listing import list_source
from wds_build.readers.tar_file import DOWNLOAD_NOTES
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError, UsageError
from wds_load.format.progress import Block, NoticeCount, generation_after
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import read_manifest
from wds_load.storage import FileInfo, open_store


class ListedFiles:
    """SOURCE on a store: a folder, a file or a glob. `readers` has its files of rows."""

    def __init__(
        self,
        location: str,
        fits: other_files.FitsAFormat,
        source_root: str | None = None,
        media_root: str | None = None,
        out: str | None = None,
    ) -> None:
        listing = list_source(location, source_root)
        store = listing.store
        zips = [file.path for file in listing.files if file.path.lower().endswith(".zip")]
        self._media = MediaFinder(store, media_root, zips)
        self._files, self._dataset_files = listing.split_off_datasets(out)
        self._candidates = [
            reader(store, file, self._media)
            for file in self._files
            if (reader := layouts.reader_of(file.path))
        ]
        self._tool_paths: set[str] = set()
        if listing.is_one_file:
            (file,) = self._files
            document = layouts.LooseReader(store, file.path, self._media, [layouts.LooseRow(file)])
            self.readers = self._candidates or [document]
        else:
            paths = {file.path for file in self._files}
            found = other_files.find_data_files(self._without_copies(out), paths, fits)
            self._tool_paths = found.tool_paths
            folder = layouts.Folder(store, self._media, self._files, found.with_rows)
            by_layout = (find_rows(folder) for find_rows in layouts.LAYOUTS)
            # With nothing else, doubtful files were meant as data. Their scan says what is wrong.
            self.readers = next(filter(None, by_layout), found.doubtful)
        if not self.readers:
            raise _no_rows(listing.shown, listing.files)

    def _without_copies(self, out: str | None) -> list[FileReader]:
        """The candidates in one form each, and in any other that the build in OUT has."""
        paths = {reader.path for reader in self._candidates}
        copies = {path for path in paths if other_files.is_compressed_copy(path, paths)}
        if copies and out:
            copies -= _source_paths_of(out)
        return [reader for reader in self._candidates if reader.path not in copies]

    @cached_property
    def notices(self) -> list[NoticeCount]:
        """Those about the source as a whole, such as files that were passed over."""
        used = self._tool_paths | {file.path for reader in self.readers for file in reader.parts}
        unused = [file.path for file in self._files if file.path not in used]
        data = [reader for reader in self.readers if not isinstance(reader, layouts.LooseReader)]
        of_files = list(other_files.passed_over(unused, data, self._media))
        of_files += [other_files.BUILT_DATASET.at(file.path, 0) for file in self._dataset_files]
        return [*merge_notices(of_files), *merge_notices(self._columns_outside_the_shards())]

    def _columns_outside_the_shards(self) -> Iterator[NoticeCount]:
        """A notice for each column of img2dataset's parquet files that its shards lack."""
        of_tools = (reader for reader in self._candidates if reader.path in self._tool_paths)
        tables = [reader for reader in of_tools if reader.path.endswith(".parquet")]
        if not tables:
            return
        in_shards = {name for reader in self.readers for name in reader.scan.columns}
        remedy = "only the shards are read: put it in each KEY.json, or --ignore it"
        for table in tables:
            # Nothing else needs the file, so a damaged one does not stop the build.
            with suppress(DatasetError):
                for name in table.scan.columns:
                    if name not in in_shards and not DOWNLOAD_NOTES.fullmatch(name):
                        yield replace(unused_column(name), remedy=remedy).at(table.path, 0)


def _no_rows(shown: str, files: Sequence[FileInfo]) -> DatasetError:
    message = f"{shown} has no parquet, JSON, Arrow, tar, CSV or text file of rows"
    endings = sorted({PurePosixPath(file.path).suffix for file in files} - {""})
    if endings:
        message += f", only {', '.join(endings[:10])}"
    if any(map(media_kind, endings)):
        message += ". Images need a metadata.csv with file_name, or a .txt beside each"
    return DatasetError(message)


def _source_paths_of(out: str) -> set[str]:
    """The source files of the dataset in OUT, and of the build that is under way there."""
    store = open_store(out)
    manifest = None
    with suppress(MissingFileError):
        manifest = read_manifest(store)
    plan = read_plan(store, generation_after(manifest))
    return {file.path for build in (manifest, plan) if build for file in build.sources}


class MemoryRows(FileReader):
    """Rows that a Python caller holds: a sequence of dicts, or a `datasets.Dataset`.

    They count as one file, named for a hash of them all, so that two lists never share an id.
    """

    is_stream = False

    def __init__(self, rows: Any, media_root: str | None) -> None:
        self._rows = rows
        # Nobody holds a `Dataset` without having imported its library.
        self._is_dataset = isinstance(rows, getattr(sys.modules.get("datasets"), "Dataset", ()))
        if not self._is_dataset and (not isinstance(rows, Sequence) or isinstance(rows, bytes)):
            raise UsageError(
                f"source is a {type(rows).__name__}: give a path, a list of dicts, or one split of "
                "a `datasets` dataset that is not streamed"
            )
        if self._is_dataset and rows.format["type"] == "custom":
            raise UsageError("the dataset's transform would not be applied: use map, or format=")
        self.is_padded = self._is_dataset
        self.scan = self._scan()
        split = str(rows.split).partition("[")[0] if self._is_dataset else ""
        stem = split if split in SPLIT_NAMES else "rows"
        size = sum(block.size for block in self.scan.blocks)
        file = FileInfo(f"{stem}-{self.scan.fingerprint[:16]}", size)
        store = open_store(".")
        super().__init__(store, file, MediaFinder(store, media_root, ()))
        self.name = "the source"

    def size(self) -> int:
        return self.file.size

    def etag(self) -> str:
        return self.path

    def _scan(self) -> Scan:
        cutter = BlockCutter()
        digest = xxhash.xxh3_128()
        columns: dict[str, None] = {}
        for row in self._between(0, len(self._rows)):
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
        return replace(scan, framing="arrow", class_names=class_names)

    def _read(self, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        for block in blocks:
            yield from self._between(block.first_row, block.first_row + block.rows)

    def _between(self, start: int, end: int) -> Iterator[Row | BadRow]:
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
