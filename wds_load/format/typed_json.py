"""JSON to frozen dataclasses, with every value checked against its annotation."""

import dataclasses
import functools
import json
import types
from collections.abc import Sequence
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec

from wds_load.errors import DatasetError
from wds_load.format import FORMAT_VERSION, check_version

T = TypeVar("T")

MAX_DEPTH = 32

_hints = functools.cache(get_type_hints)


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
        return cast(T, _convert(kind, value, "the top level"))
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise DatasetError(f"{name} is damaged: {error}") from None


def parse_versioned(data: bytes, name: str) -> dict[str, Any]:
    """A file that states its `format_version`, which is checked before anything else is."""
    content = parse_json(data, name)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(version, FORMAT_VERSION, name)
    return dict(content)


def decode_versioned(kind: type[T], data: bytes, name: str) -> T:
    return from_json(kind, parse_versioned(data, name), name)


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        _check_depth(value, key)
        return value
    if origin is types.UnionType:
        return None if value is None else _convert(arguments[0], value, key)
    if origin in (tuple, Sequence) and dataclasses.is_dataclass(arguments[0]):
        # The long lists, such as the shards, are of this kind, and msgspec is ten times as fast.
        return tuple(msgspec.convert(value, kind))
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(arguments[0], item, key) for item in value)
    if origin is dict and isinstance(value, dict):
        return {name: _convert(arguments[1], item, key) for name, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind).items()
        return kind(**{n: _convert(hint, value[n], n) for n, hint in hints if n in value})
    if kind is int and type(value) is int and abs(value) >= 1 << 63:
        raise ValueError(f"{key} is out of range")
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise TypeError(f"{key} has a value of type {type(value).__name__}")


def _check_depth(value: Any, key: str) -> None:
    """What parses may still be too deep to compare or to write again."""
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = [
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        ]
        level = [item for items in nested for item in items]
    if level:
        raise ValueError(f"{key} is nested more than {MAX_DEPTH} deep")
