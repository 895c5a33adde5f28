"""A `Job`: a config with its source, model and OUT opened. And what OUT already holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from wds_build.config import BuildConfig
from wds_build.model import Model
from wds_build.pipeline.identity import Receipt
from wds_build.pipeline.sample_builder import PendingSample, RenderedSample, SampleBuilder
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.cells import Row
from wds_build.readers.file_reader import Scan
from wds_build.rewrite.inputs import InputDataset
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError, MissingFileError
from wds_load.format.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    FileRef,
    Manifest,
    Recipe,
    SourceFile,
)
from wds_load.format.progress import Block, NoticeCount, SavedScan, Unit
from wds_load.index.build_files import read_plan
from wds_load.index.dataset_files import decode_manifest
from wds_load.layout.settings import LAYOUT_VERSION, LayoutSettings
from wds_load.storage import FileInfo, Store


class BuildSource(Protocol):
    """What a build reads: a `RowSource` for rows, or a `DatasetSource` for built datasets.

    `run/units.py` cuts the blocks that `scan` gives into units, and reads a unit by `rows`. All
    methods are safe on many threads.
    """

    files: list[FileInfo]
    #: Whether images may come as codes, so that the encoder may never be needed.
    may_give_codes: bool
    #: Whether a large block is worth cutting into several units.
    cuts_blocks: bool

    @property
    def concurrency(self) -> int:
        """How many files are worth asking about at once."""

    @property
    def notices(self) -> list[NoticeCount]:
        """Those about the source as a whole, such as files that were passed over."""

    def size(self, path: str) -> int:
        """A file's size now."""

    def etag(self, path: str) -> str:
        """A text that changes when the file is written. Empty if its store has none."""

    def scan(self, file: FileInfo) -> Scan:
        """A file's columns, blocks of rows and fingerprint."""

    def saved_scans(self, units: Sequence[Unit]) -> tuple[SavedScan, ...]:
        """What the plan should keep, so that resuming need not read each file again."""

    def recall(self, saved: Sequence[SavedScan]) -> None:
        """Take over what a plan has kept."""

    def check_columns(self) -> None:
        """Refuse an option that names a column which no file has."""

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]:
        """One item for each row of those neighbouring blocks: the row, or why it is unreadable."""

    def task(self, file: FileInfo, row: Row | None = None) -> str | None:
        """A row's task. With no row: that of all the file's rows, if it is known."""

    def receipt(self, file: FileInfo, number: int, row: Row | BadRow) -> Receipt:
        """The hashes of a row and of the files that it names, as `draft` gives them."""

    def provenance(self, file: FileInfo, number: int, row: Row | BadRow) -> tuple[str, int]:
        """The file and the row that messages and the list of rejects name."""

    def draft(
        self, file: FileInfo, number: int, row: Row, splits: SplitSettings, builder: SampleBuilder
    ) -> RenderedSample | PendingSample:
        """The row as text for the tokenizer, or as a sample that needs none. Raises `BadRow`."""

    def recorded(self) -> dict[str, Any]:
        """The entries of the stored settings that the source adds to the config's, or replaces."""

    def left_out(
        self, files: Sequence[SourceFile], built: int, before: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The statistics' `left_out` entry, if any, once `built` rows of `files` are built.

        `before` are the statistics of the dataset that is appended to.
        """


@dataclass(frozen=True)
class Job:
    """One run of a build. `config` has what it takes over from OUT, or inherits in a rewrite."""

    config: BuildConfig
    source: BuildSource
    model: Model
    out: Store
    #: The built datasets that SOURCE names. Empty if it names rows.
    inputs: Sequence[InputDataset] = ()
    #: The report's lines on the template, and on what was compared with the model's own code.
    parity: tuple[str, ...] = ()
    #: Whether a script has called `build`, and no command was run.
    is_call: bool = False

    @cached_property
    def builder(self) -> SampleBuilder:
        return SampleBuilder(self.model)

    @property
    def needs_this_process(self) -> bool:
        """Whether a child would miss data in memory, or state that a script set in its format."""
        in_memory = not self.config.is_portable or "memory://" in self.config.to_json()
        return in_memory or (self.is_call and self.source.may_give_codes)

    def with_options(self, **changes: Any) -> "Job":
        """The job with other values for options that the model and the source do not depend on."""
        return replace(self, config=replace(self.config, **changes))

    def stored_settings(self, dtype: str | None) -> dict[str, Any]:
        """The `settings` of the plan and the manifest, for an encoder that runs in `dtype`."""
        return self.model.settings.stored_settings() | {"dtype": dtype} | self.source.recorded()


@dataclass(frozen=True)
class BaseDataset:
    """OUT's `dataset.json` as it was read. Both fields are `None` where there was none."""

    data: bytes | None
    manifest: Manifest | None

    @classmethod
    def read(cls, store: Store) -> "BaseDataset":
        try:
            data = store.read(MANIFEST_NAME, MAX_MANIFEST_BYTES)
        except MissingFileError:
            return cls(None, None)
        try:
            return cls(data, decode_manifest(store, data))
        except DatasetError as error:
            raise DatasetError(f"{store.url} is not empty, and {error}") from None

    def is_replaced(self, store: Store) -> bool:
        """Whether another worker has written a manifest since. One with more sources is longer."""
        try:
            return store.size(MANIFEST_NAME) != len(self.data or b"")
        except MissingFileError:
            return False


@dataclass(frozen=True)
class ExistingBuild:
    """The dataset or unfinished build in OUT, which a run continues. Empty if OUT holds neither."""

    recipe: Recipe | None = None
    #: The text of its `tokenizer.json`, unless that is lost.
    tokenizer: str | None = None

    @classmethod
    def read(cls, out: Store) -> "ExistingBuild":
        # In this order: a plan is removed only after the manifest is written.
        plan = read_plan(out, 0)
        if plan and is_outdated(plan):
            plan = None  # it will be replaced
        recipe = BaseDataset.read(out).manifest or plan
        return cls(recipe, stored_tokenizer(out, recipe.tokenizer.file)) if recipe else cls()


def is_outdated(recipe: Recipe) -> bool:
    """Whether an earlier release began that dataset or build, under rules that have changed."""
    return LayoutSettings.of(recipe).version < LAYOUT_VERSION


def stored_tokenizer(out: Store, file: FileRef) -> str | None:
    """The text of OUT's `tokenizer.json`, or `None` if it is missing or damaged."""
    with suppress(MissingFileError):
        data = out.read(file.path)
        if FileRef.of(file.path, data) == file:
            return data.decode()
    return None
