"""Files of SOURCE that repeat the rows of others, such as `train.csv` beside `train.parquet`.

Comparing rows means reading them, so only files that give cause are compared. A *series* is the
files whose paths differ in their numbers alone, as a table's shards do.
"""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

from wds_build.media.images import content_of
from wds_build.pipeline.splits import words_of
from wds_build.readers.file_reader import FileReader
from wds_build.readers.layouts import split_ending
from wds_build.trajectory import BadRow, Still, Trajectory, Video, images_of
from wds_load.errors import DatasetError, StoreError

#: For each of a file's rows that is not bad: a hash of what it teaches, and its split.
RowContents = Callable[[FileReader], Iterator[tuple[int, str]]]

# Words in the name of a file that may be the sum of its neighbours, or a taste of them.
_DERIVED = {"all", "full", "complete", "combined", "merged", "sample", "subset", "preview"}
# Up to this size, a folder with such a file is compared even if all begin with different rows.
_SMALL_FOLDER_BYTES = 256 << 20
# At least so much of each series is looked at for rows that another has too.
_GLANCE_BYTES = 1 << 20
# Keys whose values differ between two forms of one row.
_FORM_KEYS = ("id", "role", "from", "type", "split")
# Of a file's forms, the one that keeps most of its types is built.
_PREFERRED = ("parquet", "pq", "json", "ndjson", "arrow", "feather", "tar", "tgz", "csv", "tsv")
# The numbers that count shards. Those of `v2` and `10k` tell versions and sizes apart.
_SHARD_NUMBER = re.compile(r"(?i)-\d+-of-\d+(-[0-9a-f]+)?|(?<![-_./]v)(?<!^v)(?<!\d)\d++(?![km])")


def content_hash(trajectory: Trajectory) -> int:
    """A hash, for this process, of a row's texts and images without their names."""
    turns = [*trajectory.turns, *trajectory.rejected]
    parts = [((turn.role, turn.loss), part) for turn in turns for part in turn.parts]
    texts = [(role, repr(part)) for role, part in parts if not isinstance(part, Still | Video)]
    images = [content_of(image) for image, _ in images_of(turns)]
    settings = repr((trajectory.tools or None, trajectory.template_options or None))
    return hash((*texts, *images, *trajectory.captions, settings))


def find_copies(
    files: Sequence[FileReader],
    contents: RowContents,
    names_a_split: Callable[[FileReader], bool],
    built: Collection[str],
) -> set[str]:
    """The paths of the files whose rows are all in others. Refuses a file that repeats only some.

    Of equal files the best form is kept, and so is every one of `built`, which OUT has.
    """
    files = sorted(files, key=_preference)
    is_all_built = all(file.path in built for file in files)
    suspects = [] if is_all_built else _suspects(files, contents)
    if all(file.path in built for file in suspects):
        return set()
    rows: Counter[str] = Counter()
    for file in suspects:
        rows[_series_of(file)] += file.scan.rows
    # Rows are kept where their split is named, and in the larger of two sets.
    suspects.sort(key=lambda file: -rows[_series_of(file)])
    suspects.sort(key=lambda file: (file.path not in built, not names_a_split(file)))
    copies = set()
    originals: dict[Hashable, FileReader] = {}
    for file in suspects:
        # A compressed file has the fingerprint of what it holds, so its rows need no reading.
        first = originals.setdefault((split_ending(file.path)[0], file.scan.fingerprint), file)
        if first is not file and file.path not in built:
            copies.add(file.path)
    left = [file for file in suspects if file.path not in copies]
    if len(set(map(_series_of, left))) > 1:
        copies.update(_covered(left, contents, names_a_split, built))
    return copies


def _preference(reader: FileReader) -> tuple[int, int]:
    """A sort key for the forms of one file: by kind, and then the shorter name first."""
    ending = split_ending(reader.path)[1].lower()
    ranks = (rank for rank, kind in enumerate(_PREFERRED) if ending.startswith(f".{kind}"))
    return next(ranks, len(_PREFERRED)), len(reader.path)


