"""SOURCE, opened: its files, their rows, and each row as a trajectory and then a draft."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from wds_build.media.video import FrameChoice
from wds_build.notices import Notice
from wds_build.pipeline.draft import Draft, Drafter
from wds_build.pipeline.identity import (
    DEFAULT_TASK,
    SplitSettings,
    folder_task,
    held_out_split,
    identify,
)
from wds_build.readers.cells import Row
from wds_build.readers.protocol import Containers
from wds_build.readers.source_files import SourceFiles
from wds_build.readers.survey import Block, Survey
from wds_build.rows.columns import top_column
from wds_build.rows.formats import (
    FORMATS,
)
from wds_build.rows.joined import Joined
from wds_build.rows.plugin import FormatFailure, plugin_format
from wds_build.rows.reader import FileReader, open_reader, task_cell
from wds_build.rows.source_settings import SourceSettings
from wds_build.trajectory import BadRow, Trajectory
from wds_load.errors import DatasetError
from wds_load.format.manifest import SourceFile
from wds_load.layout.runs import Tokenising
from wds_load.storage import FileInfo
from wds_load.terminal import printable


class Source:
    """The rows to build. Safe to use from many threads. Paths are relative to the source root."""

    def __init__(
        self, location: str | Containers, settings: SourceSettings, quiet: bool = False
    ) -> None:
        """With `quiet`, it does not warn of a guessed format, since another process has."""
        self.settings = settings
        own = settings.format and settings.format_name not in FORMATS
        self._plugin = plugin_format(settings.format) if settings.format and own else None
        #: Whether images may come as `Codes`, so that the encoder may never be needed.
        self.may_give_codes = bool(own)
        #: Whether a large block is worth cutting into several units.
        self.cuts_blocks = True
        self.joined = Joined(settings.join)
        self._readers: dict[FileInfo, FileReader] = {}
        self._quiet, self._noted = quiet, set[str]()
        self._frames = FrameChoice(settings.frames, settings.fps)
        if not isinstance(location, Containers):
            location = SourceFiles(location, settings.source_root, settings.media_root)
        self.containers = location
        self.store = self.containers.store
        self.files = self.containers.with_rows(self._fits, settings.out)

    def recorded(self) -> dict[str, Any]:
        """The source's settings that decide a sample's bytes, as the dataset records them."""
        return self.settings.recorded() | {"join": self.joined.digests or None}

    def check_columns(self) -> None:
        """Refuse a `--keep-column` that no file has. Some of the files may lack one."""
        for path in self.settings.keep_columns:
            known = (self.survey(file).columns for file in self.files)
            if not any(top_column(path, columns) in columns for columns in known):
                found = ", ".join(self.survey(self.files[0]).columns[:60])
                raise DatasetError(f"--keep-column {path}: SOURCE has no such column, only {found}")

    def left_out(
        self, files: Sequence[SourceFile], built: int, before: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The `left_out` entry of the statistics, if any: rows that a rewrite's filters dropped.

        `built` counts the rows of `files` that were built. `before` are the statistics of the
        dataset that is appended to.
        """
        return {"left_out": before["left_out"]} if "left_out" in before else {}

    def provenance(self, file: FileInfo, number: int, row: Row | BadRow) -> tuple[str, int]:
        """The file and the row that messages and the list of rejects name."""
        return file.path, number

    def draft(
        self, file: FileInfo, number: int, row: Row, splits: SplitSettings, drafter: Drafter
    ) -> Tokenising[Draft]:
        """All that can be made of a row without the encoder. Raises `BadRow`."""
        trajectory, notices = self.read(file, row)
        origin = identify(file.path, number, row, trajectory, splits)
        columns, unjoined = self.joined.add_to(trajectory.columns, origin.sample_id)
        held_out = held_out_split(file.path, trajectory, splits)
        draft = yield from drafter.drafting(replace(trajectory, split=held_out), origin)
        noticed = (*notices, *unjoined, *draft.notices)
        return replace(draft, notices=noticed, columns=columns, receipt=(number, origin.row_hash))

    def take_frames_by(self, chooser: Callable[[int, float], list[int]]) -> None:
        """Use a model's own choice of a video's frames, where the flags make none."""
        self._frames = replace(self._frames, chooser=chooser)
        self._readers.clear()

    def survey(self, file: FileInfo) -> Survey:
        """The file's columns and blocks.

        Raises `DatasetError` if it is unreadable or in no known format.
        """
        survey = self.containers.survey(file)
        if survey.rows and survey.columns:
            self._reader(file)
        return survey

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""
        return self.containers.rows(file, blocks)

    def task(self, file: FileInfo, row: Row | None = None) -> str | None:
        """A row's task, even a bad row's. With no row: that of all the file's rows, if known."""
        known = self._file_task(file)
        if known or row is None:
            return known
        with suppress(BadRow):
            if self._plugin and not self.settings.task_column:
                try:
                    return self.trajectory(file, row).task
                except FormatFailure as error:
                    raise DatasetError(f"in a row of {file.path}: {error}") from error
            return task_cell(row, self.settings) or DEFAULT_TASK
        return DEFAULT_TASK

    def trajectory(self, file: FileInfo, row: Row) -> Trajectory:
        """The row as a tidy trajectory, with its task set. Raises `BadRow`."""
        return self._reader(file).convert(row)[0]

    def read(self, file: FileInfo, row: Row) -> tuple[Trajectory, list[Notice]]:
        """The row's trajectory, and its notices. Raises `BadRow`, for a vital unused value too."""
        return self._reader(file).read(row)

    def _reader(self, file: FileInfo) -> FileReader:
        if file not in self._readers:
            reader = open_reader(self.containers, file, self.settings, self._plugin, self._frames)
            self._note(reader.note)
            self._readers[file] = reader
        return self._readers[file]

    def _note(self, note: str) -> None:
        if note and not self._quiet and note not in self._noted:
            self._noted.add(note)
            print(printable(note), file=sys.stderr)

    def _fits(self, file: FileInfo) -> bool:
        try:
            self._reader(file)
        except DatasetError:
            return False
        return True

    def _file_task(self, file: FileInfo) -> str | None:
        """The task of all the file's rows, or `None` if each row may name its own."""
        if self.settings.task_column:
            return None
        if known := self.settings.task or folder_task(file.path):
            return known
        survey = self.containers.survey(file)
        if self._plugin or (survey.rows and survey.columns and "task" in self._reader(file).names):
            return None
        return DEFAULT_TASK
