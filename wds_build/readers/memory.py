"""Rows that a Python caller holds: a sequence of dicts, or a `datasets.Dataset`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import xxhash

from wds_build.media.media_files import MediaFiles
from wds_build.pipeline.identity import packed_row
from wds_build.pipeline.split_names import SPLIT_NAMES
from wds_build.readers.arrow_rows import class_names, json_fields, rows_of
from wds_build.readers.cells import Row
from wds_build.readers.protocol import Containers, FixedFiles
from wds_build.readers.survey import Block, BlockCutter, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import UsageError
from wds_load.storage import FileInfo, open_store

_ROWS_AT_ONCE = 64


class MemoryRows(Containers):
    """The rows count as one file, named for a hash of them all, so two lists never share an id."""

    def __init__(self, rows: Any, media_root: str | None) -> None:
        self._rows, self._media = rows, MediaFiles(open_store("."), media_root, ())
        # Nobody holds a `Dataset` without having imported its library.
        self._is_arrow = isinstance(rows, getattr(sys.modules.get("datasets"), "Dataset", ()))
        if not self._is_arrow and (not isinstance(rows, Sequence) or isinstance(rows, bytes)):
            raise UsageError(
                f"source is a {type(rows).__name__}: give a path, a list of dicts, or one split of "
                "a `datasets` dataset that is not streamed"
            )
        if self._is_arrow and rows.format["type"] == "custom":
            raise UsageError("the dataset's transform would not be applied: use map, or format=")
        cutter, digest, size = BlockCutter(), xxhash.xxh3_128(), 0
        columns: dict[str, None] = {}
        for row in self._read(0, len(rows)):
            packed = b"" if isinstance(row, BadRow) else packed_row(row)
            columns.update(dict.fromkeys(() if isinstance(row, BadRow) else row))
            digest.update(packed)
            cutter.add(size, size := size + len(packed))
        kind, classes, stem = "list", {}, "rows"
        if self._is_arrow:
            kind, classes = "arrow", class_names(rows.features.arrow_schema)
            named = str(rows.split).partition("[")[0]
            stem = named if named in SPLIT_NAMES else stem
        self._survey = Survey(tuple(columns), cutter.blocks(), digest.hexdigest(), kind, classes)
        self._file = FileInfo(f"{stem}-{digest.hexdigest()[:16]}", size)
        self.store = FixedFiles("the source", {self._file.path: size})

    def with_rows(self, fits: Callable[[FileInfo], bool], out: str | None = None) -> list[FileInfo]:
        return [self._file]

    def survey(self, file: FileInfo) -> Survey:
        return self._survey

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        for block in blocks:
            yield from self._read(block.first_row, block.first_row + block.rows)

    def media_folder(self, file: FileInfo) -> tuple[MediaFiles, str]:
        return self._media, ""

    def _read(self, start: int, end: int) -> Iterator[Row | BadRow]:
        if not self._is_arrow:
            for row in map(self._rows.__getitem__, range(start, end)):
                if isinstance(row, Mapping) and all(isinstance(key, str) for key in row):
                    yield row
                else:
                    yield BadRow(f"the row is a {type(row).__name__}, not a dict of columns")
            return
        from datasets.table import embed_table_storage

        # As Arrow, images stay the files that they are, and are not decoded to be saved again.
        tables = self._rows.with_format("arrow")
        for first in range(start, end, _ROWS_AT_ONCE):
            table = embed_table_storage(tables[first : min(first + _ROWS_AT_ONCE, end)])
            for batch in table.to_batches():
                yield from rows_of(batch, json_fields(table.schema))
