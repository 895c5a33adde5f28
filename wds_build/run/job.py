"""A build as the command line asks for it, with its source, model and OUT opened."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from wds_build.pipeline.draft import Drafter
from wds_build.pipeline.identity import SplitSettings
from wds_build.rows.source import Source
from wds_load.storage import Store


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

    def recorded(self, dtype: str | None) -> dict[str, Any]:
        settings = dataclasses.asdict(self.drafter.settings) | dataclasses.asdict(self.splits)
        # The plan has these as they came out: as its layout, and its chat template.
        del settings["layout"], settings["template"], settings["template_options"]
        del settings["layout_version"]
        # Naming the default cap is no change.
        settings["max_long_edge"] = self.drafter.settings.cap
        own = {"shard_size": self.shard_size, "limit": self.limit, "dtype": dtype}
        return settings | own | self.source.recorded()
