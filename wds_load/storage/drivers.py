"""Any other URL, through the fsspec driver that is installed for it."""

import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar
from urllib.parse import unquote

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.storage.claims import swap_by_claim
from wds_load.storage.local import PARTIAL_SUFFIX
from wds_load.storage.per_process import PerProcess
from wds_load.storage.retry import TRANSIENT_STATUSES, Transient, retrying
from wds_load.storage.store import FileInfo, Store
from wds_load.storage.urls import redact, scheme_of

T = TypeVar("T")

_STAMPS = ("etag", "generation", "sha", "mtime", "last_modified", "lastmodified", "created")


class _Driver:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from fsspec.core import url_to_fs

        self.fs, root = url_to_fs(url, **options)
        self.prefix = f"{root.rstrip('/')}/" if root else ""


class DriverStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from fsspec import get_filesystem_class

        self.url = redact(url)
        for protocol in scheme_of(url).split("::"):
            try:
                get_filesystem_class(protocol)
            except (ImportError, ValueError) as error:
                raise StoreError(f"{self.url} needs an fsspec driver: {error}") from None
        self._driver = PerProcess(partial(_Driver, url, dict(options)))
        self._sizes: PerProcess[dict[str, int]] = PerProcess(dict)
        secrets = re.findall(r"://[^/@:]*:([^@]+)@", url) + re.findall(
            r"[?&][^=&]*=([^&]{4,})", url
        )
        self._secrets = sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True)

    def size(self, path: str) -> int:
        def ask(fs: Any, file: str) -> int:
            fs.invalidate_cache(file.rpartition("/")[0])
            info = fs.info(file)
            if info["type"] == "directory":
                raise FileNotFoundError
            self._sizes.get()[path] = int(info["size"])
            return int(info["size"])

        return self._do(path, ask)

    def stamp(self, path: str) -> str:
        self.size(path)
        info = self._do(path, lambda fs, file: fs.info(file))
        return " ".join(str(info[key]) for key in sorted(info) if key.lower() in _STAMPS)

    def read(self, path: str, limit: int | None = None) -> bytes:
        if limit is not None and (size := self.size(path)) > limit:
            raise self._too_large(path, size, limit)
        return self._do(path, lambda fs, file: bytes(fs.cat_file(file)))

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        end, done = start + len(buffer), 0
        size = self._sizes.get().get(path, -1)
        if size < end and (size := self.size(path)) < end:
            raise self._cut(path, size, end)

        def fill(fs: Any, file: str) -> None:
            nonlocal done
            data = fs.cat_file(file, start=start + done, end=end)
            buffer[done : done + len(data)] = data
            done += len(data)
            if done < len(buffer):
                if (now := self.size(path)) < end:
                    raise self._cut(path, now, end)
                raise Transient("the body was cut short")

        if end > start:
            self._do(path, fill)
        self.traffic.add(bytes=len(buffer))
        return size

    def list(self, folder: str = "") -> list[FileInfo]:
        def find(fs: Any, root: str) -> list[FileInfo]:
            fs.invalidate_cache()
            skip, inside = len(self._driver.get().prefix), f"{root.rstrip('/')}/" if root else ""
            found = fs.find(root, detail=True).items()
            return [FileInfo(n[skip:], info["size"]) for n, info in found if n.startswith(inside)]

        try:
            return sorted(self._do(folder, find), key=lambda file: file.path)
        except MissingFileError:
            return []

    def write(self, path: str, data: bytes | IO[bytes]) -> None:
        def put(fs: Any, file: str) -> None:
            folder = file[: file.rfind("/") + 1]
            fs.makedirs(folder, exist_ok=True)
            # A driver's file is stored when it is closed, even after an error.
            staged = f"{folder}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
            try:
                with fs.open(staged, "wb") as out:
                    if isinstance(data, bytes):
                        out.write(data)
                    else:
                        data.seek(0)
                        shutil.copyfileobj(data, out, 8 << 20)
                fs.mv(staged, file)
            except BaseException:
                with suppress(Exception):
                    fs.rm_file(staged)
                raise
            self._sizes.get().pop(path, None)

        self._do(path, put)

    def swap(self, path: str, data: bytes, expected: bytes | None) -> bool:
        return swap_by_claim(self, path, data, expected)

    def delete(self, path: str) -> None:
        if self.exists(path):
            self._do(path, lambda fs, file: fs.rm_file(file))
            self._sizes.get().pop(path, None)

    def _do(self, path: str, action: Callable[[Any, str], T]) -> T:
        name = self.describe(path)

        def attempt() -> T:
            try:
                driver = self._driver.get()
                return action(driver.fs, driver.prefix + path)
            except (DatasetError, Transient):
                raise
            except FileNotFoundError:
                failure: Exception = MissingFileError(f"{name} does not exist")
            # Each driver has errors of its own, whose text may quote the URL.
            except Exception as error:
                text = f"{type(error).__name__}: {error}"
                for secret in self._secrets:
                    text = text.replace(secret, "***")
                statuses = [getattr(error, key, None) for key in ("status", "status_code", "code")]
                passing = isinstance(error, ConnectionError | TimeoutError) or any(
                    isinstance(status, int) and status in TRANSIENT_STATUSES for status in statuses
                )
                failure = Transient(text) if passing else StoreError(f"{name}: {text}")
            raise failure

        return retrying(name, attempt, traffic=self.traffic)
