"""One file's rows to trajectories: choosing its row format, and converting each row by it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wds_build.media.locating import Media
from wds_build.media.video import FrameChoice
from wds_build.notices import Notice, is_ignored, unused_column
from wds_build.pipeline.identity import DEFAULT_TASK, folder_task
from wds_build.pipeline.split_names import SPLIT_NAMES, named_split
from wds_build.readers.cells import FileRow, Row, as_text, is_empty
from wds_build.readers.protocol import Containers
from wds_build.readers.table import CSV, container_of
from wds_build.rows.chat.conversation import CHAT
from wds_build.rows.columns import Columns, cell_at, top_column, with_class_names
from wds_build.rows.doubts import doubts
from wds_build.rows.formats import (
    choose_format,
    guess_note,
    unread_columns,
)
from wds_build.rows.kept import checked_columns, id_text, typed_text
from wds_build.rows.leftovers import Leftover, judge
from wds_build.rows.row_format import RowContext, RowFormat, spellings
from wds_build.rows.source_settings import SourceSettings
from wds_build.rows.tidy import as_prompt, tidy
from wds_build.rows.tracking import whole
from wds_build.trajectory import BadRow, Image, Trajectory, images_of
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo

# Containers that give every struct of a column the same keys, with nulls for those it lacks.
_PADDING = ("parquet", "arrow")
_SPLIT_FOLDER = Notice(
    "rows from a held-out folder that are not held out",
    "only the data file's own path names a split: give each split a file or tar of its own, "
    "such as test.tar or test/metadata.csv, or accept this with --split train",
)


@dataclass(frozen=True)
class FileReader:
    """Converts the rows of one file. Safe to use from many threads."""

    path: str
    settings: SourceSettings
    format: RowFormat
    #: Each column that the format reads, and its spellings in the order in which they are tried.
    names: dict[str, tuple[str, ...]]
    #: The columns that the file's survey found.
    columns: frozenset[str]
    class_names: dict[str, tuple[str, ...]]
    #: Whether a null in a struct may only stand for a key that the struct lacks.
    padded: bool
    context: RowContext
    #: The warning that a guessed format leaves columns unread. Empty if there is none.
    note: str

    def read(self, row: Row) -> tuple[Trajectory, list[Notice]]:
        """The row's trajectory, and its notices. Raises `BadRow`, for a vital unused value too."""
        try:
            made, cells = self.convert(row)
        except BadRow as error:
            if isinstance(row, FileRow) and row.origin not in str(error):
                raise BadRow(f"{row.origin}: {error}", error.kind, error.detail) from None
            raise
        settings = self.settings
        for column in filter(None, (settings.task_column, settings.group_by)):
            whole(cell_at(cells.tracked, column))
        notices = [*doubts(made)]
        if not settings.split and _in_held_out_folder(row, made) and not named_split(self.path):
            notices.append(_SPLIT_FOLDER)
        notices = [notice for notice in notices if not is_ignored(notice.kind, settings.ignore)]
        for path, value in cells.unused():
            if path[0] not in self.format.spare:
                left = Leftover(path, value, row, made, accepted=bool(settings.format))
                notices += judge(left, settings.ignore, self.format.guarded)
        return made, notices

    def convert(self, row: Row) -> tuple[Trajectory, Columns]:
        """The row as a tidy trajectory with its task set, and the record of the cells it used."""
        settings = self.settings
        if not settings.format:
            self._check_new_columns(row)
        named = with_class_names(row, self.class_names)
        cells = Columns(named, self.padded, self.names, dict(settings.columns))
        made = self.format.convert(cells, self.context)
        if not settings.task_column:
            task = settings.task or self.context.folder_task or made.task
        elif not (task := task_cell(row, settings)):
            raise BadRow(f"{settings.task_column}, which names the task, is empty", "wrong task")
        given = id_text(made.sample_id)
        pid, row_id = made.pid or _label(cells, "pid"), made.id or given or _label(cells, "id")
        kept = {name: whole(cell_at(cells.tracked, name)) for name in settings.keep_columns}
        if not self.context.typed:
            kept = {name: typed_text(cell) for name, cell in kept.items()}
        columns = checked_columns(kept) | checked_columns(made.columns)
        made = replace(
            made, task=task or DEFAULT_TASK, pid=pid, id=row_id, sample_id=given, columns=columns
        )
        made = as_prompt(made) if settings.prompts_only else made
        return tidy(made, self.context.trim), cells

    def _check_new_columns(self, row: Row) -> None:
        """Refuse a row whose columns would have changed the guess of its JSON file's format."""
        late = [name for name in row if name not in self.columns and not is_empty(row[name])]
        late = [name for name in late if not _may_go_unread(name, self.settings)]
        unread = unread_columns(self.format, late) if late else ()
        for name in filter(self.format.telltale, unread):
            raise BadRow(f"it has {name}, which the file's first rows and their format have not")


