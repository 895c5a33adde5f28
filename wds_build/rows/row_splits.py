"""The split that a source gives a row. In order: the row's own column, its file's split, a list
that names the row, and the folder in which its media lie."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from typing import Any

from wds_build.config import BuildConfig
from wds_build.pipeline.splits import SPLIT_NAMES, named_split, says_only_a_split, split_of_label
from wds_build.readers.cells import FileRow, Row, excerpt, is_empty
from wds_build.readers.file_reader import FileReader
from wds_build.readers.file_splits import FileSplit
from wds_build.readers.layouts import MemoryRows
from wds_build.readers.metadata import SplitLists
from wds_build.readers.source_files import ListedFiles
from wds_build.rows.tracking import from_json
from wds_build.trajectory import BadRow, Image, Trajectory, images_of
from wds_load.errors import DatasetError

_SPLIT_COLUMN = re.compile(r"((data|dataset|train_?(val_?)?test)_?)?splits?(_?(name|type|label))?")
# These hold other things as often, so only a value such as `test` counts.
_OTHER_COLUMN = re.compile(
    r"(sub|data)?_?set(_?(name|type))?|partition|fold|phase|usage|train_?(val_?)?(or_)?test"
)
# In these, even `test` may be a topic.
_DOUBTFUL_COLUMN = re.compile(r"(data_?)?(type|mode|stage|group|purpose|category|tag|source)")
_DOUBTFUL_LABELS = ("test", "val", "valid", "validation", "dev", "eval", "holdout", "heldout")
# `is_valid` more often says that a row is sound.
_TRUTH_COLUMN = re.compile(r"(?:is_?|(?=h))(train|training|test|val|validation|eval|h[oe]ld_?out)")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
# Where the row came from, which its file's own split overrules.
_ORIGIN_COLUMN = re.compile(r".*_split|extra_info|meta|metadata|info")
_METADATA_FILE = re.compile(r"(?i)(.*/)?metadata\.[^/]*")
_UNCLEAR = "unclear split"
_MAX_NAMED_FILES = 20

# Rows repeat a few labels and folders.
_split_of_label = lru_cache(1024)(split_of_label)


class SourceSplits:
    """The splits of a source's files and rows. `listed` is `None` for rows in memory."""

    def __init__(self, listed: ListedFiles | None, settings: BuildConfig) -> None:
        self._listed = listed
        self._settings = settings
        self._lists = listed.split_lists if listed else SplitLists()
        self._excluded = cache(listed.splits.excluded if listed else lambda path: ())
        self.of_file = cache(self._of_file)

    def _of_file(self, file: FileReader) -> FileSplit:
        if given := self._settings.split or _given_split(file.path, self._settings.split_of):
            return FileSplit(given, is_given=True)
        if self._listed:
            return self._listed.splits.of(file)
        return FileSplit(file.split if isinstance(file, MemoryRows) else None)

    def is_named(self, file: FileReader) -> bool:
        return self.of_file(file).split is not None

    def of_row(self, file: FileReader, row: Row, trajectory: Trajectory) -> str:
        """`train` stands for the rows that the fractions divide too. Raises `BadRow`."""
        if isinstance(row, FileRow) and not {"", row.origin}.isdisjoint(self._excluded(file.path)):
            raise BadRow("Energon's list of splits excludes it", "excluded by the source")
        if split := self._settings.split or trajectory.split:
            return split
        of_file = self.of_file(file)
        is_held_out = of_file.is_held_out
        for column in () if is_held_out and of_file.is_given else filter(is_split_column, row):
            split = self._of_column(column, _label(file, column, row[column]), of_file)
            if split == "train" and is_held_out:
                raise BadRow(
                    f"its {column} says train, and its file is for {of_file.split}: "
                    f"{_flag(file.path, split)} goes by the rows, and "
                    f"{_flag(file.path, of_file.split)} by the file",
                    _UNCLEAR,
                )
            if split:
                return split
        if is_held_out:
            return str(of_file.split)
        return next(filter(None, self._other_signs(file, row, trajectory)), "train")

    def _of_column(self, column: str, cell: object, of_file: FileSplit) -> str | None:
        if is_empty(cell) or not isinstance(cell, str | int | float):
            return None
        name = _plain(column)
        label = str(cell).strip()
        if truth_column := _TRUTH_COLUMN.fullmatch(name):
            split = named_split(truth_column[1])
            truth = _TRUTHS.get(label.lower().removesuffix(".0"))
            if truth is False and split == "train":
                return "test"
            return split if truth else None
        if not _SPLIT_COLUMN.fullmatch(name):
            is_split = says_only_a_split(re.sub("(?i)^(public|private)", "", label))
            return _split_of_label(label) if is_split else None
        meaning = _split_of_label(label) or _given_split(label, self._settings.split_of)
        return meaning or (None if of_file.split else self._as_given(column, label))

    def _as_given(self, column: str, label: str) -> str:
        """The split of a label that only `--split-of` can explain."""
        if split := _given_split(label, self._settings.split_of):
            return split
        raise BadRow(
            f"its {column} is {excerpt(label)[:60]}, which may be held out: say what that is "
            f"with {_flag(label[:60], 'train')}, =validation or =test",
            _UNCLEAR,
        )

    def _other_signs(
        self, file: FileReader, row: Row, trajectory: Trajectory
    ) -> Iterator[str | None]:
        images = [
            image.name for image, _ in images_of(trajectory.turns) if isinstance(image, Image)
        ]
        if isinstance(row, FileRow):
            yield _of_folders(row.origin, is_exact=False)
        elif _METADATA_FILE.fullmatch(file.path):
            paths = [str(row.get("file_name")), *images]
            yield from (_of_folders(path, is_exact=False) for path in paths)
        is_named = self.is_named(file)
        # A list may take rows out of `train.jsonl`, unless its split has files of its own.
        listed = self._lists.of_row(row)
        if listed and not (is_named and listed in self._splits_with_files):
            yield listed
        if is_named:
            return
        for column in filter(_is_origin_column, row):
            cell = from_json(row[column])
            label = cell.get("split") if isinstance(cell, dict) else cell
            is_label = isinstance(label, str) and (label is not cell or column.endswith("split"))
            yield _split_of_label(label) if is_label else None
        for column, cell in row.items():
            if cell is True and column in ("test", "val", "validation", "eval"):
                yield SPLIT_NAMES[column]
            elif isinstance(cell, str) and cell in _DOUBTFUL_LABELS:
                yield self._as_given(column, cell) if _DOUBTFUL_COLUMN.fullmatch(column) else None
        if isinstance(row, FileRow) and row.origin[-1:].isdecimal():
            yield _of_folders(f"{row.origin}/", is_exact=False)  # a key such as `test_0001`
        # Many training sets have COCO's `val2014/`, so here only a plain `val/` counts.
        yield from (_of_folders(path, is_exact=True) for path in images)

    def refuse_doubts(self, files: Sequence[FileReader]) -> None:
        """Refuse a file whose split is in doubt, and a list of held-out rows that names none."""
        if not self._listed or self._settings.split:
            return
        new_files = [file for file in files if file.path not in self._listed.finished]
        lines = []
        for file in new_files:
            split = self.of_file(file)
            if split.doubt:
                flags = [_flag(file.path, "train"), _flag(file.path, split.split)]
                lines.append(f"  {file.path} {split.doubt}: give {' or '.join(flags)}")
        if lines:
            raise DatasetError(
                "it is not clear whether these files are for training:\n"
                + "\n".join(lines[:_MAX_NAMED_FILES])
                + "\n--split-of takes globs, and --split NAME decides for all."
            )
        if self._lists.paths and not self._lists_name_something(files):
            path = self._lists.paths[0]
            raise DatasetError(
                f"{path} lists held-out rows, and no row has such an id or file: give the "
                f"rows a column id, or leave it out with --skip-file {shlex.quote(path)}"
            )

    def _lists_name_something(self, files: Sequence[FileReader]) -> bool:
        if any(self.of_file(file).is_held_out for file in files):
            return True
        rows = (row for file in files for row in file.all_rows())
        return any(not isinstance(row, BadRow) and self._lists.of_row(row) for row in rows)

    @cached_property
    def _splits_with_files(self) -> set[str | None]:
        return (
            {self.of_file(file).split for file in self._listed.readers} if self._listed else set()
        )

    def count_held_out(
        self, files: Iterable[FileReader], before: Mapping[str, Any]
    ) -> dict[str, Any]:
        """For each held-out split, how many whole files went there, and the first few.

        `before` is the same for the dataset that the build adds to.
        """
        found = dict(before)
        for file in () if self._settings.split else files:
            if (of_file := self.of_file(file)).is_held_out:
                so_far = found.get(str(of_file.split), {"count": 0, "files": []})
                named = [*so_far["files"], file.path][:_MAX_NAMED_FILES]
                found[str(of_file.split)] = {"count": so_far["count"] + 1, "files": named}
        return found


