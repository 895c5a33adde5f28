"""The only code that opens a URL. `store` has the interface, and this file the table of schemes.

local, s3, hub, hub_bucket, web, drivers   one kind of store each
ranged, connections, reply, refusals       HTTP, which S3, the Hub and web servers share
cache, cache_folder                        a store that keeps another's blocks on disk
retry, threads, forks, per_process         retrying, cancelling, and surviving a fork
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from wds_load.errors import UsageError
from wds_load.storage.cache import cached
from wds_load.storage.drivers import DriverStore
from wds_load.storage.hub import HubStore
from wds_load.storage.hub_bucket import BucketStore
from wds_load.storage.local import LocalStore
from wds_load.storage.s3 import S3Store
from wds_load.storage.store import FileInfo, Store
from wds_load.storage.threads import Transfers
from wds_load.storage.urls import redact, scheme_of
from wds_load.storage.web import WebStore

__all__ = [
    "FileInfo",
    "Location",
    "Store",
    "Transfers",
    "cached",
    "open_parent",
    "open_store",
    "redact",
    "scheme_of",
]

Location = str | os.PathLike[str]


def _open_hub(url: str, options: Mapping[str, Any]) -> Store:
    is_bucket = url.partition("://")[2].startswith("buckets/")
    return BucketStore(url, options) if is_bucket else HubStore(url, options)


# Any other scheme is left to fsspec.
_STORES: dict[str, Callable[[str, Mapping[str, Any]], Store]] = {
    "": lambda path, _: LocalStore(path),
    "file": lambda url, _: LocalStore(unquote(re.sub(r"(?i)^file://(localhost(?=/))?", "", url))),
    "s3": S3Store,
    "s3a": S3Store,
    "http": WebStore,
    "https": WebStore,
    "hf": _open_hub,
}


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
    url, options = os.fspath(location), options or {}
    scheme = scheme_of(url)
    if isinstance(location, os.PathLike) and re.match(r"(s3|hf|https?):/", url):
        raise UsageError("a Path drops one slash of a URL's two: pass the URL as a string")
    if scheme not in _STORES:
        return DriverStore(url, _options_for(scheme, options) if "::" not in url else options)
    return _STORES[scheme](url, _options_for(scheme, options))


def open_parent(location: Location, options: Mapping[str, Any] | None = None) -> tuple[Store, str]:
    """The store that holds one file, and the file's name in it."""
    url = os.fspath(location)
    scheme = scheme_of(url)
    if not scheme:
        folder, name = os.path.split(url)
        return open_store(folder or ".", options), name
    address, mark, query = url.partition("?")
    start, _, path = address.partition("://")
    folder, slash, name = path.rpartition("/")
    if not slash and scheme in _STORES and scheme != "file":
        raise UsageError(f"{redact(url)} names no file")
    name = unquote(name) if scheme in ("file", "http", "https") else name
    return open_store(f"{start}://{folder or slash}{mark}{query}", options), name


def _options_for(scheme: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    if not any(name in options for name in (*_STORES, scheme)):
        return options
    twin = {"http": "https", "https": "http", "s3a": "s3"}.get(scheme, scheme)
    return dict(options.get(scheme, options.get(twin, {})))
