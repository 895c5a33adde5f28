"""The interface of an upload's destination, and its form for any writable store.

The Hub takes commits and not single files, so it has its own, in `hub`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import IO, Protocol

from wds_build.upload.checked import open_checked
from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES, FileRef
from wds_load.storage import Store, Transfers

#: A progress callback, given the total number of bytes sent so far.
OnProgress = Callable[[int], None]


class Destination(Protocol):
    url: str

    def look(self) -> Store | None:
        """A store that reads the destination as it is now, or None if it does not exist yet."""

    def create(self) -> None: ...

    def send(self, source: Store, files: Sequence[FileRef], report: OnProgress) -> None: ...

    def publish(self, manifest: bytes, before: bytes | None, others: Mapping[str, bytes]) -> None:
        """Write `others` and then the manifest, provided the stored manifest is still `before`."""


class StoreDestination:
    def __init__(self, store: Store, jobs: int) -> None:
        self.url, self._store, self._jobs = store.url, store, jobs

    def look(self) -> Store:
        return self._store

    def create(self) -> None:
        """Folders and prefixes come with their first file."""

    def send(self, source: Store, files: Sequence[FileRef], report: OnProgress) -> None:
        for_each_file(source, files, self._store.write, self._jobs, report)

    def publish(self, manifest: bytes, before: bytes | None, others: Mapping[str, bytes]) -> None:
        if read_if_there(self._store, MANIFEST_NAME) not in (before, manifest):
            raise overtaken(self.url)
        for path, data in others.items():
            self._store.write(path, data)
        stands = manifest == before or self._store.swap(MANIFEST_NAME, manifest, before)
        if not stands and read_if_there(self._store, MANIFEST_NAME) != manifest:
            raise overtaken(self.url)


def read_if_there(store: Store, path: str) -> bytes | None:
    try:
        return store.read(path, MAX_MANIFEST_BYTES)
    except MissingFileError:
        return None


def overtaken(url: str) -> DatasetError:
    return DatasetError(f"somebody else wrote a dataset to {url} meanwhile, and it was left there")


def for_each_file(
    source: Store,
    files: Sequence[FileRef],
    take: Callable[[str, IO[bytes]], None],
    jobs: int,
    report: OnProgress,
) -> None:
    """Hand each file's checked stream to `take`, `jobs` at a time. The first failure ends all."""
    reached: dict[str, int] = {}
    finished, waiting = 0, iter(files)

    def copy(file: FileRef) -> FileRef:
        with open_checked(source, file, lambda at: reached.update({file.path: at})) as stream:
            take(file.path, stream)
        return file

    with Transfers(jobs, "wds-upload") as threads:
        running: set[Future[FileRef]] = set()
        while True:
            running |= {
                threads.submit(copy, file) for file in islice(waiting, 2 * jobs - len(running))
            }
            if not running:
                return
            done, running = wait(running, 0.2, FIRST_COMPLETED)
            for file in (future.result() for future in done):
                finished += file.size
                reached.pop(file.path, None)
            report(finished + sum(reached.copy().values()))
