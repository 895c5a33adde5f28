"""A folder on a local or shared file system, read with plain reads and written atomically."""

import errno
import fcntl
import os
import resource
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, FileIO
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

from wds_load.errors import MissingFileError, StoreError
from wds_load.storage.claims import swap_by_claim
from wds_load.storage.store import FileInfo, Resident, Store, populate

# A killed writer leaves a file with this ending, which no reader ever names.
PARTIAL_SUFFIX = ".partial"
# A range is probed in several places, since its ends may have been cached with its neighbours.
_PROBES = 3
_MIN_PROBE_GAP = 128 << 10
# Cached shards are held open, up to this many and this share of the process's limit.
_MAX_OPEN_FILES = 128
_SHARE_OF_FILE_LIMIT = 1 / 8
# Any other failure of a link or a lock means that the file system has none.
_REAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOENT, errno.ESTALE)

# By device, inode and size.
_open_files: WeakValueDictionary[tuple[int, int, int], Resident] = WeakValueDictionary()


class LocalStore(Store):
    concurrency = 4

    def __init__(self, root: str) -> None:
        self.url = root
        self.root = Path(root).expanduser().absolute()
        self._tells_what_is_cached = hasattr(os, "RWF_NOWAIT")

    def size(self, path: str) -> int:
        with self._translating_errors(path):
            return (self.root / path).stat().st_size

    def etag(self, path: str) -> str:
        with self._translating_errors(path):
            status = (self.root / path).stat()
        return f"{status.st_mtime_ns}-{status.st_ctime_ns}"

    def read(self, path: str, limit: int | None = None) -> bytes:
        with self._translating_errors(path), self._open(path) as file:
            size = os.fstat(file.fileno()).st_size
            if limit is not None and size > limit:
                raise self._too_large(path, size, limit)
            return file.read(size)

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        with self._translating_errors(path), self._open(path) as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(start)
            populate(buffer)
            if file.readinto(buffer) < len(buffer):
                raise self._cut(path, size, start + len(buffer))
            self.traffic.add(requests=1, bytes=len(buffer))
            return size

    def resident(self, path: str, start: int, end: int, may_load: bool) -> Resident | None:
        if not self._tells_what_is_cached:
            return None
        whole_path = os.path.join(self.root, path)
        try:
            file = _hold_open(whole_path)
            if file is None:
                return None
            if not _is_cached(file, start, end):
                if not may_load:
                    return None
                _load_into_cache(whole_path, start, end)
                if not _is_cached(file, start, end):
                    return None
        except OSError as error:
            # Mounts of networks and buckets do not, and even opening a file may be slow there.
            self._tells_what_is_cached = error.errno != errno.EOPNOTSUPP
            return None
        self.traffic.add(requests=1, bytes=end - start)
        return file

    def list(self, folder: str = "") -> list[FileInfo]:
        return sorted(self._walk(self.root / folder, ()), key=lambda file: file.path)

    def write(self, path: str, data: bytes | IO[bytes]) -> None:
        with self._translating_errors(path), self._staged(path, data) as staged:
            try:
                staged.replace(self.root / path)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                # Mountpoint for S3 cannot rename, and shows a file only once it is closed.
                shutil.copyfile(staged, self.root / path)

    def compare_and_swap(self, path: str, data: bytes, expected: bytes | None) -> bool:
        with self._translating_errors(path), self._staged(path, data) as staged:
            try:
                if expected is None:
                    return _create_by_link(staged, self.root / path)
                return _replace_under_lock(staged, self.root / path, expected)
            except OSError as error:
                if error.errno in _REAL_FAULTS:
                    raise
        # A mount of a bucket or a share has no links, and its locks may bind only one machine.
        return swap_by_claim(self, path, data, expected)

    def delete(self, path: str) -> None:
        with self._translating_errors(path):
            (self.root / path).unlink(missing_ok=True)

    def _open(self, path: str) -> BufferedReader:
        """Open a file with fewer system calls than `open`, each of which hands over the GIL."""
        return BufferedReader(FileIO(os.path.join(self.root, path)))

    def _walk(self, folder: Path, ancestors: tuple[Path, ...]) -> Iterator[FileInfo]:
        """The files under a folder. It follows links, as the Hub's cache needs, but no circle."""
        real = folder.resolve()
        if real in ancestors or not folder.is_dir():
            return
        with self._translating_errors(folder.relative_to(self.root).as_posix()):
            try:
                entries = [*folder.iterdir()]
            except FileNotFoundError:
                return
            for entry in entries:
                if entry.is_dir():
                    yield from self._walk(entry, (*ancestors, real))
                    continue
                try:
                    size = entry.stat().st_size
                except FileNotFoundError:
                    # A broken link must fail when it is read, not vanish from a source.
                    if not entry.is_symlink():
                        continue
                    size = 0
                yield FileInfo(entry.relative_to(self.root).as_posix(), size)

    @contextmanager
    def _staged(self, path: str, data: bytes | IO[bytes]) -> Iterator[Path]:
        """A temporary file beside `path` that holds `data`, flushed to the disk."""
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        staged = target.with_name(partial_name())
        try:
            with open(staged, "xb") as file:
                copy_into(file, data)
                file.flush()
                os.fsync(file.fileno())
            yield staged
        finally:
            staged.unlink(missing_ok=True)

    @contextmanager
    def _translating_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"{self.describe(path)} does not exist") from None
        except OSError as error:
            raise StoreError(f"{self.describe(path)}: {error.strerror}") from error


