"""SOURCE to a root and the data files under it: a folder, a file or a glob, here or at a URL."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from wds_load.errors import DatasetError, MissingFileError
from wds_load.storage import FileInfo, Store, open_parent, open_store, redact, scheme_of

PARQUET_ENDINGS = (".parquet", ".pq")
ENDINGS = (*PARQUET_ENDINGS, *(e + z for z in ("", ".gz") for e in (".jsonl", ".ndjson", ".json")))

_METADATA = frozenset(
    ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "rejects.jsonl")
)
# Not dataset.json, which is also what people call their rows.
_OF_A_BUILD = re.compile(r"(.+?/)(build/\d+/(plan\.json$|units/)|shards/.+\.index$)")
_WILDCARD = re.compile(r"[*?\[]")

Options = Mapping[str, Any] | None


def find_files(
    location: str, source_root: str | None, options: Options
) -> tuple[Store, list[FileInfo], bool]:
    """The store at the root, the files in path order, and whether SOURCE named just that file."""
    location = location if is_url(location) else os.path.expanduser(location)
    named = _is_file(location, options)
    if named:
        store, name = open_parent(location, options)
        if not name.lower().endswith(ENDINGS):
            raise DatasetError(f"{store.describe(name)} must end in one of {', '.join(ENDINGS)}")
        files = [FileInfo(name, store.size(name))]
        folder = location.partition("?")[0] if is_url(location) else location
        folder = folder.rpartition("/")[0] or ("/" if folder.startswith("/") else ".")
    else:
        folder, pattern = _split(location, options)
        store = open_store(folder, options)
        found = _matching(store, folder, pattern)
        built = _built_datasets(found)
        files = [f for f in found if _is_data(f.path, pattern) and not f.path.startswith(built)]
        if not files:
            raise _nothing_at(store.describe("/".join(pattern)), folder, found)
    if source_root is not None:
        store, prefix = open_store(source_root, options), _below(folder, source_root)
        files = [FileInfo(prefix + file.path, file.size) for file in files]
    return store, files, named


def is_url(location: str) -> bool:
    return bool(scheme_of(location))


def _is_file(location: str, options: Options) -> bool:
    if not is_url(location):
        return os.path.isfile(location)
    if scheme_of(location) in ("http", "https"):
        if not location.partition("?")[0].lower().endswith(ENDINGS):
            raise DatasetError(
                f"{redact(location)}: a web server cannot be listed, so name one file that ends "
                f"in one of {', '.join(ENDINGS)}"
            )
        return True
    if "*" in location or "?" in location or not location.lower().endswith(ENDINGS):
        return False
    store, name = open_parent(location, options)
    return store.exists(name)


def _split(location: str, options: Options) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the rest. A folder that exists is no wildcard."""
    parts = (location.rstrip("/") or location).split("/")
    for place, part in enumerate(parts):
        if _WILDCARD.search(part):
            folder = "/".join(parts[: place + 1])
            if is_url(folder):
                literal = not {*"*?"} & {*part} and bool(open_store(folder, options).list())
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


def _is_data(path: str, pattern: Sequence[str]) -> bool:
    parts = path.split("/")
    hidden = any(p.startswith((".", "__MACOSX")) and p not in pattern for p in parts)
    return path.lower().endswith(ENDINGS) and not hidden and parts[-1] not in _METADATA


def _built_datasets(files: list[FileInfo]) -> tuple[str, ...]:
    """The subfolders that are some build's OUT, finished or not."""
    marks = (_OF_A_BUILD.match(f.path) for f in files)
    return tuple({mark[1] for mark in marks if mark})


def _nothing_at(shown: str, folder: str, found: list[FileInfo]) -> DatasetError:
    shown = shown.rstrip("/")
    if not is_url(folder) and not os.path.exists(folder):
        return MissingFileError(f"{folder} does not exist")
    endings = sorted({PurePosixPath(file.path).suffix for file in found} - {""})
    others = f", only {', '.join(endings[:10])}" if endings else ""
    return DatasetError(f"{shown} has no parquet, JSONL or JSON file of rows{others}")


def _below(folder: str, root: str) -> str:
    """The way from the root down to the folder, with its last slash."""
    forms: list[Callable[[str], str]] = [os.path.abspath, os.path.realpath]
    for form in [redact] if is_url(folder) or is_url(root) else forms:
        low, high = (form(os.path.expanduser(each)).rstrip("/") + "/" for each in (folder, root))
        if low.startswith(high):
            return low[len(high) :]
    raise DatasetError("--source-root must be SOURCE's folder or one above it")
