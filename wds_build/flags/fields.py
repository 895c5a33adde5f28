"""From flags to the fields of a settings dataclass, and from a field back to its flag's name."""

import argparse
import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")

_SPELLINGS = {
    "splits": "each dataset's split settings",
    "columns": "--column",
    "version": "the layout's version",
    "allow_tokens": "--allow-token",
    "keep_columns": "--keep-column",
}


def from_flags(kind: type[T], flags: argparse.Namespace, **given: Any) -> T:
    """A settings dataclass from the flags named as its fields. One not passed keeps its default."""
    names = [entry.name for entry in dataclasses.fields(kind)]  # type: ignore[arg-type]
    found = {name: getattr(flags, name, None) for name in names}
    passed = {k: tuple(v) if isinstance(v, list) else v for k, v in found.items() if v is not None}
    return kind(**passed | given)


def spelling(setting: str) -> str:
    """A recorded setting's name in messages: for most, its flag."""
    return _SPELLINGS.get(setting, "--" + setting.replace("_", "-"))
