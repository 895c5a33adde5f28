"""SOURCE, opened: its files, their rows, and each row as a trajectory."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from wds_build.containers.cells import FileRow, Row, as_text, is_empty
from wds_build.containers.files import Options
from wds_build.containers.protocol import Containers
from wds_build.containers.source_files import SourceFiles
from wds_build.containers.survey import Block, Survey
from wds_build.containers.table import CSV, container_of
from wds_build.media.locating import Media
from wds_build.media.video import FrameChoice
from wds_build.notices import Notice, is_ignored, unused_column
from wds_build.plugins import name_of
from wds_build.rows.chat.conversation import CHAT
from wds_build.rows.columns import Columns, cell_at, top_column, with_class_names
from wds_build.rows.doubts import doubts
from wds_build.rows.formats import (
    FORMATS,
    choose_format,
    format_name,
    guess_note,
    unread_columns,
)
from wds_build.rows.joined import Joined
from wds_build.rows.kept import checked_columns, id_text, typed_text
from wds_build.rows.leftovers import Leftover, judge
from wds_build.rows.plugin import FormatFailure, plugin_format
from wds_build.rows.row_format import RowContext, RowFormat, spellings
from wds_build.rows.source_settings import SourceSettings
from wds_build.rows.tidy import as_prompt, images_of, tidy
from wds_build.rows.tracking import whole
from wds_build.samples.draft import Draft, Drafter
from wds_build.samples.identity import SplitSettings, folder_task, held_out_split, identify
from wds_build.samples.split_names import SPLIT_NAMES, named_split
from wds_build.trajectory import BadRow, Image, Trajectory
from wds_load.errors import DatasetError
from wds_load.format.manifest import SourceFile
from wds_load.layout.runs import Tokenising
from wds_load.storage import FileInfo
from wds_load.terminal import printable

DEFAULT_TASK = "default"
# Containers that give every struct of a column the same keys, with nulls for those it lacks.
_PADDING = ("parquet", "arrow")
_SPLIT_FOLDER = Notice(
    "rows from a held-out folder that are not held out",
    "only the data file's own path names a split: give each split a file or tar of its own, "
    "such as test.tar or test/metadata.csv, or accept this with --split train",
)


@dataclass(frozen=True)
class _Reading:
    """How one file's rows are read."""

    format: RowFormat
    names: dict[str, tuple[str, ...]]
    columns: frozenset[str]
    class_names: dict[str, tuple[str, ...]]
    padded: bool
    context: RowContext