def _covered(
    files: Sequence[FileReader],
    contents: RowContents,
    names_a_split: Callable[[FileReader], bool],
    built: Collection[str],
) -> Iterator[str]:
    """The files whose every row is in one before them."""
    seen: dict[int, tuple[FileReader, str]] = {}
    series = {file: _series_of(file) for file in files}
    for file in files:
        has_split = names_a_split(file)
        rows = list(contents(file))
        found_in: Counter[FileReader] = Counter()
        leaks = False
        for content, split in rows:
            other, its_split = seen.get(content, (file, split))
            agrees = split == its_split or (split == "train" and not has_split)
            # A set may give the same rows for validation and for test.
            if series[other] != series[file] and (agrees or "train" in (split, its_split)):
                found_in[other] += 1
                leaks = leaks or not agrees
        repeated = found_in.total()
        is_most_of_it = 2 * repeated > file.scan.rows
        has_most_of_another = any(2 * count > other.scan.rows for other, count in found_in.items())
        if file.path in built or not (is_most_of_it or has_most_of_another):
            for content, split in rows:
                seen.setdefault(content, (file, split))
        elif is_most_of_it and repeated == len(rows) and not leaks:
            yield file.path
        else:
            harm = ", so held-out rows would be trained on" if leaks else ""
            raise DatasetError(
                f"{file.name} repeats {repeated:,} of its {file.scan.rows:,} rows from others, "
                f"such as {next(iter(found_in)).path}{harm}: --dedupe builds each row once, as "
                "held out if any file holds it out. Or leave one file out with --skip-file"
            )


def _suspects(files: Sequence[FileReader], contents: RowContents) -> list[FileReader]:
    """The files of each series that is like another in its name or its first rows."""
    firsts: dict[str, FileReader] = {}
    by_folder: dict[str, list[FileReader]] = {}
    sizes: Counter[FileReader] = Counter()
    for file in files:
        sizes[firsts.setdefault(_series_of(file), file)] += file.file.size
        by_folder.setdefault(posixpath.dirname(file.path), []).append(file)
    if len(firsts) < 2:
        return []

    @cache
    def first_row(file: FileReader) -> Hashable:
        # One row in common is no sign of a copy.
        if file.scan.rows < 2:
            return file
        return next((content for content, _ in contents(file)), file)

    def differ_in_form(group: Sequence[FileReader]) -> bool:
        return len({split_ending(file.path)[1] for file in group}) > 1

    leaders = list(firsts.values())
    alike = list(filter(differ_in_form, _groups(leaders, _stem_of)))
    if differ_in_form(leaders):
        alike += filter(differ_in_form, _groups(leaders, first_row))
    alike += _overlapping(sizes)
    for in_folder in by_folder.values():
        leading = [file for file in in_folder if firsts[_series_of(file)] is file]
        if any(_DERIVED.intersection(words_of(posixpath.basename(file.path))) for file in leading):
            is_small = sum(file.file.size for file in in_folder) <= _SMALL_FOLDER_BYTES
            if is_small or _groups(leading, first_row):
                alike.append(leading)
    series = {_series_of(file) for group in alike for file in group}
    return [file for file in files if _series_of(file) in series]


def _overlapping(sizes: Counter[FileReader]) -> Iterator[list[FileReader]]:
    """Pairs of series whose first rows suggest that one has most of the other's, in any order.

    `sizes` has each series' bytes, by its first file. If `n` rows are shuffled, their first `k`
    share about `k * k / n` with the first `k` as they were, so `4 * sqrt(n)` rows show a copy.
    """
    rows: dict[FileReader, float] = {}
    glances: dict[FileReader, set[int]] = {}
    for file, size in sizes.items():
        try:
            rows_per_byte = file.scan.rows / max(1, file.file.size)
            rows[file] = size * rows_per_byte
            count = math.ceil(max(4 * math.sqrt(rows[file]), _GLANCE_BYTES * rows_per_byte))
            first = (row for row in islice(file.all_rows(), count) if not isinstance(row, BadRow))
            glances[file] = {hash(tuple(sorted(_values(row), key=len)[-2:])) for row in first}
        except DatasetError as error:
            # What is wrong with a file is for the build to say.
            if isinstance(error, StoreError):
                raise
    first_with: dict[int, FileReader] = {}
    shared = Counter(
        (first_with.setdefault(each, file), file) for file in glances for each in glances[file]
    )
    for (one, other), count in shared.items():
        expected = len(glances[one]) * len(glances[other]) / max(rows[one], rows[other])
        if one is not other and count >= max(2, expected / 4):
            yield [one, other]


def _values(cell: Any) -> Iterator[str | bytes]:
    """A row's values at any depth. The two longest stand for it, with no media to be loaded."""
    if isinstance(cell, dict):
        cell = [cell[key] for key in cell if key not in _FORM_KEYS]
    if isinstance(cell, list):
        for item in cell:
            yield from _values(item)
    elif cell is not None:
        yield cell if isinstance(cell, bytes) else str(cell)


def _groups(
    files: Sequence[FileReader], key: Callable[[FileReader], Hashable]
) -> list[list[FileReader]]:
    """The groups of two or more files that have one key."""
    groups: dict[Hashable, list[FileReader]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return [group for group in groups.values() if len(group) > 1]


def _stem_of(file: FileReader) -> str:
    """The path without its ending and its numbers."""
    return _SHARD_NUMBER.sub("", split_ending(file.path)[0])


def _series_of(file: FileReader) -> str:
    return _stem_of(file) + split_ending(file.path)[1]
