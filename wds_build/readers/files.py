"""SOURCE to a root and the files under it: a folder, a file or a glob, here or at a URL."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from wds_load.errors import DatasetError, MissingFileError
from wds_load.storage import FileInfo, Store, open_parent, open_store, redact, scheme_of

_MEDIA_ENDINGS = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif ppm pgm pbm jp2",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg flv ogv wmv",
}
_MEDIA_KINDS = {each: kind for kind, endings in _MEDIA_ENDINGS.items() for each in endings.split()}
_PAPERWORK = re.compile(
    r"(.*/)?((readme|licen[cs]e|copying|notice|citation)([-_.][a-z]{2})?(\.(md|txt|rst|cff))?"
    r"|thumbs\.db|desktop\.ini)",
    re.IGNORECASE,
)
# Names that only a build gives. Not dataset.json, which is also what people call their rows.
_OF_A_BUILD = re.compile(
    r"(.+?/)(build/\d+/(plan|units/\d+/\d+)\.json|shards/\w+/[0-9a-f]{2}/\w+-[0-9a-f]{20}\.\w+)"
)
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Listing:
    """The files that are not hidden, in path order. `named` says that SOURCE is just that file."""

    store: Store
    root: str
    files: list[FileInfo]
    named: bool
    #: SOURCE as messages show it, and its folder's path from the root, with a last slash.
    shown: str
    prefix: str

    def apart_from_datasets(self, out: str | None) -> tuple[list[FileInfo], list[FileInfo]]:
        """Split the files into the source's own and those of datasets built inside SOURCE.

        OUT's files are in neither list.
        """
        if self.named:
            return self.files, []
        inside = _way_down(out, self.root) if out else None
        own = (inside,) if inside and not self.prefix.startswith(inside) else ()
        files = [file for file in self.files if not file.path.startswith(own)]
        marks = (_OF_A_BUILD.fullmatch(file.path) for file in files)
        built = tuple({mark[1] for mark in marks if mark} - {self.prefix})
        return (
            [file for file in files if not file.path.startswith(built)],
            [file for file in files if file.path.startswith(built)],
        )


def find_files(
    location: str, source_root: str | None, endings: tuple[str, ...], said: str
) -> Listing:
    """List SOURCE.

    If it names one file, that must have one of `endings`; `said` lists them in errors.
    """
    location = location if is_url(location) else os.path.expanduser(location)
    is_web = scheme_of(location) in ("http", "https")
    if is_web and not location.partition("?")[0].lower().endswith(endings):
        raise DatasetError(
            f"{redact(location)}: a web server cannot be listed, so name one file that ends "
            f"in {said}"
        )
    named = is_web or _is_file(location, endings)
    if named:
        store, name = open_parent(location)
        shown = store.describe(name)
        if not name.lower().endswith(endings):
            raise DatasetError(f"{shown} must end in {said}")
        files = [FileInfo(name, store.size(name))]
        folder = location.partition("?")[0] if is_url(location) else location
        folder = folder.rpartition("/")[0] or ("/" if folder.startswith("/") else ".")
    else:
        folder, pattern = _split(location)
        if not is_url(folder) and not os.path.exists(folder):
            raise MissingFileError(f"{folder} does not exist")
        store = open_store(folder)
        shown = store.describe("/".join(pattern)).rstrip("/")
        files = [f for f in _matching(store, folder, pattern) if not _is_hidden(f.path, pattern)]
    if source_root is None:
        return Listing(store, folder, files, named, shown, "")
    if (prefix := _way_down(folder, source_root)) is None:
        raise DatasetError("--source-root must be SOURCE's folder or one above it")
    files = [FileInfo(prefix + file.path, file.size) for file in files]
    return Listing(open_store(source_root), source_root, files, named, shown, prefix)


def nothing_at(listing: Listing) -> DatasetError:
    endings = sorted({PurePosixPath(file.path).suffix for file in listing.files} - {""})
    others = f", only {', '.join(endings[:10])}" if endings else ""
    if any(map(media_kind, endings)):
        others += ". Images need a metadata.csv with file_name, or a .txt beside each"
    return DatasetError(
        f"{listing.shown} has no parquet, JSON, Arrow, tar, CSV or text file of rows{others}"
    )


def media_kind(name: str) -> str | None:
    """`image` or `video`, for a file's name or its bare ending."""
    return _MEDIA_KINDS.get(name.rpartition(".")[2].lower())


def is_paperwork(path: str) -> bool:
    """Whether it is a README, a licence or the like, which any folder may have."""
    return _PAPERWORK.fullmatch(path) is not None


def is_url(location: str) -> bool:
    return bool(scheme_of(location))


def _is_file(location: str, endings: tuple[str, ...]) -> bool:
    if not is_url(location):
        return os.path.isfile(location)
    if "*" in location or "?" in location or not location.lower().endswith(endings):
        return False
    store, name = open_parent(location)
    return store.exists(name)


def _split(location: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the rest. A folder that exists is no wildcard."""
    parts = (location.rstrip("/") or location).split("/")
    for place, part in enumerate(parts):
        if _WILDCARD.search(part):
            folder = "/".join(parts[: place + 1])
            if is_url(folder):
                literal = not {*"*?"} & {*part} and bool(open_store(folder).list())
            else:
                literal = os.path.isdir(folder)
            if not literal:
                return "/".join(parts[:place]) or ("/" if place else "."), parts[place:]
    return location, []


def _matching(store: Store, folder: str, pattern: list[str]) -> list[FileInfo]:
    """The files that match, and those in the folders that do."""
    if not pattern or is_url(folder):
        return [file for file in store.list() if _matches(file.path.split("/"), pattern)]
    # Listing all of a local root could mean walking a home folder for one `*.jsonl`.
    found: dict[str, FileInfo] = {}
    deep = pattern.index("**") if "**" in pattern else len(pattern)
    for path in glob.glob("/".join(pattern[:deep]), root_dir=folder) if deep else [""]:
        is_folder = os.path.isdir(os.path.join(folder, path))
        for file in store.list(path) if is_folder else [FileInfo(path, store.size(path))]:
            if _matches(file.path.split("/"), pattern):
                found[file.path] = file
    return [found[path] for path in sorted(found)]


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_hidden(path: str, pattern: Sequence[str]) -> bool:
    hidden = (".", "__MACOSX", "__pycache__")
    return any(part.startswith(hidden) and part not in pattern for part in path.split("/"))


def _way_down(folder: str, root: str) -> str | None:
    """The path from the root down to the folder, with its last slash. `None` if there is none."""
    forms: list[Callable[[str], str]] = [os.path.abspath, os.path.realpath]
    for form in [redact] if is_url(folder) or is_url(root) else forms:
        low, high = (form(os.path.expanduser(each)).rstrip("/") + "/" for each in (folder, root))
        if low.startswith(high):
            return low[len(high) :]
    return None
