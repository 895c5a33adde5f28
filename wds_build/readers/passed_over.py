"""Notices of the files of SOURCE that gave no rows, other than those that a clean layout has."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from wds_build.notices import Notice, merge_notices
from wds_build.readers.cells import Row
from wds_build.readers.files import is_paperwork, media_kind
from wds_build.readers.folders import DOCUMENT_ENDINGS
from wds_build.readers.table import container_of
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
_ZIPPED = Notice("file passed over: in a zip, and not media", "unpack it, if it holds rows")
_NO_CONTENT = re.compile(r"/$|(^|/)(\.[^./]|__MACOSX)")

# A path, also in a tag or a list that was saved as text.
_NAME = re.compile(r"""[^"'<>]+""")
_MAX_TEXT = 1 << 16
# A file that names no media in this many rows, and has no column for it, is not read further.
_ROWS_TO_TELL = 1000
_MEDIA_COLUMN = re.compile("image|img|video|frame|file|path", re.IGNORECASE)

Reading = tuple[str, Sequence[str], Iterator[Row | BadRow]]


def notices_of(
    others: Sequence[FileInfo], readings: Iterable[Reading], members: Callable[[str], list[str]]
) -> list[NoticeCount]:
    """The notices for the unused files `others`.

    `readings` gives each data file's path, columns and rows, which are searched for names of media.
    """
    paths = [file.path for file in others if not is_paperwork(file.path)]
    media = {path for path in paths if media_kind(path) or path.lower().endswith(".zip")}
    unnamed = _unnamed(media, readings) if media else set()
    notices = (
        (_MEDIA if path in media else _kind(path)).at(path, 0)
        for path in paths
        if path in unnamed or path not in media
    )
    zipped = (
        _ZIPPED.at(f"{path}/{name}", 0)
        for path in sorted(media - unnamed)
        if not media_kind(path)
        for name in members(path)
        if not (media_kind(name) or is_paperwork(name) or _NO_CONTENT.search(name))
    )
    return [*merge_notices(notices), *merge_notices(zipped)]


def _kind(path: str) -> Notice:
    return _METADATA if container_of(path) or path.lower().endswith(DOCUMENT_ENDINGS) else _UNKNOWN


def _unnamed(media: set[str], readings: Iterable[Reading]) -> set[str]:
    """The media files that no row names.

    Its name, its stem or its folder of frames names a file. That is lenient, since a format of the
    user's may make a path of any cell. Any name of media that is not a listed file's may be of a
    member of the zips. Of namesakes, the path tells which is meant.
    """
    left = set(media)
    zips = {path for path in media if not media_kind(path)}
    by_name: dict[str, list[str]] = {}
    for path in media:
        forms = (path, posixpath.splitext(path)[0], posixpath.dirname(path))
        for each in {tail for form in forms for tail in _tails(f"/{form}")}:
            by_name.setdefault(each, []).append(path)
    for file, columns, rows in readings:
        has_paths = any(map(_MEDIA_COLUMN.search, columns))
        for number, row in enumerate(rows):
            cells = [] if isinstance(row, BadRow) else [*_leaves(dict(row))]
            if any(isinstance(cell, bytes) and cell for cell in cells):
                break
            texts = [str(c) for c in cells if isinstance(c, str | int)]
            short = [text.replace("\\", "/") for text in texts if len(text) <= _MAX_TEXT]
            names = {posixpath.normpath(n) for t in short if t for n in (t, *_NAME.findall(t))}
            files = {name for name in names if "." in name and media_kind(name)}
            has_paths = has_paths or bool(files)
            # A label or an id that repeats a step of a file's path names nothing more.
            names -= {step for name in files for step in posixpath.splitext(name)[0].split("/")}
            for name in names:
                exact = posixpath.normpath(posixpath.join("/", posixpath.dirname(file), name))
                if key := next((k for k in (exact, *_tails(name)) if k in by_name), None):
                    left.difference_update(by_name[key])
                    by_name[key] = []
                elif name in files:
                    left -= zips
                    zips = set()
            if not left:
                return left
            if number >= _ROWS_TO_TELL and not has_paths:
                break
    return left


def _tails(path: str) -> list[str]:
    steps = path.split("/")
    return ["/".join(steps[first:]) for first in range(len(steps))]


def _leaves(cell: Any) -> Iterator[Any]:
    if isinstance(cell, dict | list | tuple):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _leaves(item)
    else:
        yield cell
