"""Which of a folder's files hold its rows: the tables `FILE_READERS` and `LAYOUTS`.

A *data file* holds many rows, and has a file reader. A *loose row* is a file that is one row: a
document, or an image with a `.txt` beside it. A folder's loose rows count as one source file,
`FOLDER/*`, since a unit of work for each of a million files would cost more than the work.
"""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import xxhash

from wds_build.pipeline.splits import named_split
from wds_build.readers.arrow_files import ARROW, PARQUET
from wds_build.readers.cells import FileRow, Row, excerpt
from wds_build.readers.csv_file import CSV
from wds_build.readers.file_reader import (
    COMPRESSED_ENDINGS,
    MAX_ROW_BYTES,
    BlockCutter,
    FileReader,
    Scan,
)
from wds_build.readers.json_file import JSON
from wds_build.readers.listing import is_boilerplate, media_kind
from wds_build.readers.tar_file import TAR
from wds_build.trajectory import BadRow, RejectKind
from wds_load.format.progress import Block
from wds_load.storage import CancellableExecutor, FileInfo, Store

FILE_READERS = (PARQUET, JSON, ARROW, TAR, CSV)
DOCUMENT_ENDINGS = (".txt", ".md")

_READER_BY_ENDING = {
    ending + compressed: reader
    for reader in FILE_READERS
    for ending in reader.endings
    for compressed in (("", *COMPRESSED_ENDINGS) if reader.is_stream else ("",))
}
#: The endings that a SOURCE of one file may have, and the same for a message.
ENDINGS = (*_READER_BY_ENDING, *DOCUMENT_ENDINGS)
ENDINGS_SHOWN = (
    ", ".join(ending for reader in FILE_READERS for ending in reader.endings)
    + " (compressed or not), .txt or .md"
)


def reader_of(path: str) -> FileReader | None:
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


@dataclass(frozen=True)
class Folder:
    """What a layout chooses from."""

    files: Sequence[FileInfo]
    #: Those of the files that have a reader, and are not metadata or a copy of another.
    data_files: Sequence[FileInfo]
    #: JSON files that look like metadata, though no known tool wrote them.
    doubtful: Sequence[FileInfo]
    scan: Callable[[FileInfo], Scan]

    def read_by(self, *readers: FileReader) -> list[FileInfo]:
        return [file for file in self.data_files if reader_of(file.path) in readers]

    @cached_property
    def captioned_images(self) -> list[LooseRow]:
        """The images `NAME.png` that have a `NAME.txt` or a `NAME.png.txt`."""
        texts = (file for file in self.files if file.path.lower().endswith(".txt"))
        by_stem = {file.path[: -len(".txt")]: file for file in texts}
        rows = []
        for file in self.files:
            if media_kind(file.path) == "image":
                caption = by_stem.get(posixpath.splitext(file.path)[0]) or by_stem.get(file.path)
                if caption:
                    rows.append(LooseRow(caption, file))
        return rows

    @cached_property
    def documents(self) -> list[LooseRow]:
        """The texts. Captions count too if they are the fewer: their images are illustrations."""
        texts = [file for file in self.files if file.path.lower().endswith(DOCUMENT_ENDINGS)]
        texts = [file for file in texts if not is_boilerplate(file.path)]
        captions = {row.text for row in self.captioned_images}
        not_captions = [file for file in texts if file not in captions]
        mostly_captions = len(self.captioned_images) >= len(not_captions)
        return [LooseRow(file) for file in (not_captions if mostly_captions else texts)]


def _webdataset_tars(folder: Folder) -> list[FileInfo]:
    """The tars, unless they hold only media beside a CSV, whose rows then name that media."""
    tars = folder.read_by(TAR)
    if tars and folder.read_by(CSV):
        only_media = set(folder.scan(tars[0]).columns) <= {"id", "image", "video"}
        return [] if only_media else tars
    return tars


