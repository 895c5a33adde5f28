"""Files that describe the rows, and hold none: what tools write beside their data, tables of
figures, and lists that say which rows are held out, by their ids or their files' names.

splits.json, .yaml    {"train": [NAME, ...], "test": [...]}, or {NAME: "test", ...}
test_ids.json         [NAME, ...]
test.txt, .lst        a NAME on each line, with a class's number after it or not
splits.csv            the columns NAME and `split`
test.csv              the column NAME
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import yaml

from wds_build.notices import Notice, unused_column
from wds_build.pipeline.splits import split_of_label
from wds_build.readers.cells import FileRow, Row, as_list, leaves
from wds_build.readers.csv_file import CsvReader
from wds_build.readers.file_reader import MAX_ROW_BYTES, FileReader
from wds_build.readers.json_file import JsonReader, parse_json
from wds_build.readers.json_object import FitsAFormat, is_subset_file
from wds_build.readers.layouts import (
    path_suffixes,
)
from wds_build.readers.listing import Listing
from wds_build.readers.tar_file import DOWNLOAD_NOTES
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, StoreError
from wds_load.format.progress import NoticeCount
from wds_load.storage import FileInfo, Store
from wds_load.storage.local import LocalStore

NO_ROWS = Notice(
    "file passed over: notes or figures, and no rows",
    "if it holds rows, name it as SOURCE, with --source-root and --append",
)
#: How many of a file's first rows show what it is.
ROWS_TO_SEARCH = 1000

# Names that tools give their own files, and a key that tells theirs from a user's rows.
# With no key, theirs is any single object.
_TOOL_FILES = {
    "state.json": "_data_files",
    "dataset_dict.json": "splits",
    "dataset_info.json": None,
    "dataset_infos.json": None,
    "rejects.jsonl": "cause",
    "trainer_log.jsonl": "current_steps",
}
# PyTorch's examples give weights this ending, though they are no tar.
_WEIGHTS = re.compile(r".*\.(pth|ckpt)\.tar")
_DATASETS_MAP_CACHE = re.compile(r"(.*/)?cache-[0-9a-f]+[^/]*\.arrow")
# The name of a table about the data, and of a column that only tells rows apart or sorts them.
_ABOUT_THE_DATA = re.compile(r"(?i)(.*[-_./])?(meta|info|config|stats|statistics|croissant)\.\w+")
_LABEL_COLUMN = re.compile(
    r"(?i)(.*[_ ])?(id|key|name|file|path|url|source|licen[cs]e|split|label|category|type|model"
    r"|task|lang(uage)?|date|hash)"
)
NUMBER = re.compile(r"[-+\d.,e% ]*")
_MAX_LABEL = 40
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
        for name in path_suffixes(posixpath.normpath(path)):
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


# Tools' files, and tables of figures


def tool_files(
    files: Sequence[FileReader], paths: set[str], fits: FitsAFormat
) -> dict[str, Notice | None]:
    """Those that a known tool wrote, each with its notice if it needs one. `paths` are SOURCE's."""
    found: dict[str, Notice | None] = dict.fromkeys(_img2dataset_paths(files, paths, fits))
    found |= dict.fromkeys(filter(_DATASETS_MAP_CACHE.fullmatch, paths))
    found |= dict.fromkeys(filter(_WEIGHTS.fullmatch, paths), NO_ROWS)
    objects: dict[str, Row] = {}
    for file in files:
        name = posixpath.basename(file.path)
        if name in _TOOL_FILES and isinstance(file, JsonReader):
            content = _read_tool_file(file, _TOOL_FILES[name])
            if content is not None:
                found[file.path] = None
                objects[file.path] = content
            elif not fits(file):
                found[file.path] = NO_ROWS
    saved = _saved_files(objects, files[0].store) if objects else set()
    for path in (file.path for file in files if file.path.endswith(".arrow")):
        # `save_to_disk` deletes nothing that an earlier call has left.
        if objects.get(posixpath.join(posixpath.dirname(path), "state.json")) and path not in saved:
            found.setdefault(path, NO_ROWS)
    return found


