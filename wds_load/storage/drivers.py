"""Any other URL, through the fsspec driver that is installed for it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import unquote

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.storage.claims import swap_by_claim
from wds_load.storage.concurrency import PerProcess
from wds_load.storage.local import copy_into, partial_name
from wds_load.storage.retry import TRANSIENT_STATUSES, Transient, retrying
from wds_load.storage.store import FileInfo, Store, redact, scheme_of

T = TypeVar("T")

# What drivers call the facts about a file that change when it is written.
_ETAG_KEYS = ("etag", "generation", "sha", "mtime", "last_modified", "lastmodified", "created")
_PASSWORD = re.compile(r"://[^/@:]*:([^@]+)@")
_QUERY_VALUE = re.compile(r"[?&][^=&]*=([^&]{4,})")


class DriverStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from fsspec.core import get_filesystem_class, url_to_fs

        self.url = redact(url)
        for protocol in scheme_of(url).split("::"):
            try:
                get_filesystem_class(protocol)
            except (ImportError, ValueError) as error:
                raise StoreError(f"{self.url} needs an fsspec driver: {error}") from None
        # The file system, and the store's root in it.
        self._driver = PerProcess(partial(url_to_fs, url, **options))
        # A driver's read of a range does not tell the file's size.
        self._sizes: PerProcess[dict[str, int]] = PerProcess(dict)
        secrets = _PASSWORD.findall(url) + _QUERY_VALUE.findall(url)
        self._secrets = sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True)

    def size(self, path: str) -> int:
        return int(self._info(path)["size"])

    def etag(self, path: str) -> str:
        info = self._info(path)
        return " ".join(str(info[key]) for key in sorted(info) if key.lower() in _ETAG_KEYS)

    def read(self, path: str, limit: int | None = None) -> bytes:
        if limit is not None and (size := self.size(path)) > limit:
            raise self._too_large(path, size, limit)
        return self._call(path, lambda fs, file: bytes(fs.cat_file(file)))

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        end = start + len(buffer)
        size = self._sizes.get().get(path)
        if size is None or size < end:
            size = self._size_at_least(path, end)
        done = 0

        def fill(fs: Any, file: str) -> None:
            nonlocal done
            data = fs.cat_file(file, start=start + done, end=end)
            buffer[done : done + len(data)] = data
            done += len(data)
            if done < len(buffer):
                self._size_at_least(path, end)
                raise Transient("the body was cut short")

        if end > start:
            self._call(path, fill)
        self.traffic.add(bytes=len(buffer))
        return size

    def list(self, folder: str = "") -> list[FileInfo]:
        def find(fs: Any, root: str) -> list[FileInfo]:
            fs.invalidate_cache()
            prefix = root.removesuffix(folder)
            return [
                FileInfo(name.removeprefix(prefix), info["size"])
                for name, info in fs.find(root, detail=True).items()
                if name.startswith(_with_slash(root))
            ]

        try:
            return sorted(self._call(folder, find), key=lambda file: file.path)
        except MissingFileError:
            return []

    def write(self, path: str, data: bytes | IO[bytes]) -> None:
        def put(fs: Any, file: str) -> None:
            folder = file[: file.rfind("/") + 1]
            fs.makedirs(folder, exist_ok=True)
            # A driver's file is stored when it is closed, even after an error.
            staged = folder + partial_name()
            try:
                with fs.open(staged, "wb") as out:
                    copy_into(out, data, chunk_bytes=8 << 20)
                fs.mv(staged, file)
            except BaseException:
                with suppress(Exception):
                    fs.rm_file(staged)
                raise

        self._call(path, put)
        self._sizes.get().pop(path, None)

    def compare_and_swap(self, path: str, data: bytes, expected: bytes | None) -> bool:
        return swap_by_claim(self, path, data, expected)

    def delete(self, path: str) -> None:
        if self.exists(path):
            self._call(path, lambda fs, file: fs.rm_file(file))
            self._sizes.get().pop(path, None)

    def _info(self, path: str) -> Mapping[str, Any]:
        """The driver's facts about a file, not from its cache of listings."""

        def ask(fs: Any, file: str) -> Mapping[str, Any]:
            fs.invalidate_cache(file.rpartition("/")[0])
            info: Mapping[str, Any] = fs.info(file)
            if info["type"] == "directory":
                raise FileNotFoundError
            self._sizes.get()[path] = int(info["size"])
            return info

        return self._call(path, ask)

    def _size_at_least(self, path: str, end: int) -> int:
        size = self.size(path)
        if size < end:
            raise self._cut(path, size, end)
        return size

    def _call(self, path: str, action: Callable[[Any, str], T]) -> T:
        """Run `action` on the file system and the file's path there, with retries."""

        def attempt() -> T:
            try:
                fs, root = self._driver.get()
                return action(fs, _with_slash(root) + path)
            except (DatasetError, Transient):
                raise
            except Exception as error:  # each driver has errors of its own
                failure = self._translate(path, error)
            # Not chained, since the driver's text may quote the URL.
            raise failure

        return retrying(self.describe(path), attempt, traffic=self.traffic)

    def _translate(self, path: str, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):
            return MissingFileError(f"{self.describe(path)} does not exist")
        text = f"{type(error).__name__}: {error}"
        for secret in self._secrets:
            text = text.replace(secret, "***")
        statuses = [getattr(error, name, None) for name in ("status", "status_code", "code")]
        is_busy = any(isinstance(s, int) and s in TRANSIENT_STATUSES for s in statuses)
        if is_busy or isinstance(error, ConnectionError | TimeoutError):
            return Transient(text)
        return StoreError(f"{self.describe(path)}: {text}")


def _with_slash(folder: str) -> str:
    return f"{folder.rstrip('/')}/" if folder else ""