def open_reader(
    containers: Containers,
    file: FileInfo,
    settings: SourceSettings,
    plugin: RowFormat | None,
    frames: FrameChoice,
) -> FileReader:
    """Raises `DatasetError` if the file fits no row format, or lacks a column that a flag names."""
    survey, shown = containers.survey(file), containers.store.describe(file.path)
    row_format, note = _format_of(shown, survey.columns, settings, plugin)
    given = dict(settings.columns)
    unread = {*settings.unread} - given.keys() if row_format is CHAT else set()
    names = {
        name: tuple(each for each in spelt if each not in unread)
        for name, spelt in spellings(row_format).items()
    }
    context = RowContext(
        folder_task=None if settings.task or settings.task_column else folder_task(file.path),
        media=Media(*containers.media_folder(file), settings.allow_urls, frames),
        mapped=frozenset(name for name, spelt in names.items() if given.keys() & spelt),
        prompts_only=settings.prompts_only,
        trim=row_format.trims or settings.layout_version == 1,
        generate_images=settings.generate_images,
        typed=container_of(file.path) is not CSV,
    )
    # A user's function may count on the numbers, and sample ids depend on the task.
    classes = {k: v for k, v in survey.class_names.items() if k != given.get("task", "task")}
    return FileReader(
        path=file.path,
        settings=settings,
        format=row_format,
        names=names,
        columns=frozenset(survey.columns),
        class_names={} if plugin else classes,
        padded=survey.container.startswith(_PADDING),
        context=context,
        note=note,
    )


def task_cell(row: Row, settings: SourceSettings) -> str:
    """The task that the row itself names. Empty if it names none."""
    column = settings.task_column or dict(settings.columns).get("task", "task")
    return as_text(cell_at(row, column), column).strip().encode(errors="replace").decode()


def _format_of(
    shown: str, columns: Sequence[str], settings: SourceSettings, plugin: RowFormat | None
) -> tuple[RowFormat, str]:
    """The row format of a file with those columns and, if it is a guess, any warning about it."""
    wanted = [(f"--column {new}={path}", path) for new, path in settings.columns]
    wanted += [(f"--task-column {path}", path) for path in [settings.task_column] if path]
    for flag, path in wanted:
        if (top := top_column(path, columns)) not in columns:
            found = ", ".join(columns[:60])
            raise DatasetError(f"{flag}: {shown} has no column {top}, only {found}")
    if plugin:
        return plugin, ""
    asked = settings.format_name
    ignored = [
        *(name for name in columns if _may_go_unread(name, settings)),
        *settings.keep_columns,
    ]
    row_format = choose_format(
        shown, columns, settings.columns, asked, settings.prompts_only, ignored
    )
    used = [*(path for _, path in wanted), *ignored, *filter(None, [settings.group_by])]
    return row_format, "" if asked else guess_note(row_format, columns, used)


def _may_go_unread(column: str, settings: SourceSettings) -> bool:
    """Whether `--keep-column` or `--ignore` accounts for a column that no format reads."""
    kept = column in settings.keep_columns
    return kept or is_ignored(unused_column(column).kind, settings.ignore)


def _in_held_out_folder(row: Row, made: Trajectory) -> bool:
    paths = [image.name for image, _ in images_of(made.turns) if isinstance(image, Image)]
    paths += [row.origin] if isinstance(row, FileRow) else []
    inside = (path.lower() for path in paths if not path.startswith("/") and "://" not in path)
    folders = (folder for path in inside for folder in path.split("/")[:-1])
    return any(SPLIT_NAMES.get(folder, "train") != "train" for folder in folders)


def _label(row: Row, column: str) -> str:
    """A row's own `id` or `pid` as text.

    It is only a note, so an odd one does not make the row bad.
    """
    cell = whole(row.get(column))
    if isinstance(cell, bytes):
        return cell.hex()
    # pandas makes floats of a column of integers that has a gap.
    cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
    return "" if is_empty(cell) else str(cell)
