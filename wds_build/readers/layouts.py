"""The ways in which rows are laid out: the table `FILE_READERS`, loose files, and rows in memory.

A *data file* holds many rows. A *loose row* is a document, or an image with a `.txt` beside it.
"""

import posixpath
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from wds_build.media.paths import MediaFinder
from wds_build.pipeline.identity import serialise_row
from wds_build.pipeline.splits import SPLIT_NAMES, named_split, split_of_label
from wds_build.readers import arrow_files
from wds_build.readers.cells import FileRow, Row, excerpt, media_kind
from wds_build.readers.csv_file import CsvReader
from wds_build.readers.file_reader import (
    COMPRESSED_ENDINGS,
    MAX_ROW_BYTES,
    BlockCutter,
    FileReader,
    Scan,
)
from wds_build.readers.id_file import IdReader
from wds_build.readers.json_file import JsonReader
from wds_build.readers.tar_file import TarReader
from wds_build.trajectory import BadRow, RejectKind
from wds_load.errors import UsageError
from wds_load.format.progress import Block
from wds_load.storage import CancellableExecutor, FileInfo, Store, open_store

FILE_READERS = (
    arrow_files.ParquetReader,
    JsonReader,
    arrow_files.ArrowReader,
    TarReader,
    CsvReader,
)
DOCUMENT_ENDINGS = (".txt", ".md")

_READER_BY_ENDING: dict[str, type[FileReader]] = {
    ending + compressed: reader
    for reader in FILE_READERS
    for ending in reader.endings
    for compressed in (("", *COMPRESSED_ENDINGS) if reader.is_stream else ("",))
}
#: The endings that a SOURCE of one file may have, and the same for a message.
ENDINGS = (*_READER_BY_ENDING, *DOCUMENT_ENDINGS, *IdReader.endings)
ENDINGS_SHOWN = (
    ", ".join(ending for reader in FILE_READERS for ending in reader.endings)
    + " (compressed or not), .txt, .md, .bin or .npy"
)
_ENDING = re.compile(r"(\.[a-z]+)?(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)


def split_ending(path: str) -> tuple[str, str]:
    """A path's stem, and its ending with that of any compression."""
    stem = _ENDING.sub("", path, count=1)
    return stem, path[len(stem) :]


def stem_of(path: str) -> str:
    """A data file's name without its folders, its ending and that of any compression."""
    return split_ending(posixpath.basename(path))[0]


def bare_name(path: str) -> str:
    """Any file's name without its folders and its last ending."""
    return posixpath.splitext(posixpath.basename(path))[0]


def path_suffixes(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def reader_of(path: str) -> type[FileReader] | None:
    """The reader for a file's ending, such as `.jsonl` or `.jsonl.gz`."""
    endings = ["." + part for part in path.lower().rsplit(".", 2)[1:]]
    return _READER_BY_ENDING.get("".join(endings)) or _READER_BY_ENDING.get("".join(endings[-1:]))


@dataclass(frozen=True)
class LooseRow:
    """The files of one row: a document, or a caption and its image."""

    text: FileInfo
    image: FileInfo | None = None

    @property
    def files(self) -> tuple[FileInfo, ...]:
        return (self.image, self.text) if self.image else (self.text,)


class LooseReader(FileReader):
    """A folder's loose rows as one source file, `FOLDER/*`, or a document that is all of SOURCE.

    A unit of work for each of a million files would cost more than the work.
    """

    is_stream = False

    def __init__(self, store: Store, path: str, media: MediaFinder, rows: list[LooseRow]) -> None:
        parts = [file for row in rows for file in row.files]
        whole = FileInfo(path, sum(file.size for file in parts))
        super().__init__(store, whole, media.for_loose_files())
        self.parts = parts
        self._rows = rows
        self._is_folder = path != parts[0].path

    def size(self) -> int:
        return self.file.size if self._is_folder else super().size()

    def etag(self) -> str:
        return "" if self._is_folder else super().etag()

    def _scan(self) -> Scan:
        """From the listing alone. An edit that keeps a size shows only in its row's hash."""
        digest = xxhash.xxh3_128()
        cutter = BlockCutter()
        for row in self._rows:
            names_and_sizes = [(posixpath.basename(file.path), file.size) for file in row.files]
            digest.update(ascii(names_and_sizes).encode())
            cutter.add_next(sum(file.size for file in row.files))
        columns = ("id", "image", "caption") if self._rows[0].image else ("id", "text")
        return Scan(columns, cutter.blocks(), digest.hexdigest(), "folder")

    def _read(self, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        wanted = self._rows[blocks[0].first_row : blocks[-1].first_row + blocks[-1].rows]
        at_once = self.store.concurrency
        with CancellableExecutor(at_once) as executor:
            yield from executor.map_ahead(self._read_row, wanted, at_once)

    def _read_row(self, row: LooseRow) -> Row | BadRow:
        name = posixpath.basename(row.text.path)
        if row.text.size > MAX_ROW_BYTES:
            cause = f"{excerpt(name)} is larger than {MAX_ROW_BYTES >> 20} MiB"
            return BadRow(cause, RejectKind.ROW_TOO_LARGE)
        try:
            text = self.store.read(row.text.path, MAX_ROW_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError:
            return BadRow(f"{excerpt(name)} is not UTF-8 text", RejectKind.DAMAGED_TEXT)
        if not row.image:
            return FileRow(name, {"id": name, "text": text})
        image = posixpath.basename(row.image.path)
        return FileRow(image, {"id": image, "image": image, "caption": text.rstrip("\r\n")})


def loose_readers(store: Store, media: MediaFinder, rows: Sequence[LooseRow]) -> list[FileReader]:
    """A reader for each `FOLDER/*`, and each `FOLDER/*_test_*` of files named for a split."""
    groups: dict[str, list[LooseRow]] = {}
    for row in rows:
        folder, name = posixpath.split(row.text.path)
        split = named_split(name)
        path = posixpath.join(folder, f"*_{split}_*" if split else "*")
        groups.setdefault(path, []).append(row)
    return [LooseReader(store, path, media, groups[path]) for path in sorted(groups)]


def captioned_images(files: Sequence[FileInfo]) -> list[LooseRow]:
    """The images `NAME.png` that have a `NAME.txt`, a `NAME.png.txt` or a `NAME.caption`."""
    texts = (file for file in files if file.path.lower().endswith((".caption", ".txt")))
    by_stem = {posixpath.splitext(file.path)[0]: file for file in texts}
    rows = []
    for file in files:
        if media_kind(file.path) == "image":
            caption = by_stem.get(posixpath.splitext(file.path)[0]) or by_stem.get(file.path)
            if caption:
                rows.append(LooseRow(caption, file))
    return rows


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
        #: The split that a `Dataset` knows itself to be.
        self.split = split_of_label(split)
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
                yield from arrow_files.rows_of_batch(
                    batch, arrow_files.fields_to_convert(table.schema)
                )
