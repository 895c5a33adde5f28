"""The only code that opens a URL."""

import os
from collections.abc import Mapping
from typing import Any

from wds_load.storage.local import LocalStore
from wds_load.storage.store import FileInfo, Store

__all__ = ["FileInfo", "Location", "Store", "open_parent", "open_store"]

Location = str | os.PathLike[str]


def open_store(location: Location, options: Mapping[str, Any] | None = None) -> Store:
    """The store rooted at a folder or URL. No request is made yet."""
    return LocalStore(os.fspath(location))


def open_parent(location: Location, options: Mapping[str, Any] | None = None) -> tuple[Store, str]:
    """The store that holds one file, and the file's name in it."""
    folder, name = os.path.split(os.fspath(location))
    return open_store(folder or ".", options), name
