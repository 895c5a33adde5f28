"""What a build asks of whatever holds its rows: files, objects in memory, or built datasets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from wds_build.media.media_files import MediaFiles
from wds_build.readers.cells import Row
from wds_build.readers.survey import Block, Survey
from wds_build.trajectory import BadRow
from wds_load.format.progress import NoticeCount, SavedSurvey, Unit
from wds_load.storage import FileInfo, Store


class Containers(ABC):
    """The files of a source, and their rows. Safe to use from many threads."""

    #: Has a size and a stamp for each path that `with_rows` gives.
    store: Store

    @abstractmethod
    def with_rows(self, fits: Callable[[FileInfo], bool], out: str | None = None) -> list[FileInfo]:
        """The files to build. `fits` says whether one's columns are those of a row format."""

    @abstractmethod
    def survey(self, file: FileInfo) -> Survey: ...

    @abstractmethod
    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""

    def media_folder(self, file: FileInfo) -> tuple[MediaFiles, str]:
        """The finder of media files, and the folder at which this file's relative paths start."""
        raise NotImplementedError

    @property
    def notices(self) -> list[NoticeCount]:
        """The notices about the source as a whole, such as files that were passed over."""
        return []

    def saved_surveys(self, units: Sequence[Unit]) -> tuple[SavedSurvey, ...]:
        """The surveys for the plan to keep, so that resuming need not read each file again."""
        return ()

    def recall(self, saved: Sequence[SavedSurvey]) -> None:  # noqa: B027
        """Take over a plan's saved surveys, for the files that have not changed since."""


class FixedFiles(Store):
    """Files that are named for their content, and so can never change under their names."""

    def __init__(self, url: str, sizes: Mapping[str, int]) -> None:
        self.url, self._sizes = url, sizes

    def describe(self, path: str) -> str:
        return self.url

    def size(self, path: str) -> int:
        return self._sizes[path]

    def stamp(self, path: str) -> str:
        return path

    def read(self, path: str, limit: int | None = None) -> bytes:
        raise NotImplementedError

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        raise NotImplementedError
