"""Arrow's record batches as rows, and what `datasets` notes in their schema."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from wds_build.readers.cells import Row
from wds_build.readers.json_text import parse
from wds_build.trajectory import BadRow


def class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """The names of each `ClassLabel`, by its dotted path. A list adds no step to the path."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return dict(_class_labels(features, ()))
    except (LookupError, TypeError, ValueError, RecursionError):
        return {}


def _class_labels(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(feature, list):
        for item in feature:
            yield from _class_labels(item, path)
    elif isinstance(feature, dict):
        if feature.get("_type") == "ClassLabel":
            if feature.get("names"):
                yield ".".join(path), tuple(map(str, feature["names"]))
        elif isinstance(feature.get("_type"), str):
            yield from _class_labels(feature.get("feature"), path)
        else:
            for name, field in feature.items():
                yield from _class_labels(field, (*path, name))


def json_fields(schema: pa.Schema) -> list[pa.Field]:
    return [field for field in schema if "arrow.json" in str(field.type)]


def rows_of(batch: pa.RecordBatch, with_json: list[pa.Field]) -> list[Row | BadRow]:
    try:
        rows: list[Any] = batch.to_pylist()
        for row in rows:
            row.update((f.name, _with_json_parsed(row[f.name], f.type)) for f in with_json)
        return rows
    except (ValueError, OverflowError, BadRow) as error:
        if len(batch) > 1:
            return [row for n in range(len(batch)) for row in rows_of(batch[n : n + 1], with_json)]
        if isinstance(error, UnicodeDecodeError):
            return [BadRow(f"a text is not UTF-8: {error.reason}", "damaged text")]
        return [BadRow(f"a cell cannot be read: {error}")]


class _JsonObject(dict[str, Any]):
    """An object from a JSON cell. Its type tells row formats that its nulls are not padding."""


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return _JsonObject(value) if isinstance(value, dict) else value


def _with_json_parsed(cell: Any, kind: pa.DataType) -> Any:
    """`datasets` gives a field of mixed types Arrow's JSON type, in which a string has quotes."""
    if cell is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _as_json(parse(cell.encode(), 1))
    if pa.types.is_struct(kind):
        return {field.name: _with_json_parsed(cell[field.name], field.type) for field in kind}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [_with_json_parsed(item, kind.value_type) for item in cell]
    return cell
