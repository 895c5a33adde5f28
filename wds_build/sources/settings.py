"""The settings that say how rows are found and read, and their flags."""

import argparse
from dataclasses import dataclass
from typing import Any

from wds_build.settings import from_flags


@dataclass(frozen=True)
class SourceSettings:
    format: str | None = None
    source_root: str | None = None
    task: str | None = None

    def recorded(self) -> dict[str, Any]:
        """Those that decide a sample's bytes. Paths of this machine are left out."""
        return {"format": self.format, "task": self.task}


def source_settings(flags: argparse.Namespace) -> SourceSettings:
    return from_flags(SourceSettings, flags)


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add("--format", help="the row format (default: told from the columns)")
    add("--source-root", metavar="FOLDER", help="the folder from which ids take their paths")
    add("--task", metavar="NAME", help="the task of every row (default: the file's first folder)")