def _img2dataset_paths(
    files: Sequence[FileReader], paths: set[str], fits: FitsAFormat
) -> Iterator[str]:
    """The `N.parquet` and `N_stats.json` that img2dataset writes beside its `N.tar` or `N/`."""
    folders = {posixpath.dirname(path) for path in paths}
    for file in files:
        stem = file.path.removesuffix(".parquet").removesuffix("_stats.json")
        has_stats = f"{stem}_stats.json" in paths and posixpath.basename(stem).isdecimal()
        has_tar = f"{stem}.tar" in paths
        if file.path == f"{stem}_stats.json":
            is_theirs = has_stats and (has_tar or f"{stem}.parquet" in paths)
        elif file.path != f"{stem}.parquet":
            continue
        elif has_stats:
            is_theirs = has_tar or stem in folders
        else:
            is_theirs = has_tar and "key" in file.scan.columns and not fits(file)
        if is_theirs:
            yield file.path


def _read_tool_file(file: JsonReader, key: str | None) -> Row | None:
    """The first object of one of `_TOOL_FILES`, given its key there. `None` if no tool wrote it."""
    try:
        first, is_single = file.first_row()
    except StoreError:
        raise
    except DatasetError:
        return None
    if first is None:
        return {}
    if isinstance(first, BadRow):
        return None
    by_the_tool = key in first if key else is_single
    return first if by_the_tool else None


def _saved_files(objects: dict[str, Row], store: Store) -> set[str]:
    """The paths that `save_to_disk` lists in its `state.json` files. Raises if one is missing."""
    paths = set()
    for state_path, state in objects.items():
        folder = posixpath.dirname(state_path)
        parent, split = posixpath.split(folder)
        splits = objects.get(posixpath.join(parent, "dataset_dict.json"), {}).get("splits")
        if split and isinstance(splits, list) and split not in splits:
            continue
        for name in _texts_under(state.get("_data_files"), "filename"):
            path = posixpath.join(folder, posixpath.basename(name))
            if not store.exists(path):
                raise DatasetError(
                    f"{store.describe(path)} is missing, though state.json lists it: fetch it, or "
                    "delete state.json to build without it"
                )
            paths.add(path)
    return paths


def subset_copies(files: Iterable[FileReader]) -> Iterator[str]:
    """The paths to which those of the files that are subset files have had their rows copied."""
    for file in files:
        content = file.first_row()[0] if isinstance(file, JsonReader) else None
        if isinstance(content, dict) and is_subset_file(content):
            for copy in _texts_under(content.get("configs"), "output_file"):
                yield posixpath.normpath(posixpath.join(posixpath.dirname(file.path), copy))


def _texts_under(objects: Any, key: str) -> list[str]:
    """The texts that a list of objects has under that key. Anything malformed is skipped."""
    if not isinstance(objects, list):
        return []
    values = (each.get(key) for each in objects if isinstance(each, dict))
    return [value for value in values if isinstance(value, str)]


def is_bookkeeping(file: FileReader, fits: FitsAFormat) -> bool:
    """Whether a table is in no row format, and has nothing to learn: only ids, scores, labels."""
    if fits(file):
        return False
    if _ABOUT_THE_DATA.fullmatch(file.path):
        return True
    with_text = set()
    for row in islice(file.all_rows(), ROWS_TO_SEARCH):
        for name, cell in () if isinstance(row, BadRow) else row.items():
            texts = [each for each in leaves(cell) if isinstance(each, str)]
            if any(
                text.endswith("?") or (len(text) > _MAX_LABEL and " " in text) for text in texts
            ):
                return False
            if not all(map(NUMBER.fullmatch, texts)) and not _LABEL_COLUMN.fullmatch(name):
                with_text.add(name)
    # Two could be a question and its answer.
    return len(with_text) < 2


def columns_outside_shards(
    tables: Sequence[FileReader], shards: Sequence[FileReader]
) -> Iterator[NoticeCount]:
    """A notice for each column of img2dataset's parquet files that its shards lack."""
    in_shards = {name for reader in shards for name in reader.scan.columns} if tables else ()
    remedy = "only the shards are read: put it in each KEY.json, or --ignore it"
    for table in tables:
        # Nothing else needs the file, so a damaged one does not stop the build.
        with suppress(DatasetError):
            for name in table.scan.columns:
                if name not in in_shards and not DOWNLOAD_NOTES.fullmatch(name):
                    yield replace(unused_column(name), remedy=remedy).at(table.path, 0)
