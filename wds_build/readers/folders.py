"""Folders in which each file is a row: documents, or images with a `.txt` beside each.

A folder's files count as one source file, `FOLDER/*`, since a unit of work for each of a million
files would cost more than the work. Those named for a split are apart, as `FOLDER/*_test_*`.
"""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import xxhash

from wds_build.pipeline.split_names import named_split
from wds_build.readers.cells import FileRow, Row, excerpt
from wds_build.readers.survey import MAX_ROW_BYTES, Block, BlockCutter, Survey
from wds_build.trajectory import BadRow
from wds_load.storage import FileInfo, Store, Transfers

DOCUMENT_ENDINGS = (".txt", ".md")


@dataclass(frozen=True)
class Entry:
    """The files of one row: a document, or a caption and its image."""

    text: FileInfo
    image: FileInfo | None = None

    @property
    def files(self) -> tuple[FileInfo, ...]:
        return (self.image, self.text) if self.image else (self.text,)


Folders = dict[FileInfo, list[Entry]]


def gather(entries: Sequence[Entry]) -> Folders:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        folder, name = posixpath.split(entry.text.path)
        split = named_split(name)
        groups.setdefault(posixpath.join(folder, f"*_{split}_*" if split else "*"), []).append(
            entry
        )
    return {
        FileInfo(path, sum(file.size for entry in group for file in entry.files)): group
        for path, group in sorted(groups.items())
    }


def survey(entries: Sequence[Entry]) -> Survey:
    """Survey from the listing alone.

    An edit that keeps a text's size shows only in its row's hash.
    """
    digest, cutter, end = xxhash.xxh3_128(), BlockCutter(), 0
    for entry in entries:
        digest.update(ascii([(posixpath.basename(f.path), f.size) for f in entry.files]).encode())
        cutter.add(end, end := end + sum(file.size for file in entry.files))
    columns = ("id", "image", "caption") if entries[0].image else ("id", "text")
    return Survey(columns, cutter.blocks(), digest.hexdigest(), "folder")


def read_rows(
    store: Store, entries: Sequence[Entry], blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    first, end = blocks[0].first_row, blocks[-1].first_row + blocks[-1].rows
    with Transfers(store.concurrency) as pool:
        for start in range(first, end, store.concurrency):
            some = entries[start : min(end, start + store.concurrency)]
            yield from pool.map(partial(_row, store), some)


def _row(store: Store, entry: Entry) -> Row | BadRow:
    name = posixpath.basename(entry.text.path)
    if entry.text.size > MAX_ROW_BYTES:
        return BadRow(f"{excerpt(name)} is larger than {MAX_ROW_BYTES >> 20} MiB", "row too large")
    try:
        text = store.read(entry.text.path, MAX_ROW_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        return BadRow(f"{excerpt(name)} is not UTF-8 text", "damaged text")
    if not entry.image:
        return FileRow(name, {"id": name, "text": text})
    image = posixpath.basename(entry.image.path)
    return FileRow(image, {"id": image, "image": image, "caption": text.rstrip("\r\n")})


class FolderStore(Store):
    """A store in which each `FOLDER/*` has a size, as a source file must, though no stamp."""

    def __init__(self, store: Store) -> None:
        self._store, self.url, self.concurrency = store, store.url, store.concurrency
        self.folder_sizes: dict[str, int] = {}

    def size(self, path: str) -> int:
        return self.folder_sizes[path] if path in self.folder_sizes else self._store.size(path)

    def stamp(self, path: str) -> str:
        return "" if path in self.folder_sizes else self._store.stamp(path)

    def read(self, path: str, limit: int | None = None) -> bytes:
        return self._store.read(path, limit)

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        return self._store.read_into(path, start, buffer)
