"""SOURCE, opened: its files, their rows, and each row as a trajectory and a sample's draft."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from wds_build.config import BuildConfig
from wds_build.media.cells import LATER_FRAMES, MediaLoader, NamedFiles, with_all_pages
from wds_build.media.video import FrameChoice
from wds_build.notices import Notice, is_ignored, unused_column
from wds_build.pipeline.answers import TEXT_ENDS
from wds_build.pipeline.identity import (
    DEFAULT_TASK,
    Receipt,
    folder_task,
    identify,
    row_hash,
    serialise_row,
)
from wds_build.pipeline.sample_builder import DraftSample, SampleBuilder
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.cells import FileRow, Row, as_text, is_empty
from wds_build.readers.copies import content_hash
from wds_build.readers.file_reader import FileReader, Scan
from wds_build.readers.id_file import IdReader
from wds_build.readers.source_files import ListedFiles
from wds_build.rows.chat.conversation import CHAT
from wds_build.rows.columns import (
    Columns,
    RowContext,
    RowFormat,
    cell_at,
    is_media_column,
    top_column,
    with_class_names,
)
from wds_build.rows.formats import FORMATS, KnownSet, choose_format, known_set
from wds_build.rows.kept_columns import Joined, infer_type, sample_id_text, storable_columns
from wds_build.rows.normalise import as_prompt, normalise
from wds_build.rows.plugin import FormatFailure, plugin_format
from wds_build.rows.row_splits import SourceSplits, is_split_column
from wds_build.rows.tracking import use_all
from wds_build.rows.unused import check_texts, check_unused, likely_mistakes
from wds_build.trajectory import BadRow, RejectKind, Trajectory
from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.format.manifest import SourceFile
from wds_load.format.progress import Block, NoticeCount, SavedScan, Unit
from wds_load.layout.assemble import Layout, render_chat
from wds_load.layout.turns import Chat, LayoutError, ToolCall, Turn, changed
from wds_load.storage import FileInfo


class RowSource:
    """The rows at a location, or those of one reader, behind the interface `BuildSource`.

    Paths are relative to the source root. With `follows_plan`, another process has chosen the files
    to build, so they are not compared or doubted again.
    """

    cuts_blocks = True

    def __init__(
        self, location: str | FileReader, settings: BuildConfig, follows_plan: bool = False
    ) -> None:
        self.settings = settings
        self._plugin = None
        if settings.format and settings.format_name not in FORMATS:
            self._plugin = plugin_format(settings.format)
        self.may_give_codes = self._plugin is not None
        self.joined = Joined(settings.join, settings.join_on)
        self._calls_as_text = False
        self._frame_choice = FrameChoice(settings.frames, settings.fps)
        self._converters: dict[FileReader, RowConverter] = {}
        self._listed = None
        if isinstance(location, FileReader):
            self._splits = SourceSplits(None, settings)
            readers = [location]
        else:
            self._listed = ListedFiles(location, self._fits_a_format, settings)
            self._splits = SourceSplits(self._listed, settings)
            if not (follows_plan or settings.verify or settings.repair):
                self._listed.refuse_unread()
            # Files of ids cannot be read before `use_tokenizer`.
            if not follows_plan and not isinstance(self._listed.readers[0], IdReader):
                self._listed.drop_copies(self._contents, self._splits.is_named)
            readers = self._listed.readers
        if not (follows_plan or settings.verify or settings.repair):
            self._splits.refuse_doubts(readers)
        self._readers = {reader.path: reader for reader in readers}
        self.files = [reader.file for reader in readers]
        self.concurrency = readers[0].store.concurrency

    # Its files

    def scan(self, file: FileInfo) -> Scan:
        """Raises `DatasetError` if the file is unreadable, or in no known format."""
        reader = self._reader(file.path)
        scan = reader.scan
        try:
            if scan.rows and scan.columns:
                self._converter(reader)
        except DatasetError as error:
            if file.path.lower().endswith(".txt") and not self.settings.format:
                raise DatasetError(f"{error}\nIf it is a document, add --format text.") from None
            if len(self.files) == 1 or isinstance(error, StoreError):
                raise
            remedy = f"If it holds no rows, leave it out with --skip-file {shlex.quote(file.path)}"
            raise DatasetError(f"{error}\n{remedy}") from None
        return scan

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        return self._reader(file.path).rows(blocks)

    def size(self, path: str) -> int:
        return self._reader(path).size()

    def etag(self, path: str) -> str:
        return self._reader(path).etag()

    def _reader(self, path: str) -> FileReader:
        if path not in self._readers:
            raise MissingFileError(f"{path} is no longer in SOURCE")
        return self._readers[path]

    # The build as a whole

    @property
    def notices(self) -> list[NoticeCount]:
        return self._listed.notices if self._listed else []

    def saved_scans(self, units: Sequence[Unit]) -> tuple[SavedScan, ...]:
        starts: dict[str, list[int]] = {}
        for unit in units:
            starts.setdefault(unit.file, []).append(unit.start)
        scans = (self._reader(path).saved_scan(starts[path]) for path in sorted(starts))
        return tuple(filter(None, scans))

    def recall(self, saved: Sequence[SavedScan]) -> None:
        by_path = {scan.path: scan for scan in saved}
        for path, reader in self._readers.items():
            reader.recalled = by_path.get(path)

    def recorded(self) -> dict[str, Any]:
        """What the source adds to the stored settings: the hashes of the files of `--join`."""
        return {"join": self.joined.digests or None}

    def check_columns(self) -> None:
        """Refuse a `--join` by places, and a `--keep-column` that none of the files has."""
        for joined in self.joined.new_with_plain_ids(self.settings):
            if any(map(self._has_ids_of_places, self.files)):
                joined.refuse_plain_ids()
        for path in self.settings.keep_columns:
            of_each_file = (self.scan(file).columns for file in self.files)
            if not any(top_column(path, columns) in columns for columns in of_each_file):
                found = ", ".join(self.scan(self.files[0]).columns[:60])
                raise DatasetError(f"--keep-column {path}: SOURCE has no such column, only {found}")

    def _has_ids_of_places(self, file: FileInfo) -> bool:
        """Rows from memory are named for their hash, and a user's format may give its own ids."""
        if self._listed is None or self._plugin is None:
            return self._listed is not None
        for row in self._reader(file.path).all_rows():
            with suppress(BadRow):
                if not isinstance(row, BadRow):
                    return not self.trajectory(file, row).sample_id
        return False

    def left_out(
        self, files: Sequence[SourceFile], built: int, before: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The whole files that are held out. No filter drops rows, so `left_out` stays as it is."""
        readers = (self._reader(file.path) for file in files)
        by_name = self._splits.count_held_out(readers, before.get("split_by_name", {}))
        return {"split_by_name": by_name} | {
            key: before[key] for key in before if key == "left_out"
        }

    def for_layout(self, layout: Layout) -> "RowSource":
        """Itself, set to that model's choice of frames, its template's calls and its tokenizer."""
        if video := layout.template.video:
            self._frame_choice = replace(self._frame_choice, chooser=video.choose_frames)
        try:
            render_chat(Chat([Turn("user", ["Hi"]), Turn("assistant", [ToolCall("f")])]), layout)
        except LayoutError:
            self._calls_as_text = True
        vocabulary = layout.vocabulary
        text_ends = [vocabulary.added[token] for token in TEXT_ENDS if token in vocabulary.added]
        self.use_tokenizer(vocabulary.size, vocabulary.eos_id, *text_ends)
        self._converters.clear()
        return self

    def use_tokenizer(self, size: int, *ends: int) -> None:
        """Files of ids are read by the vocabulary's size, its end token and any like it."""
        for reader in self._readers.values():
            if isinstance(reader, IdReader):
                reader.use(size, ends, self.settings.id_type, self.settings.document_end)

    # One row

    def draft(
        self, file: FileInfo, number: int, row: Row, splits: SplitSettings, builder: SampleBuilder
    ) -> DraftSample:
        """The file's row `number`, given its id and split. Raises `BadRow`."""
        with NamedFiles() as named:
            trajectory, notices = self.read(file, row)
        if splits.split:  # a repair tries other values than the source was opened with
            trajectory = replace(trajectory, split=splits.split)
        origin = identify(file.path, number, row, trajectory, splits)
        receipt = Receipt(number, origin.row_hash, named.digest)
        if receipt.files:
            origin = replace(origin, row_hash=receipt.whole)
        columns, join_notices = self.joined.add_to(trajectory.columns, origin)
        return builder.draft(
            trajectory,
            origin,
            notices=(*notices, *join_notices),
            columns=columns,
            receipt=receipt,
        )

    def read(self, file: FileInfo, row: Row) -> tuple[Trajectory, list[Notice]]:
        """The row's trajectory, with its split, and its notices. Raises `BadRow`."""
        reader = self._reader(file.path)
        trajectory, notices = self._converter(reader).convert_and_review(row)
        if LATER_FRAMES not in self.settings.ignore:
            trajectory = with_all_pages(trajectory)
        return changed(trajectory, split=self._splits.of_row(reader, row, trajectory)), notices

    def trajectory(self, file: FileInfo, row: Row) -> Trajectory:
        """The row's trajectory, even if `read` would refuse an unused field. Raises `BadRow`."""
        return self._converter(self._reader(file.path)).convert(row)[0]

    def receipt(self, file: FileInfo, number: int, row: Row | BadRow) -> Receipt:
        """The hashes of a row and of the files that it names, which are read for this."""
        with NamedFiles() as named, suppress(BadRow):
            if not isinstance(row, BadRow):
                self.trajectory(file, row)
        return Receipt(number, row_hash(row), named.digest)

    def provenance(self, file: FileInfo, number: int, row: Row | BadRow) -> tuple[str, int]:
        """The file and the row that messages and the list of rejects name."""
        return file.path, number

    def task(self, file: FileInfo, row: Row | None = None) -> str | None:
        """A row's task, even a bad row's. With no row: that of all the file's rows, if known."""
        of_file = self._task_of_file(file)
        if of_file or row is None:
            return of_file
        with suppress(BadRow):
            if not self._plugin or self.settings.task_column:
                return _task_cell(row, self.settings) or DEFAULT_TASK
            try:
                return self.trajectory(file, row).task
            except FormatFailure as error:
                raise DatasetError(f"in a row of {file.path}: {error}") from error
        return DEFAULT_TASK

    def _task_of_file(self, file: FileInfo) -> str | None:
        """The task of all the file's rows, or `None` if each row may name its own."""
        if self.settings.task_column:
            return None
        if task := self.settings.task or folder_task(file.path):
            return task
        if self._plugin:
            return None
        reader = self._reader(file.path)
        has_rows = reader.scan.rows and reader.scan.columns
        reads_task = has_rows and "task" in self._converter(reader).format.spellings
        return None if reads_task else DEFAULT_TASK

    def _converter(self, reader: FileReader) -> "RowConverter":
        if reader not in self._converters:
            is_test = self._splits.of_file(reader).split == "test"
            self._converters[reader] = RowConverter(
                reader,
                self.settings,
                self._plugin,
                self._frame_choice,
                self._calls_as_text,
                is_test,
            )
        return self._converters[reader]

    def _contents(self, reader: FileReader) -> Iterator[tuple[int, str]]:
        """A hash of what each sound row teaches, in whatever form it is written, and its split."""
        for row in reader.all_rows() if self._fits_a_format(reader) else ():
            if isinstance(row, BadRow):
                continue
            if self._plugin:
                # A user's function may be slow or keep state, so it sees each row only once.
                split = self._splits.of_file(reader).split or "train"
                yield hash((reader.media_folder, serialise_row(row))), split
                continue
            with suppress(BadRow):
                trajectory = self._converter(reader).convert(row)[0]
                yield content_hash(trajectory), self._splits.of_row(reader, row, trajectory)

    def _fits_a_format(self, reader: FileReader) -> bool:
        try:
            RowConverter(reader, self.settings, self._plugin, self._frame_choice)
        except StoreError:
            raise
        except DatasetError:
            return False
        return True


class RowConverter:
    """Converts one file's rows by its format. Safe to use from many threads.

    Raises `DatasetError` if the file fits no row format, or lacks a column that a flag names.
    """

    def __init__(
        self,
        file: FileReader,
        settings: BuildConfig,
        plugin: RowFormat | None,
        frame_choice: FrameChoice,
        calls_as_text: bool = False,
        is_test: bool = False,
    ) -> None:
        columns = file.scan.columns
        mapping = dict(settings.columns)
        _check_named_columns(file, settings)
        self._settings = settings
        self._has_media = any(map(is_media_column, (*columns, *mapping)))
        #: Columns that flags and splits use, though the format may not.
        self._flag_columns = list(filter(None, (settings.task_column, settings.group_by)))
        self._flag_columns += filter(is_split_column, columns)
        self._known = KnownSet(()) if plugin else known_set(columns, file.name)
        if plugin:
            self.format = plugin
            self._class_names = {}  # a user's function may count on the numbers
        else:
            asked = settings.format_name
            if asked in (None, "chat"):
                present = CHAT.match([*columns, *mapping])
                reads = self._known.reads.items()
                mapping |= {name: path for name, path in reads if not present[name]}
            ignored = [*filter(self._may_go_unread, columns), *self._known.notes]
            ignored += filter(is_split_column, columns)
            name = choose_format(file.name, columns, mapping, asked, settings.prompts_only, ignored)
            self.format = FORMATS[name]
            self._class_names = dict(file.scan.class_names)
            # A task stays a number, since sample ids depend on it.
            self._class_names.pop(mapping.get("task", "task"), None)
        unread = settings.unread if self.format is CHAT else ()
        # A format that is named may read what the guessed one takes for a note.
        notes = self._known.notes if settings.format_name in (None, "chat") else ()
        self._notes = {*self.format.redundant, *self._known.notes}
        self._context = RowContext(
            self.format,
            mapping,
            {*unread, *notes},
            file,
            MediaLoader(file.media, file.media_folder, settings.allow_urls, frame_choice),
            folder_task=None if settings.task or settings.task_column else folder_task(file.path),
            prompts_only=settings.prompts_only,
            generate_images=settings.generate_images,
            counts_from_0=self._known.counts_from_0,
            calls_as_text=calls_as_text,
            is_test=is_test,
        )

    def convert_and_review(self, row: Row) -> tuple[Trajectory, list[Notice]]:
        """The trajectory, and the row's notices but for those that `--ignore` names."""
        try:
            trajectory, columns = self.convert(row)
        except BadRow as error:
            if isinstance(row, FileRow) and row.origin not in str(error):
                raise BadRow(f"{row.origin}: {error}", error.kind, error.detail) from None
            raise
        for column in self._flag_columns:
            use_all(cell_at(columns.tracked, column))
        ignore = self._settings.ignore
        unused = [
            (path, value)
            for path, value in columns.unused_fields()
            if path[0] not in self._notes
            and ".".join(path) not in self._notes
            and not is_ignored(unused_column(".".join(path)).kind, ignore)
        ]
        if not self.format.is_users:
            check_unused(unused, row, columns, trajectory)
        if self.format.has_markers:
            check_texts(trajectory, self._has_media, ignore)
        mistakes = likely_mistakes(trajectory)
        notices = [notice for notice in mistakes if not is_ignored(notice.kind, ignore)]
        notices += [unused_column(".".join(path)) for path, _ in unused]
        return trajectory, notices

    def convert(self, row: Row) -> tuple[Trajectory, Columns]:
        """The normalised trajectory, with its task and ids, and the record of what it used."""
        settings = self._settings
        columns = Columns(with_class_names(row, self._class_names), self._context)
        trajectory = self.format.convert(columns)
        task = self._task_of(row, trajectory)
        sample_id = sample_id_text(trajectory.sample_id)
        trajectory = changed(
            trajectory,
            task=task,
            pid=trajectory.pid or _id_cell(columns, "pid"),
            id=trajectory.id or sample_id or _id_cell(columns, "id"),
            sample_id=sample_id,
            columns=self._kept_columns(columns) | storable_columns(trajectory.columns),
        )
        if settings.prompts_only:
            trajectory = as_prompt(trajectory)
        return normalise(trajectory, self.format.trims), columns

    def _may_go_unread(self, column: str) -> bool:
        """Whether `--keep-column` or `--ignore` accounts for a column that no format reads."""
        is_kept = column in self._settings.keep_columns
        return is_kept or is_ignored(unused_column(column).kind, self._settings.ignore)

    def _task_of(self, row: Row, trajectory: Trajectory) -> str:
        settings = self._settings
        if not settings.task_column:
            return settings.task or self._context.folder_task or trajectory.task or DEFAULT_TASK
        task = _task_cell(row, settings)
        if not task:
            cause = f"{settings.task_column}, which names the task, is empty"
            raise BadRow(cause, RejectKind.WRONG_TASK)
        return task

    def _kept_columns(self, columns: Columns) -> dict[str, Any]:
        kept = {}
        for path in self._settings.keep_columns:
            cell = use_all(cell_at(columns.tracked, path))
            kept[path] = cell if self._context.file.is_typed else infer_type(cell)
        return storable_columns(kept)


def _check_named_columns(file: FileReader, settings: BuildConfig) -> None:
    columns = file.scan.columns
    flags = [(f"--column {name}={path}", path) for name, path in settings.columns]
    if settings.task_column:
        flags.append((f"--task-column {settings.task_column}", settings.task_column))
    for flag, path in flags:
        column = top_column(path, columns)
        if column not in columns:
            found = ", ".join(columns[:60])
            raise DatasetError(f"{flag}: {file.name} has no column {column}, only {found}")


def _task_cell(row: Row, settings: BuildConfig) -> str:
    """The task that the row itself names. Empty if it names none."""
    column = settings.task_column or dict(settings.columns).get("task", "task")
    return as_text(cell_at(row, column), column).strip().encode(errors="replace").decode()


def _id_cell(row: Columns, column: str) -> str:
    """A row's own `id` or `pid` as text. It is only a note, so an odd one makes no bad row."""
    cell = use_all(row.get(column))
    if isinstance(cell, bytes):
        return cell.hex()
    # pandas makes floats of a column of integers that has a gap.
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return "" if is_empty(cell) else str(cell)