def partial_name() -> str:
    """A new name for a file that is still being written."""
    return f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"


def copy_into(file: IO[bytes], data: bytes | IO[bytes], chunk_bytes: int = 1 << 20) -> None:
    """Write bytes, or the whole content of a seekable file."""
    if isinstance(data, bytes):
        file.write(data)
    else:
        data.seek(0)
        shutil.copyfileobj(data, file, chunk_bytes)


def _hold_open(path: str) -> Resident | None:
    """The file's shared descriptor. `None` if it has none yet, and too many are open."""
    status = os.stat(path)
    key = (status.st_dev, status.st_ino, status.st_size)
    file = _open_files.get(key)
    if file is None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(_open_files) < min(_MAX_OPEN_FILES, limit * _SHARE_OF_FILE_LIMIT):
            file = _open_files[key] = Resident(os.open(path, os.O_RDONLY))
    return file


def _is_cached(file: Resident, start: int, end: int) -> bool:
    """Whether that range is in the page cache. An `OSError` if the file system cannot tell."""
    gap = max(_MIN_PROBE_GAP, (end - start) // _PROBES + 1)
    probes = (end - 1, *range(start, end, gap))
    byte = [bytearray(1)]
    try:
        return all(os.preadv(file.descriptor, byte, at, os.RWF_NOWAIT) for at in probes)
    except BlockingIOError:
        return False


def _load_into_cache(path: str, start: int, end: int) -> None:
    """Read a range with no copy. The file is opened anew, for a read-ahead window of its own."""
    with FileIO(path) as file, FileIO(os.devnull, "w") as sink:
        while start < end and (
            sent := os.sendfile(sink.fileno(), file.fileno(), start, end - start)
        ):
            start += sent


def _create_by_link(staged: Path, target: Path) -> bool:
    try:
        # Unlike a rename, a link fails if its name is taken, on NFS too.
        os.link(staged, target)
    except FileExistsError:
        return False
    return True


def _replace_under_lock(staged: Path, target: Path, expected: bytes) -> bool:
    if not target.exists():
        return False
    # This link is made only to fail where there are none, since locks are then not to be trusted.
    probe = target.with_name(partial_name())
    os.link(staged, probe)
    probe.unlink()
    with open(target, "r+b") as locked:
        fcntl.flock(locked, fcntl.LOCK_EX)
        # Read by name: a writer that held the lock first has replaced the file.
        if target.read_bytes() != expected:
            return False
        staged.replace(target)
        return True
