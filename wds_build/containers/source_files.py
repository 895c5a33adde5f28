"""SOURCE's files: which of them hold rows, those rows, and the media beside them."""

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence

from wds_build.containers import json_file, parquet
from wds_build.containers.cells import Row
from wds_build.containers.files import PARQUET_ENDINGS, Options, find_files, is_url
from wds_build.containers.metadata import without_metadata
from wds_build.containers.survey import Block, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.format.progress import NoticeCount
from wds_load.storage import FileInfo, Store, open_store


class SourceFiles:
    """Safe to use from many threads. Paths are relative to the source root."""

    def __init__(
        self, location: str, source_root: str | None, media_root: str | None, options: Options
    ) -> None:
        root = media_root
        if root and not is_url(root) and not os.path.isdir(os.path.expanduser(root)):
            raise DatasetError(f"--media-root {root} is not a folder")
        self._media_store = open_store(root, options) if root else None
        self.store, self._found, self._named = find_files(os.fspath(location), source_root, options)
        self._surveys: dict[FileInfo, Survey] = {}
        #: Of the files that `with_rows` passed over.
        self.notices: list[NoticeCount] = []

    def with_rows(self, fits: Callable[[FileInfo], bool], out: str | None = None) -> list[FileInfo]:
        """The files to build. `fits` says whether one's columns are those of a row format."""
        if self._named:
            return list(self._found)
        return list(without_metadata(self.store, self._found, self.survey, fits))

    def survey(self, file: FileInfo) -> Survey:
        if file not in self._surveys:
            if not file.size:
                self.store.size(file.path)  # a broken link is listed as an empty file
            container = parquet if _is_parquet(file) else json_file
            self._surveys[file] = container.survey(self.store, file)
        return self._surveys[file]

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""
        if _is_parquet(file):
            return parquet.read_rows(self.store, file, blocks)
        return json_file.read_rows(self.store, file, self.survey(file).container, blocks)

    def media_folder(self, file: FileInfo) -> tuple[Store, str]:
        """Where the paths in that file's rows start."""
        if self._media_store:
            return self._media_store, ""
        return self.store, posixpath.dirname(file.path)


def _is_parquet(file: FileInfo) -> bool:
    return file.path.lower().endswith(PARQUET_ENDINGS)
