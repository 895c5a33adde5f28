"""The settings of a build."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conventions:
    """Rules that no flag sets. A build that continues another keeps that one's."""

    trim_texts: bool = False
