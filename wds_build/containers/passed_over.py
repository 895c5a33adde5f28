"""Notices of the files of SOURCE that gave no rows, other than those that a clean layout has."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from wds_build.containers.cells import Row
from wds_build.containers.files import is_paperwork, media_kind
from wds_build.containers.table import container_of
from wds_build.notices import Notice, merge_notices
from wds_build.trajectory import BadRow
from wds_load.format.progress import NoticeCount
from wds_load.storage import FileInfo

BUILT = Notice("file passed over: part of a built dataset", "move that dataset out of SOURCE")
_MEDIA = Notice(
    "file passed over: media that no row names",
    "give it a row or a .txt of its own, or move it out of SOURCE",
)
_METADATA = Notice(
    "file passed over: not rows of this folder's layout",
    "if it holds rows, name it as SOURCE, with --source-root and --append; or move it out",
)
_UNKNOWN = Notice(
    "file passed over: unknown kind", "save its rows as parquet or JSONL, or move it out of SOURCE"
)

# A name in a path, a tag or a list that was saved as text.
_NAME = re.compile(r"""[^/\\"'<>]+""")
_MAX_TEXT = 1 << 16
# A file that names no media in this many rows, and has no column for it, is not read further.
_ROWS_TO_TELL = 1000
_MEDIA_COLUMN = re.compile("image|img|video|frame|file|path", re.IGNORECASE)

Reading = tuple[Sequence[str], Iterator[Row | BadRow]]


def notices_of(others: Sequence[FileInfo], readings: Iterable[Reading]) -> list[NoticeCount]:
    """`readings` gives the columns and rows of each chosen file, and is used only for media."""
    paths = [file.path for file in others if not is_paperwork(file.path)]
    media = {path for path in paths if media_kind(path) or path.lower().endswith(".zip")}
    unnamed = _unnamed(media, readings) if media else set()
    notices = (
        (_MEDIA if path in media else _kind(path)).at(path, 0)
        for path in paths
        if path in unnamed or path not in media
    )
    return [*merge_notices(notices)]


def _kind(path: str) -> Notice:
    return _METADATA if container_of(path) or path.lower().endswith((".txt", ".md")) else _UNKNOWN


def _unnamed(media: set[str], readings: Iterable[Reading]) -> set[str]:
    """A file counts as named by its own name, its stem, or the name of its folder of frames.

    That is lenient, since a format of the user's may make a path of any cell. Any name of media
    that is not a listed file's may be of a member of the zips.
    """
    left = set(media)
    zips = {path for path in media if not media_kind(path)}
    by_name: dict[str, list[str]] = {}
    for path in media:
        folder, name = posixpath.split(path)
        for each in {name, posixpath.splitext(name)[0], posixpath.basename(folder)}:
            by_name.setdefault(each, []).append(path)
    for columns, rows in readings:
        has_paths = any(map(_MEDIA_COLUMN.search, columns))
        for number, row in enumerate(rows):
            cells = [] if isinstance(row, BadRow) else [*_leaves(dict(row))]
            if any(isinstance(cell, bytes) and cell for cell in cells):
                break
            texts = [str(c) for c in cells if isinstance(c, str | int)]
            for text in (text for text in texts if len(text) <= _MAX_TEXT):
                names = {*_NAME.findall(text), posixpath.basename(text)}
                files = {name for name in names if "." in name and media_kind(name)}
                has_paths = has_paths or bool(files)
                # The folder in a file's path does not name all that it holds.
                for name in files or names:
                    left.difference_update(by_name.get(name, zips if name in files else ()))
                    if name in by_name:
                        by_name[name] = []
                    elif name in files:
                        zips = set()
            if not left:
                return left
            if number >= _ROWS_TO_TELL and not has_paths:
                break
    return left


def _leaves(cell: Any) -> Iterator[Any]:
    if isinstance(cell, dict | list | tuple):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _leaves(item)
    else:
        yield cell