def _label(file: FileReader, column: str, cell: Any) -> Any:
    """The cell or its only item, or the name that the file has for its class number."""
    if isinstance(cell, list) and len(cell) == 1:
        return cell[0]
    names = file.scan.class_names.get(column, ())
    return names[cell] if type(cell) is int and 0 <= cell < len(names) else cell


def _flag(name: str, split: str | None) -> str:
    return "--split-of " + shlex.quote(f"{name}={split}")


def _given_split(name: str, given: Sequence[tuple[str, str]]) -> str | None:
    """The split of the last `--split-of` that matches a file's path, or a column's value."""
    splits = [split for glob, split in given if name == glob or fnmatchcase(name, glob)]
    return splits[-1] if splits else None


@lru_cache(4096)
def is_split_column(column: str) -> bool:
    patterns = (_SPLIT_COLUMN, _OTHER_COLUMN, _TRUTH_COLUMN)
    return any(pattern.fullmatch(_plain(column)) for pattern in patterns)


@lru_cache(4096)
def _is_origin_column(column: str) -> bool:
    return _ORIGIN_COLUMN.fullmatch(_plain(column)) is not None


def _plain(column: str) -> str:
    return re.sub("[- ]", "_", column.lower()).strip("_")


def _of_folders(path: str, is_exact: bool) -> str | None:
    """The held-out split for which one of a relative path's folders is named."""
    if path.startswith("/") or "://" in path:
        return None
    for folder in path.lower().replace(".zip/", "/").split("/")[:-1]:
        is_named = folder in SPLIT_NAMES if is_exact else says_only_a_split(folder)
        if is_named and (split := _split_of_label(folder)) != "train":
            return split
    return None