def _captioned_images(folder: Folder) -> list[LooseRow]:
    """The captioned images, unless a `metadata.csv` lists the images or documents are more."""
    if any(posixpath.basename(file.path).startswith("metadata.") for file in folder.read_by(CSV)):
        return []
    return folder.captioned_images if len(folder.captioned_images) >= len(folder.documents) else []


#: A folder has the first layout that finds rows in it. So the README, the statistics and the
#: archive of images that lie beside the data never become rows.
LAYOUTS: dict[str, Callable[[Folder], Sequence[FileInfo | LooseRow]]] = {
    "parquet and JSON": lambda folder: folder.read_by(PARQUET, JSON),
    "Arrow": lambda folder: folder.read_by(ARROW),
    "WebDataset": _webdataset_tars,
    "captioned images": _captioned_images,
    "CSV": lambda folder: folder.read_by(CSV),
    "documents": lambda folder: folder.documents,
    # With nothing else, these were meant as data, and their scan will say what is wrong.
    "JSON in no row format": lambda folder: folder.doubtful,
}


def choose_rows(folder: Folder) -> tuple[list[FileInfo], list[LooseRow]]:
    """The data files and the loose rows of the folder's layout. Both are empty if it has none."""
    for find_rows in LAYOUTS.values():
        if found := find_rows(folder):
            data_files = [each for each in found if isinstance(each, FileInfo)]
            loose_rows = [each for each in found if isinstance(each, LooseRow)]
            return data_files, loose_rows
    return [], []


# Reading loose rows


def group_loose_rows(rows: Sequence[LooseRow]) -> dict[FileInfo, list[LooseRow]]:
    """The rows by source file: `FOLDER/*`, or `FOLDER/*_test_*` for those named for a split."""
    groups: dict[str, list[LooseRow]] = {}
    for row in rows:
        folder, name = posixpath.split(row.text.path)
        split = named_split(name)
        path = posixpath.join(folder, f"*_{split}_*" if split else "*")
        groups.setdefault(path, []).append(row)
    return {
        FileInfo(path, sum(file.size for row in group for file in row.files)): group
        for path, group in sorted(groups.items())
    }


def scan_loose_rows(rows: Sequence[LooseRow]) -> Scan:
    """A scan from the listing alone. An edit that keeps a size shows only in its row's hash."""
    digest = xxhash.xxh3_128()
    cutter = BlockCutter()
    for row in rows:
        names_and_sizes = [(posixpath.basename(file.path), file.size) for file in row.files]
        digest.update(ascii(names_and_sizes).encode())
        cutter.add_next(sum(file.size for file in row.files))
    columns = ("id", "image", "caption") if rows[0].image else ("id", "text")
    return Scan(columns, cutter.blocks(), digest.hexdigest(), "folder")


def read_loose_rows(
    store: Store, rows: Sequence[LooseRow], blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    wanted = rows[blocks[0].first_row : blocks[-1].first_row + blocks[-1].rows]
    with CancellableExecutor(store.concurrency) as executor:
        for start in range(0, len(wanted), store.concurrency):
            batch = wanted[start : start + store.concurrency]
            yield from executor.map(partial(_read_loose_row, store), batch)


def _read_loose_row(store: Store, row: LooseRow) -> Row | BadRow:
    name = posixpath.basename(row.text.path)
    if row.text.size > MAX_ROW_BYTES:
        cause = f"{excerpt(name)} is larger than {MAX_ROW_BYTES >> 20} MiB"
        return BadRow(cause, RejectKind.ROW_TOO_LARGE)
    try:
        text = store.read(row.text.path, MAX_ROW_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        return BadRow(f"{excerpt(name)} is not UTF-8 text", RejectKind.DAMAGED_TEXT)
    if not row.image:
        return FileRow(name, {"id": name, "text": text})
    image = posixpath.basename(row.image.path)
    return FileRow(image, {"id": image, "image": image, "caption": text.rstrip("\r\n")})
