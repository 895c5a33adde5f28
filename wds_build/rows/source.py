"""SOURCE, opened: its files, their rows, and each row as a trajectory."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from wds_build.containers.cells import Row, as_text, is_empty
from wds_build.containers.files import Options
from wds_build.containers.source_files import SourceFiles
from wds_build.containers.survey import Block, Survey
from wds_build.media.cells import Media
from wds_build.media.video import FrameChoice
from wds_build.rows.columns import cell_at, renamed, spellings, top_column
from wds_build.rows.formats import (
    FORMATS,
    choose_format,
    format_name,
    guess_note,
    unread_columns,
)
from wds_build.rows.plugin import plugin_format
from wds_build.rows.row_format import Context, RowFormat
from wds_build.rows.settings import SourceSettings
from wds_build.rows.tidy import as_prompt, tidy
from wds_build.samples.identity import folder_task
from wds_build.trajectory import BadRow, Trajectory
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo
from wds_load.terminal import printable

DEFAULT_TASK = "default"


@dataclass(frozen=True)
class _Reading:
    """How one file's rows are read."""

    format: RowFormat
    names: dict[str, tuple[str, ...]]
    columns: frozenset[str]
    context: Context


class Source:
    """Safe to use from many threads. Paths are relative to the source root."""

    def __init__(self, location: str, settings: SourceSettings, options: Options = None) -> None:
        self.settings = settings
        self._asked = settings.format and format_name(settings.format)
        own = self._asked and self._asked not in FORMATS
        self._plugin = plugin_format(self._asked) if self._asked and own else None
        self._readings: dict[FileInfo, _Reading] = {}
        self._noted: set[str] = set()
        self.containers = SourceFiles(location, settings.source_root, settings.media_root, options)
        self.store = self.containers.store
        self.files = self.containers.with_rows(self._fits, settings.out)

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
                return self.trajectory(file, row).task
            return self._task_cell(file, row) or DEFAULT_TASK
        return DEFAULT_TASK

    def trajectory(self, file: FileInfo, row: Row) -> Trajectory:
        """Tidy, and with its task set. Raises `BadRow`."""
        reading, column = self._reading(file), self.settings.task_column
        # Columns are told from some of a JSON file's rows, and another may have more.
        late = [name for name in row if name not in reading.columns and not is_empty(row[name])]
        if late and not self._asked:
            for name in filter(reading.format.telltale, unread_columns(reading.format, late)):
                raise BadRow(
                    f"it has {name}, which the file's first rows and their format have not"
                )
        cells = renamed(row, reading.names, self.settings.columns)
        made = reading.format.convert(cells, reading.context)
        task = self._task_cell(file, row) if column else self._file_task(file) or made.task
        if column and not task:
            raise BadRow(f"{column}, which names the task, is empty", "wrong task")
        pid, row_id = (_label(cells, name) for name in ("pid", "id"))
        made = replace(made, task=task or DEFAULT_TASK, pid=made.pid or pid, id=made.id or row_id)
        return tidy(as_prompt(made) if self.settings.prompts_only else made, reading.context.trim)

    def _reading(self, file: FileInfo) -> _Reading:
        if file not in self._readings:
            settings, name = self.settings, self.store.describe(file.path)
            columns = self.containers.survey(file).columns
            wanted = [(f"--column {new}={path}", path) for new, path in settings.columns]
            wanted += [(f"--task-column {path}", path) for path in [settings.task_column] if path]
            for flag, path in wanted:
                if (top := top_column(path, columns)) not in columns:
                    found = ", ".join(columns[:60])
                    raise DatasetError(f"{flag}: {name} has no column {top}, only {found}")
            row_format = self._plugin or choose_format(
                name, columns, settings.columns, self._asked, settings.prompts_only
            )
            if not self._asked:
                self._note(guess_note(row_format, columns, [path for _, path in wanted]))
            choice = FrameChoice(settings.frames, settings.fps)
            media = Media(*self.containers.media_folder(file), settings.allow_urls, choice)
            claimed = None if settings.task or settings.task_column else folder_task(file.path)
            names, given = spellings(row_format), dict(settings.columns)
            mapped = frozenset(name for name, spelt in names.items() if given.keys() & spelt)
            trim = row_format.trims or settings.layout_version == 1
            self._readings[file] = _Reading(
                row_format,
                names,
                frozenset(columns),
                Context(claimed, media, mapped, settings.prompts_only, trim),
            )
        return self._readings[file]

    def _note(self, note: str) -> None:
        if note and note not in self._noted:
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


def _label(row: Row, column: str) -> str:
    """A row's own id is only a note on its sample, so an odd one does not make the row bad."""
    cell = row.get(column)
    if isinstance(cell, bytes):
        return cell.hex()
    # pandas makes floats of a column of integers that has a gap.
    cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
    return "" if is_empty(cell) else str(cell)
