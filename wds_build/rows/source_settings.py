"""The settings that say how rows are found and read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wds_build.config import Conventions
from wds_build.plugins import name_of
from wds_build.rows.chat.conversation import OPTIONAL_COLUMNS
from wds_build.rows.formats import FORMATS, format_name
from wds_build.rows.plugin import code_digest
from wds_load.layout.settings import LAYOUT_VERSION

_NEVER_USED = ("label", "kto_tag", "audio", "audios")


@dataclass(frozen=True)
class SourceSettings:
    """`columns` pairs the name that a format expects with the row's own, which may be nested."""

    format: str | Callable[..., Any] | None = None
    columns: tuple[tuple[str, str], ...] = ()
    source_root: str | None = None
    task: str | None = None
    task_column: str | None = None
    media_root: str | None = None
    allow_urls: bool = False
    frames: int | None = None
    fps: float | None = None
    prompts_only: bool = False
    generate_images: bool = False
    keep_columns: tuple[str, ...] = ()
    #: Parquet files of further columns, by sample id.
    join: tuple[str, ...] = ()
    #: Columns and kinds of notice. Only those that are `unread` change a sample.
    ignore: tuple[str, ...] = ()
    #: The column of `--group-by`, which no format reads and which is used all the same.
    group_by: str | None = None
    #: The build's OUT, which is no part of SOURCE even if it lies inside.
    out: str | None = None
    #: The layout version of the build that this one continues. Version 1 trims every text.
    layout_version: int = LAYOUT_VERSION
    #: The split of every file, under which no folder's name is a notice.
    split: str | None = None

    @property
    def conventions(self) -> Conventions:
        return Conventions(trim_texts=self.layout_version == 1)

    @property
    def format_name(self) -> str | None:
        """A key of `FORMATS` or a user's `module:function`. `None` if the format is guessed."""
        return format_name(name_of(self.format)) if self.format else None

    @property
    def unread(self) -> list[str]:
        """The optional columns of a chat that `--ignore` names in full. A `*` drops none."""
        return sorted(OPTIONAL_COLUMNS.intersection(self.ignore))

    def recorded(self) -> dict[str, Any]:
        """The settings that decide a sample's bytes, without paths of this machine."""
        name = self.format and format_name(name_of(self.format))
        return {
            "format": name,
            "format_code": code_digest(self.format)
            if self.format and name not in FORMATS
            else None,
            "columns": dict(sorted(self.columns)),
            "task": self.task,
            "task_column": self.task_column,
            "frames": self.frames,
            "fps": self.fps,
            "prompts_only": self.prompts_only or None,
            # A label or audio only ever makes a row bad. Version 1 read no options.
            "ignore": [n for n in self.unread if self.layout_version > 1 and n not in _NEVER_USED]
            or None,
            "generate_images": self.generate_images or None,
            "keep_columns": sorted({*self.keep_columns}) or None,
        }