class Source:
    """Safe to use from many threads. Paths are relative to the source root."""

    def __init__(
        self,
        location: str | Containers,
        settings: SourceSettings,
        options: Options = None,
        quiet: bool = False,
    ) -> None:
        """A `quiet` one prints no guess of a format, since another process has."""
        self.settings = settings
        self._asked = settings.format and format_name(name_of(settings.format))
        own = self._asked and self._asked not in FORMATS
        self._plugin = plugin_format(settings.format) if settings.format and own else None
        #: Whether images may come as `Codes`, so that the encoder may never be needed.
        self.may_give_codes = bool(own)
        #: Whether a large block is worth cutting into several units.
        self.cuts_blocks = True
        self.joined = Joined(settings.join)
        self._readings: dict[FileInfo, _Reading] = {}
        self._quiet, self._noted = quiet, set[str]()
        self._frames = FrameChoice(settings.frames, settings.fps)
        if not isinstance(location, Containers):
            location = SourceFiles(location, settings.source_root, settings.media_root, options)
        self.containers = location
        self.store = self.containers.store
        self.files = self.containers.with_rows(self._fits, settings.out)

    def recorded(self) -> dict[str, Any]:
        """Its share of the settings that decide a sample's bytes."""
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
        """The statistics' entry, if any, for the rows of those files that were not chosen.

        `built` rows were, and `before` are the statistics of a dataset that is added to.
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
        self._readings.clear()

    def survey(self, file: FileInfo) -> Survey:
        """Raises `DatasetError` for a file that is unreadable or in no known format."""
        survey = self.containers.survey(file)
        if survey.rows and survey.columns:
            self._reading(file)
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
            return self._task_cell(file, row) or DEFAULT_TASK
        return DEFAULT_TASK

    def trajectory(self, file: FileInfo, row: Row) -> Trajectory:
        """The row as a tidy trajectory, with its task set. Raises `BadRow`."""
        return self._convert(file, row)[0]

    def read(self, file: FileInfo, row: Row) -> tuple[Trajectory, list[Notice]]:
        """The row's trajectory, and its notices. Raises `BadRow`, for a vital unused value too."""
        try:
            made, cells = self._convert(file, row)
        except BadRow as error:
            if isinstance(row, FileRow) and row.origin not in str(error):
                raise BadRow(f"{row.origin}: {error}", error.kind, error.detail) from None
            raise
        row_format, settings = self._reading(file).format, self.settings
        for column in filter(None, (settings.task_column, settings.group_by)):
            whole(cell_at(cells.tracked, column))
        notices = [*doubts(made)]
        if not settings.split and _in_held_out_folder(row, made) and not named_split(file.path):
            notices.append(_SPLIT_FOLDER)
        notices = [notice for notice in notices if not is_ignored(notice.kind, settings.ignore)]
        for path, value in cells.unused():
            if path[0] not in row_format.spare:
                left = Leftover(path, value, row, made, accepted=bool(self._asked))
                notices += judge(left, settings.ignore, row_format.guarded)
        return made, notices

    def _convert(self, file: FileInfo, row: Row) -> tuple[Trajectory, Columns]:
        reading, column = self._reading(file), self.settings.task_column
        # Columns are told from some of a JSON file's rows, and another may have more.
        late = [name for name in row if name not in reading.columns and not is_empty(row[name])]
        late = [n for n in late if not self._ignores(n) and n not in self.settings.keep_columns]
        if late and not self._asked:
            for name in filter(reading.format.telltale, unread_columns(reading.format, late)):
                raise BadRow(
                    f"it has {name}, which the file's first rows and their format have not"
                )
        named = with_class_names(row, reading.class_names)
        cells = Columns(named, reading.padded, reading.names, dict(self.settings.columns))
        made = reading.format.convert(cells, reading.context)
        task = self._task_cell(file, row) if column else self._file_task(file) or made.task
        if column and not task:
            raise BadRow(f"{column}, which names the task, is empty", "wrong task")
        given = id_text(made.sample_id)
        pid, row_id = made.pid or _label(cells, "pid"), made.id or given or _label(cells, "id")
        kept = {name: whole(cell_at(cells.tracked, name)) for name in self.settings.keep_columns}
        if not reading.context.typed:
            kept = {name: typed_text(cell) for name, cell in kept.items()}
        columns = checked_columns(kept) | checked_columns(made.columns)
        made = replace(
            made, task=task or DEFAULT_TASK, pid=pid, id=row_id, sample_id=given, columns=columns
        )
        made = as_prompt(made) if self.settings.prompts_only else made
        return tidy(made, reading.context.trim), cells

    def _ignores(self, column: str) -> bool:
        return is_ignored(unused_column(column).kind, self.settings.ignore)

    def _reading(self, file: FileInfo) -> _Reading:
        if file not in self._readings:
            settings, name = self.settings, self.store.describe(file.path)
            survey = self.containers.survey(file)
            columns = survey.columns
            ignored = [*filter(self._ignores, columns), *settings.keep_columns]
            wanted = [(f"--column {new}={path}", path) for new, path in settings.columns]
            wanted += [(f"--task-column {path}", path) for path in [settings.task_column] if path]
            for flag, path in wanted:
                if (top := top_column(path, columns)) not in columns:
                    found = ", ".join(columns[:60])
                    raise DatasetError(f"{flag}: {name} has no column {top}, only {found}")
            row_format = self._plugin or choose_format(
                name, columns, settings.columns, self._asked, settings.prompts_only, ignored
            )
            if not self._asked:
                used = [*(path for _, path in wanted), *ignored, *filter(None, [settings.group_by])]
                self._note(guess_note(row_format, columns, used))
            media = Media(*self.containers.media_folder(file), settings.allow_urls, self._frames)
            claimed = None if settings.task or settings.task_column else folder_task(file.path)
            names, given = spellings(row_format), dict(settings.columns)
            unread = {*settings.unread} - given.keys() if row_format is CHAT else set()
            names = {name: tuple(n for n in own if n not in unread) for name, own in names.items()}
            mapped = frozenset(name for name, spelt in names.items() if given.keys() & spelt)
            trim = row_format.trims or settings.layout_version == 1
            # A user's function may count on the numbers, and sample ids depend on the task.
            classes = {
                k: v for k, v in survey.class_names.items() if k != given.get("task", "task")
            }
            self._readings[file] = _Reading(
                row_format,
                names,
                frozenset(columns),
                {} if self._plugin else classes,
                survey.container.startswith(_PADDING),
                RowContext(
                    claimed,
                    media,
                    mapped,
                    settings.prompts_only,
                    trim,
                    settings.generate_images,
                    container_of(file.path) is not CSV,
                ),
            )
        return self._readings[file]

    def _note(self, note: str) -> None:
        if note and not self._quiet and note not in self._noted:
            self._noted.add(note)
            print(printable(note), file=sys.stderr)

    def _fits(self, file: FileInfo) -> bool:
        try:
            self._reading(file)
        except DatasetError:
            return False
        return True

    def _file_task(self, file: FileInfo) -> str | None:
        if self.settings.task_column:
            return None
        if known := self.settings.task or folder_task(file.path):
            return known
        survey = self.containers.survey(file)
        if self._plugin or (survey.rows and survey.columns and "task" in self._reading(file).names):
            return None
        return DEFAULT_TASK

    def _task_cell(self, file: FileInfo, row: Row) -> str:
        column = self.settings.task_column or dict(self.settings.columns).get("task", "task")
        return as_text(cell_at(row, column), column).strip().encode(errors="replace").decode()


def _in_held_out_folder(row: Row, made: Trajectory) -> bool:
    paths = [image.name for image, _ in images_of(made.turns) if isinstance(image, Image)]
    paths += [row.origin] if isinstance(row, FileRow) else []
    inside = (path.lower() for path in paths if not path.startswith("/") and "://" not in path)
    folders = (folder for path in inside for folder in path.split("/")[:-1])
    return any(SPLIT_NAMES.get(folder, "train") != "train" for folder in folders)


def _label(row: Row, column: str) -> str:
    """A row's own id is only a note on its sample, so an odd one does not make the row bad."""
    cell = whole(row.get(column))
    if isinstance(cell, bytes):
        return cell.hex()
    # pandas makes floats of a column of integers that has a gap.
    cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
    return "" if is_empty(cell) else str(cell)
