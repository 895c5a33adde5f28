"""Members of zip archives, read by range from any store. Nothing is unpacked to disk."""

import io
import lzma
import posixpath
import threading
import zipfile
import zlib

from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError
from wds_load.storage import Store
from wds_load.storage.reader import StoreFile

# A member's header and a small photograph then take one request.
_BUFFER = 128 << 10
# A zip's directory takes about 600 bytes of memory for each member.
_MAX_OPEN = 64


class Zips:
    """Keeps the directories of the zips that were used last. Safe to use from many threads."""

    def __init__(self) -> None:
        self._open: dict[tuple[Store, str], zipfile.ZipFile | None] = {}
        self._lock = threading.Lock()

    def names(self, store: Store, path: str) -> list[str]:
        archive = self._archive(store, path)
        return archive.namelist() if archive else []

    def find(self, store: Store, path: str, shown: str, member: str) -> zipfile.ZipInfo | None:
        """A zip's entry for `member`, which may also lie in a folder of the zip's own name."""
        archive = self._archive(store, path)
        member, stem = posixpath.normpath(member), posixpath.basename(shown)[: -len(".zip")]
        members = archive.NameToInfo if archive else {}
        return members.get(member) or members.get(f"{stem}/{member}")

    def read(self, store: Store, path: str, info: zipfile.ZipInfo, limit: int) -> bytes:
        archive, member = self._archive(store, path), info.filename
        if archive is None:
            raise MissingFileError(member)
        if info.file_size > limit:
            raise BadRow(f"{member} is larger than {limit >> 30} GiB", "file too large")
        try:
            with archive.open(info) as file:
                # With a size, so that a member which lies about its own is not unpacked whole.
                return file.read(info.file_size + 1)
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            EOFError,
            OSError,
            RuntimeError,
        ) as error:
            raise BadRow(f"{member} cannot be read from its zip: {error}", "damaged zip") from None

    def _archive(self, store: Store, path: str) -> zipfile.ZipFile | None:
        with self._lock:
            key = store, path
            archive = self._open.pop(key) if key in self._open else _opened(store, path)
            self._open[key] = archive
            if len(self._open) > _MAX_OPEN:
                # Names at which there was no zip go first: they cost little to ask for again.
                absent = (each for each, found in self._open.items() if found is None)
                del self._open[next(absent, next(iter(self._open)))]
            return archive


def _opened(store: Store, path: str) -> zipfile.ZipFile | None:
    try:
        return zipfile.ZipFile(io.BufferedReader(StoreFile(store, path, store.size(path)), _BUFFER))
    except MissingFileError:
        return None
    except (zipfile.BadZipFile, OSError, ValueError) as error:
        raise DatasetError(f"{store.describe(path)} is cut, or not a sound zip: {error}") from None
