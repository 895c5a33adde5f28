"""SOURCE's files: which of them hold rows, those rows, and the media beside them."""

import os
import posixpath
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, cached_property
from itertools import islice

from wds_build.media.media_files import MediaFiles
from wds_build.notices import merge_notices, unused_column
from wds_build.readers import folders
from wds_build.readers.cells import Row
from wds_build.readers.choice import choose
from wds_build.readers.files import find_files, nothing_at
from wds_build.readers.metadata import Probe
from wds_build.readers.passed_over import BUILT, notices_of
from wds_build.readers.protocol import Containers
from wds_build.readers.survey import Block, Survey, joined_at
from wds_build.readers.table import CONTAINERS, ENDINGS, Container, container_of
from wds_build.readers.tar_file import DOWNLOAD_NOTES
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.progress import NoticeCount, SavedSurvey, Unit, generation_after
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import read_manifest
from wds_load.storage import FileInfo, open_store

_EXPECTED = (
    ", ".join(ending for container in CONTAINERS for ending in container.endings)
    + " (packed or not), .txt or .md"
)


class SourceFiles(Containers):
    """The files of SOURCE. Paths are relative to the source root."""

    store: folders.FolderStore

    def __init__(self, location: str, source_root: str | None, media_root: str | None) -> None:
        endings = (*ENDINGS, *folders.DOCUMENT_ENDINGS)
        self._listing = find_files(os.fspath(location), source_root, endings, _EXPECTED)
        self._store = self._listing.store
        zips = [file.path for file in self._listing.files if file.path.lower().endswith(".zip")]
        self._media = MediaFiles(self._store, media_root, zips)
        self.store = folders.FolderStore(self._store)
        self._surveys: dict[FileInfo, Survey] = {}
        self._stamps: dict[FileInfo, str] = {}
        self._saved: dict[FileInfo, SavedSurvey] = {}
        self._folders: folders.Folders = {}
        self._chosen: list[FileInfo] = []
        self._others: list[FileInfo] = []
        self._built: list[FileInfo] = []
        self._listings: list[FileInfo] = []

    def with_rows(self, fits: Callable[[FileInfo], bool], out: str | None = None) -> list[FileInfo]:
        """The files to build. `fits` says whether one's columns are those of a row format."""
        files, self._built = self._listing.apart_from_datasets(out)
        if self._listing.named:
            chosen, expected = [file for file in files if container_of(file.path)], set[str]()
            entries = [] if chosen else [*map(folders.Entry, files)]
            self._folders = {entry.text: [entry] for entry in entries}
        else:
            built = cache(lambda: _sources_of(out))
            probe = Probe(self._store, self.survey, fits, lambda file: file.path in built())
            chosen, entries, expected = choose(files, probe)
            self._folders = folders.gather(entries)
            self.store.folder_sizes = {file.path: file.size for file in self._folders}
        self._chosen = chosen or [*self._folders]
        if not self._chosen:
            raise nothing_at(self._listing)
        used = {*chosen, *(file for entry in entries for file in entry.files)}
        self._others = [file for file in files if file not in used and file.path not in expected]
        self._listings = [f for f in files if f.path in expected and f.path.endswith(".parquet")]
        return list(self._chosen)

    @cached_property
    def notices(self) -> list[NoticeCount]:
        """Notices of the files passed over.

        If some are media, the rows are read to find those that no row names.
        """
        surveys = ((file, self.survey(file)) for file in self._chosen if not self._folders)
        readings = ((f.path, found.columns, self.rows(f, found.blocks)) for f, found in surveys)
        built = merge_notices(BUILT.at(file.path, 0) for file in self._built)
        passed = notices_of(self._others, readings, self._media.members)
        return [*passed, *built, *merge_notices(self._added_columns())]

    def _added_columns(self) -> Iterator[NoticeCount]:
        """A notice for each column of img2dataset's parquet listings that its shards lack."""
        chosen = self._chosen if self._listings else ()
        known = {name for file in chosen for name in self.survey(file).columns}
        for file in self._listings:
            # Nothing else needs the file, so a damaged one does not stop the build.
            with suppress(DatasetError):
                for name in self.survey(file).columns:
                    if name not in known and not DOWNLOAD_NOTES.fullmatch(name):
                        remedy = "only the shards are read: put it in each KEY.json, or --ignore it"
                        yield replace(unused_column(name), remedy=remedy).at(file.path, 0)

    def survey(self, file: FileInfo) -> Survey:
        if file not in self._surveys:
            self._surveys[file] = self._survey(file)
        return self._surveys[file]

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""
        if not blocks:
            return
        if file in self._folders:
            rows = folders.read_rows(self._store, self._folders[file], blocks)
        else:
            rows = _container(file).read_rows(self._store, file, self.survey(file), blocks)
        left = sum(block.rows for block in blocks)
        for row in islice(rows, left):
            left -= 1
            yield row
        if left:
            raise DatasetError(f"{self._store.describe(file.path)} changed while it was being read")

    def media_folder(self, file: FileInfo) -> tuple[MediaFiles, str]:
        """The finder of media files, and the folder at which this file's relative paths start."""
        media = self._media.beside() if file in self._folders else self._media
        return media, posixpath.dirname(file.path)

    def saved_surveys(self, units: Sequence[Unit]) -> tuple[SavedSurvey, ...]:
        """For the plan: the surveys of streams, with only the blocks in which a unit starts."""
        starts: dict[str, list[int]] = {}
        for unit in units:
            starts.setdefault(unit.file, []).append(unit.start)
        saved = []
        for file in self._chosen:
            if self._stamps.get(file) and file.path in starts:
                found = self.survey(file)
                firsts = [block.first_row for block in found.blocks]
                kept = {firsts[bisect_right(firsts, row) - 1] for row in starts[file.path]}
                values = vars(replace(found, blocks=joined_at(found.blocks, kept)))
                saved.append(SavedSurvey(file.path, file.size, self._stamps[file], **values))
        return tuple(saved)

    def recall(self, saved: Sequence[SavedSurvey]) -> None:
        """Use a plan's surveys, for the files that have not been written since."""
        self._saved = {FileInfo(each.path, each.size): each for each in saved}

    def _survey(self, file: FileInfo) -> Survey:
        if file in self._folders:
            return folders.survey(self._folders[file])
        if not file.size:
            self._store.size(file.path)  # a broken link is listed as an empty file
        container = _container(file)
        if container.stream:
            # Taken first, so that an edit during the survey makes it stale.
            stamp = self._stamps[file] = self._store.stamp(file.path)
            if (saved := self._saved.get(file)) and stamp == saved.stamp:
                return Survey(**{each.name: getattr(saved, each.name) for each in fields(Survey)})
        return container.survey(self._store, file)


def _sources_of(out: str | None) -> set[str]:
    """The source files of the dataset in OUT, and of the build that is under way there."""
    if not out:
        return set()
    store, manifest = open_store(out), None
    with suppress(MissingFileError):
        manifest = read_manifest(store)
    plan = read_plan(store, generation_after(manifest))
    return {file.path for each in (manifest, plan) if each for file in each.sources}


def _container(file: FileInfo) -> Container:
    container = container_of(file.path)
    assert container is not None
    return container
