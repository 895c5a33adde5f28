"""A build as the command line asks for it, with its source, model and OUT opened."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from wds_build.pipeline.draft import Drafter
from wds_build.pipeline.splits import SplitSettings
from wds_build.readers.cells import Row
from wds_build.readers.survey import Block, Survey
from wds_build.rows.source import Source
from wds_build.trajectory import BadRow
from wds_load.format.manifest import SourceFile
from wds_load.format.progress import NoticeCount, SavedSurvey, Unit
from wds_load.storage import FileInfo, Store


class BuildSource(Protocol):
    """What a build reads: files of rows, or the shards of built datasets. Safe on many threads."""

    files: list[FileInfo]
    may_give_codes: bool
    cuts_blocks: bool

    @property
    def concurrency(self) -> int: ...

    @property
    def notices(self) -> list[NoticeCount]: ...

    def size(self, path: str) -> int: ...

    def stamp(self, path: str) -> str: ...

    def survey(self, file: FileInfo) -> Survey: ...

    def saved_surveys(self, units: Sequence[Unit]) -> tuple[SavedSurvey, ...]: ...

    def recall(self, saved: Sequence[SavedSurvey]) -> None: ...

    def check_columns(self) -> None: ...

    def rows(self, file: FileInfo, blocks: Sequence[Block]) -> Iterator[Row | BadRow]: ...

    def task(self, file: FileInfo, row: Row | None = None) -> str | None: ...

    def provenance(self, file: FileInfo, number: int, row: Row | BadRow) -> tuple[str, int]: ...

    def draft(
        self, file: FileInfo, number: int, row: Row, splits: SplitSettings, builder: Drafter
    ) -> Any: ...

    def recorded(self) -> dict[str, Any]: ...

    def left_out(
        self, files: Sequence[SourceFile], built: int, before: Mapping[str, Any]
    ) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Job:
    """One run's build. `recorded` gives the settings that decide the bytes; others may change."""

    source: Source
    out: Store
    drafter: Drafter
    splits: SplitSettings
    shard_size: int = 256_000_000
    limit: int | None = None
    append: bool = False
    skip_bad_rows: bool = False
    strict: bool = False
    expect: dict[str, int] = field(default_factory=dict)
    device: str | None = None
    dtype: str | None = None
    patch_budget: int | None = None
    workers: int | None = None
    #: The report's lines on the template, and on what was compared with the model's own code.
    proof: tuple[str, ...] = ()
    #: The command's, for the processes that it starts. `None` if no command says the same.
    arguments: tuple[str, ...] | None = None
    #: Whether a script has called `build`, and no command was run.
    is_call: bool = False
    ignore: tuple[str, ...] = ()

    @property
    def config(self) -> "Job":
        return self

    @property
    def needs_this_process(self) -> bool:
        in_memory = self.arguments is None or any("memory://" in word for word in self.arguments)
        return in_memory or (self.is_call and self.source.may_give_codes)

    def with_options(self, on_error: str = "", split: str = "", **changes: Any) -> "Job":
        if on_error:
            changes["skip_bad_rows"] = on_error == "skip"
        if split:
            changes["splits"] = dataclasses.replace(self.splits, split=split)
        return dataclasses.replace(self, **changes)

    def recorded(self, dtype: str | None) -> dict[str, Any]:
        settings = dataclasses.asdict(self.drafter.settings) | dataclasses.asdict(self.splits)
        # The plan has these as they came out: as its layout, and its chat template.
        del settings["layout"], settings["template"], settings["template_options"]
        del settings["split_rule"]
        # Naming the default cap is no change.
        settings["max_long_edge"] = self.drafter.settings.cap
        own = {"shard_size": self.shard_size, "limit": self.limit, "dtype": dtype}
        return settings | own | self.source.recorded()
