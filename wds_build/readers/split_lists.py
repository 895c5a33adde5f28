"""Files that hold no rows, and say which rows are held out by their ids or their files' names.

splits.json, .yaml    {"train": [NAME, ...], "test": [...]}, or {NAME: "test", ...}
test_ids.json         [NAME, ...]
test.txt, .lst        a NAME on each line, with a class's number after it or not
splits.csv            the columns NAME and `split`
test.csv              the column NAME
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from wds_build.pipeline.splits import split_of_label
from wds_build.readers.cells import FileRow, Row, as_list
from wds_build.readers.csv_file import CsvReader
from wds_build.readers.file_reader import MAX_ROW_BYTES, FileReader
from wds_build.readers.json_file import parse_json
from wds_build.readers.listing import Listing
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store
from wds_load.storage.local import LocalStore

_ID_COLUMNS = ("id", "pid", "uid", "sample_id", "question_id", "image_id", "key")
_PATH_COLUMNS = ("file_name", "filename", "image", "images", "image_path", "video", "path", "file")
_SURELY_A_LIST = re.compile(r"(?i)(splits?|ids)\.(json|ya?ml|txt|csv)$")
_LINE_ENDINGS = (".txt", ".lst", ".list", ".ids")
_LINE = re.compile(r"(\S+)(\s+-?\d+)?")
# Enough of a file to tell a list from rows.
_HEAD_BYTES = 4096


class SplitLists:
    """All of a source's lists. A name that any of them holds out is held out."""

    def __init__(self) -> None:
        #: The lists that hold something out.
        self.paths: list[str] = []
        self._splits: dict[str, str] = {}
        self._by_base_name: dict[str, str] = {}
        self._id_columns: tuple[str, ...] = _ID_COLUMNS

    def add(self, store: Store, file: FileInfo, reader: FileReader | None) -> bool:
        """Take in the file if it is such a list, and say whether it is."""
        if isinstance(reader, CsvReader):
            entries = list(self._read_table(reader))
        else:
            entries = list(_read_list(store, file))
        for name, split in entries:
            name = posixpath.normpath(name)
            base_name = posixpath.basename(name)
            for splits, key in ((self._splits, name), (self._by_base_name, base_name)):
                if splits.get(key, "train") == "train":
                    splits[key] = split
        if any(split != "train" for _, split in entries):
            self.paths.append(file.path)
        return bool(entries)

    def add_neighbours(self, listing: Listing) -> None:
        """Take in the lists on a disk that lie beside a SOURCE which is one file."""
        if not isinstance(listing.store, LocalStore):
            return
        source = listing.files[0].path
        folder = posixpath.dirname(source)
        for entry in os.scandir(listing.store.root / folder):
            path = posixpath.join(folder, entry.name)
            if path != source and _SURELY_A_LIST.search(entry.name) and entry.is_file():
                file = FileInfo(path, entry.stat().st_size)
                is_csv = path.endswith(".csv")
                table = CsvReader(listing.store, file, listing.media) if is_csv else None
                self.add(listing.store, file, table)
        # They may be about other files of that folder, so they need not name any row.
        self.paths.clear()

    def of_path(self, path: str) -> str | None:
        """The split of a file, which a list may name without its first folders or its ending."""
        parts = posixpath.normpath(path).split("/")
        for first in range(len(parts)):
            name = "/".join(parts[first:])
            if split := self._splits.get(name) or self._splits.get(posixpath.splitext(name)[0]):
                return split
        return self._by_base_name.get(path)

    def of_row(self, row: Row) -> str | None:
        if not self._splits:
            return None
        own_id = next((row[name] for name in self._id_columns if row.get(name) is not None), None)
        if split := self._splits.get(str(own_id)):
            return split
        paths = [row.origin] if isinstance(row, FileRow) else []
        for name in _PATH_COLUMNS:
            cells = [] if isinstance(row.get(name), dict) else as_list(row.get(name))
            paths += [cell for cell in cells if isinstance(cell, str)]
        return next(filter(None, map(self.of_path, paths)), None)

    def _read_table(self, reader: CsvReader) -> Iterator[tuple[str, str]]:
        columns = {name.lower(): name for name in reader.header()}
        label = columns.pop("split", None)
        stem = posixpath.basename(reader.path)
        # With no `split`, a column of paths is one of images to be built.
        names = {*_ID_COLUMNS, *_PATH_COLUMNS} if label else set(_ID_COLUMNS)
        if not (label or split_of_label(stem)) or len(columns) != 1 or not columns.keys() <= names:
            return
        (key,) = columns.values()
        if key in _ID_COLUMNS:
            self._id_columns = (key, *self._id_columns)
        rows = (row for row in reader.all_rows() if not isinstance(row, BadRow))
        yield from _with_splits((row[key], row[label] if label else stem) for row in rows)


def _read_list(store: Store, file: FileInfo) -> Iterable[tuple[str, str]]:
    stem, ending = posixpath.splitext(posixpath.basename(file.path))
    if ending not in (".json", ".yaml", ".yml", *_LINE_ENDINGS):
        return ()
    split = split_of_label(stem)
    if not split and "split" not in file.path.lower():
        return ()
    head = store.read_range(file.path, 0, min(file.size, _HEAD_BYTES))
    if head.count(b"{") > 1 or file.size > MAX_ROW_BYTES:
        return ()
    data = store.read(file.path)
    text = data.decode("utf-8-sig", "replace")
    value: Any
    if ending in _LINE_ENDINGS:
        lines = [_LINE.fullmatch(line.strip()) for line in text.splitlines() if line.strip()]
        value = [line and line[1] for line in lines]
    elif ending == ".json":
        try:
            value = parse_json(data)
        except BadRow:
            return ()
    else:
        value = parse_yaml(text, store.describe(file.path)) if "split" in stem.lower() else {}
    if split and _is_list_of_names(value):
        return [(str(name), split) for name in value]
    if not isinstance(value, dict):
        return ()
    if all(isinstance(label, str) and split_of_label(label) for label in value.values()):
        return _with_splits(value.items())
    lists = [(label, names) for label, names in value.items() if _is_list_of_names(names)]
    return _with_splits((name, label) for label, names in lists for name in names)


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str | int) for name in value)


def _with_splits(labelled: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, str]]:
    for name, label in labelled:
        if split := split_of_label(str(label)):
            yield str(name), split


def parse_yaml(text: str, shown: str) -> dict[Any, Any]:
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise DatasetError(f"{shown} names splits, and is broken YAML: {error}") from None
    return content if isinstance(content, dict) else {}
