"""JSON to frozen dataclasses, with every value checked against its annotation."""

import dataclasses
import json
from itertools import chain
from typing import Any, TypeVar

import msgspec

from wds_load.errors import DatasetError
from wds_load.format import FORMAT_VERSION, check_version

T = TypeVar("T")

MAX_DEPTH = 32
_MAX_INT = (1 << 63) - 1


def dump_json(value: Any) -> bytes:
    """JSON, with dataclasses as maps. Equal values give equal bytes."""
    return json.dumps(value, indent=1, sort_keys=True, default=dataclasses.asdict).encode() + b"\n"


def parse_json(data: bytes, name: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{name} is not valid JSON: {error}") from None


def from_json(kind: type[T], value: Any, name: str) -> T:
    """Parsed JSON as a `kind`. Unknown keys are ignored; absent ones take their defaults."""
    try:
        converted = msgspec.convert(value, kind)
        _check_limits(converted, "the top level")
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise DatasetError(f"{name} is damaged: {error}") from None
    return converted


def parse_versioned(data: bytes, name: str) -> dict[str, Any]:
    """A file that states its `format_version`, which is checked before anything else is."""
    content = parse_json(data, name)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(version, FORMAT_VERSION, name)
    return dict(content)


def decode_versioned(kind: type[T], data: bytes, name: str) -> T:
    return from_json(kind, parse_versioned(data, name), name)


def _check_limits(value: Any, key: str) -> None:
    """Refuse what has the right type, but is too large for numpy or too deep to write again."""
    if dataclasses.is_dataclass(value):
        for own in dataclasses.fields(value):
            _check_limits(getattr(value, own.name), own.name)
    elif isinstance(value, int) and abs(value) > _MAX_INT:
        raise ValueError(f"{key} is out of range")
    elif isinstance(value, dict):
        level: list[Any] = [*value.values()]
        for _ in range(MAX_DEPTH):
            maps = [item.values() for item in level if isinstance(item, dict)]
            lists = [item for item in level if isinstance(item, list)]
            level = [*chain(*maps, *lists)]
        if level:
            raise ValueError(f"{key} is nested more than {MAX_DEPTH} deep")
