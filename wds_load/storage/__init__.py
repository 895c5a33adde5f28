"""The only code that opens a URL. `open_store` turns a location into a `Store`.

store          the interface, and what all stores share
concurrency    an executor that can be cancelled in mid-request, and safety across forks
local          a folder
bulk_reads     many reads of cached files in one system call
ranged         reading by HTTP ranges, and plain web servers
s3, s3_client  S3, and botocore's part in it
hub            the Hub's datasets and buckets
drivers        any other URL, through fsspec
connections    the HTTP client under `ranged`
retry          when to try again, and when to give up
claims         compare-and-swap for a store that has none
cache          a store that keeps another's blocks on local disk
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from wds_load.errors import UsageError
from wds_load.format.manifest import FileRef
from wds_load.storage.cache import CachedStore
from wds_load.storage.concurrency import CancellableExecutor
from wds_load.storage.drivers import DriverStore
from wds_load.storage.hub import BucketStore, HubStore
from wds_load.storage.local import LocalStore
from wds_load.storage.ranged import WebStore
from wds_load.storage.s3 import S3Store
from wds_load.storage.store import FileInfo, Store, redact, scheme_of

__all__ = [
    "CancellableExecutor",
    "FileInfo",
    "Location",
    "Store",
    "cached",
    "open_parent",
    "open_store",
    "redact",
    "scheme_of",
]

Location = str | os.PathLike[str]


def _open_file_url(url: str, options: Mapping[str, Any]) -> Store:
    return LocalStore(unquote(re.sub(r"(?i)^file://(localhost(?=/))?", "", url)))


def _open_hub(url: str, options: Mapping[str, Any]) -> Store:
    is_bucket = url.partition("://")[2].startswith("buckets/")
    return BucketStore(url, options) if is_bucket else HubStore(url, options)


# Any other scheme is left to fsspec.
_STORES: dict[str, Callable[[str, Mapping[str, Any]], Store]] = {
    "": lambda path, options: LocalStore(path),
    "file": _open_file_url,
    "s3": S3Store,
    "s3a": S3Store,
    "http": WebStore,
    "https": WebStore,
    "hf": _open_hub,
}
# Whose options a scheme takes if it is given none.
_SIMILAR_SCHEMES = {"http": "https", "https": "http", "s3a": "s3"}


def open_store(location: Location | Store, options: Mapping[str, Any] | None = None) -> Store:
    """The store rooted at a folder or URL. No request is made yet.

    `options` are that store's, or are given by scheme: `{"s3": {...}, "hf": {...}}`.
    """
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike):
        raise UsageError(
            f"a location is a folder or a URL, not a {type(location).__name__}. To read several "
            "datasets as one, give the list of their locations to one Dataset."
        )
    url = os.fspath(location)
    if isinstance(location, os.PathLike) and re.match(r"(s3|hf|https?):/", url):
        raise UsageError("a Path drops one slash of a URL's two: pass the URL as a string")
    scheme = scheme_of(url)
    options = options or {}
    if scheme not in _STORES and "::" in url:
        # fsspec itself sorts the options of a chain, such as `zip://::s3://`, by scheme.
        return DriverStore(url, options)
    return _STORES.get(scheme, DriverStore)(url, _options_for(scheme, options))


def open_parent(location: Location, options: Mapping[str, Any] | None = None) -> tuple[Store, str]:
    """The store that holds one file, and the file's name in it."""
    url = os.fspath(location)
    scheme = scheme_of(url)
    if not scheme:
        folder, name = os.path.split(url)
        return open_store(folder or ".", options), name
    address, question_mark, query = url.partition("?")
    written_scheme, _, path = address.partition("://")
    folder, slash, name = path.rpartition("/")
    if not slash and scheme in _STORES and scheme != "file":
        raise UsageError(f"{redact(url)} names no file")
    if scheme in ("file", "http", "https"):
        name = unquote(name)
    return open_store(f"{written_scheme}://{folder or slash}{question_mark}{query}", options), name


def cached(
    store: Store,
    files: Iterable[FileRef],
    cache_dir: Location | None,
    cache_bytes: float | None = None,
) -> Store:
    """`store`, with what is read of `files` kept in `cache_dir` if there is one."""
    if cache_dir is None:
        if cache_bytes is not None:
            raise UsageError("cache_bytes is the size of a cache: give cache_dir too")
        return store
    folder = os.fspath(cache_dir) if isinstance(cache_dir, str | os.PathLike) else ""
    if not folder or scheme_of(folder):
        raise UsageError(f"cache_dir is {redact(folder) or cache_dir!r}: give a local folder")
    is_number = isinstance(cache_bytes, Real) and not isinstance(cache_bytes, bool)
    if cache_bytes is not None and not (is_number and 0 <= cache_bytes < math.inf):
        raise UsageError(f"cache_bytes is {cache_bytes!r}: give a number of bytes, such as 500e9")
    limit = None if cache_bytes is None else int(cache_bytes)
    return CachedStore(store, files, Path(folder).expanduser().absolute(), limit)


def _options_for(scheme: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    are_by_scheme = any(name in options for name in (*_STORES, scheme))
    if not are_by_scheme:
        return options
    if scheme not in options:
        scheme = _SIMILAR_SCHEMES.get(scheme, scheme)
    return dict(options.get(scheme, {}))
