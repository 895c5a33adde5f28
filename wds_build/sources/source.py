"""SOURCE, opened: its files, their rows, and each row as a trajectory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wds_build.identity import folder_task
from wds_build.sources import parquet
from wds_build.sources.cells import image_cell
from wds_build.sources.rows import Block, Context, Row, RowFormat, Survey
from wds_build.sources.settings import SourceSettings
from wds_build.sources.thinkmorph import THINKMORPH
from wds_build.sources.zebra import ZEBRA_COT
from wds_build.tidy import tidy
from wds_build.trajectory import BadRow, Trajectory
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, open_store

FORMATS = {"thinkmorph": THINKMORPH, "zebra-cot": ZEBRA_COT}


class Source:
    """Safe to use from many threads. Paths are relative to the source root."""

    def __init__(self, location: str, settings: SourceSettings) -> None:
        self.settings = settings
        path = Path(location)
        self.store = open_store(path if path.is_dir() else path.parent)
        listed = self.store.list() if path.is_dir() else [FileInfo(path.name, path.stat().st_size)]
        self.files = [file for file in listed if file.path.endswith(".parquet")]
        self._surveys: dict[FileInfo, Survey] = {}

    def survey(self, file: FileInfo) -> Survey:
        """Raises `DatasetError` for a file that is unreadable or in no known format."""
        if file not in self._surveys:
            self._surveys[file] = parquet.survey(self.store, file)
            self._format(file)
        return self._surveys[file]

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""
        return parquet.read_rows(self.store, file, blocks)

    def task(self, file: FileInfo, row: Row | None = None) -> str | None:
        """A row's task, even a bad row's. With no row: that of all the file's rows, if known."""
        known = self.settings.task or folder_task(file.path)
        if known or row is None:
            return known
        own = row.get("task") if self._format(file) is THINKMORPH else None
        return str(own or "").strip() or "default"

    def trajectory(self, file: FileInfo, row: Row) -> Trajectory:
        """Tidy, and with its task set. Raises `BadRow`."""
        context = Context(folder_task(file.path), image_cell)
        return replace(tidy(self._format(file).convert(row, context)), task=self.task(file, row))

    def _format(self, file: FileInfo) -> RowFormat:
        columns = set(self.survey(file).columns)
        for row_format in FORMATS.values():
            if columns.issuperset(row_format.columns):
                return row_format
        raise DatasetError(f"{file.path} is in no known row format")
