"""Subsets: lists of samples, by id or by source row, given directly or in a JSON file."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.format.typed_json import from_json, parse_json
from wds_load.index.catalog import Catalog
from wds_load.storage import Location, open_parent

ID_FORMAT = "wds_interleaved_subset_v1"
ROW_FORMAT = "zebra_cot_raw_parquet_subset_v1"
MAX_SUBSET_BYTES = 1 << 30

Subset = Location | Iterable[str]


@dataclass(frozen=True)
class IdSubset:
    sample_ids: tuple[str, ...]
    format: str = ID_FORMAT


@dataclass(frozen=True)
class SelectedRow:
    """`file` is the base name of a source file."""

    file: str
    row: int


@dataclass(frozen=True)
class TaskRows:
    """`output_file` is a parquet of the selected rows, in order, beside the subset file."""

    name: str
    selected_rows: tuple[SelectedRow, ...]
    output_file: str = ""


@dataclass(frozen=True)
class RowSubset:
    configs: tuple[TaskRows, ...]
    source_root: str | None = None


def read_subset(
    location: Location, options: Mapping[str, Any] | None = None
) -> IdSubset | RowSubset:
    store, path = open_parent(location, options)
    name = store.describe(path)
    content = parse_json(store.read(path, MAX_SUBSET_BYTES), name)
    if isinstance(content, list):
        content = {"format": ID_FORMAT, "sample_ids": content}
    form = content.get("format") if isinstance(content, dict) else None
    if form == ROW_FORMAT:
        return from_json(RowSubset, content, name)
    if form == ID_FORMAT:
        return from_json(IdSubset, content, name)
    raise DatasetError(f"{name} has the format {form!r}, not {ID_FORMAT} or {ROW_FORMAT}")


def subset_rows(catalog: Catalog, subset: Subset) -> Ints:
    """The rows in the subset's own order. One that is absent or listed twice is an error."""
    if isinstance(subset, str | os.PathLike):
        listed = read_subset(subset, catalog.options)
    else:
        listed = IdSubset(tuple(subset))
    if isinstance(listed, IdSubset):
        names = [f"sample {sample_id}" for sample_id in listed.sample_ids]
        rows, matches = catalog.find(listed.sample_ids)
    else:
        wanted = [(task.name, r.file, r.row) for task in listed.configs for r in task.selected_rows]
        names = [f"row {row} of {file} in {task}" for task, file, row in wanted]
        rows, matches = _find_source_rows(catalog, wanted)
    seen = set()
    for name, row, count in zip(names, rows.tolist(), matches.tolist(), strict=True):
        if count > 1 and name.startswith("sample "):
            sample_id = name.removeprefix("sample ")
            raise DatasetError(catalog.describe_collision(sample_id, catalog.rows_with(sample_id)))
        if count != 1:
            fault = "matches more than one sample" if count else "is not in the dataset"
            raise DatasetError(f"the subset lists {name}, which {fault}")
        if row in seen:
            raise DatasetError(f"the subset lists {name} twice")
        seen.add(row)
    return rows


def _find_source_rows(catalog: Catalog, wanted: list[tuple[str, str, int]]) -> tuple[Ints, Ints]:
    keys = catalog.keys
    base_names = [posixpath.basename(file) for file in keys.files]
    near = np.flatnonzero(np.isin(keys.column("row"), [row for _, _, row in wanted]))
    tasks = catalog.shard_tasks[catalog.shard_of(near)]
    columns = (near, tasks, keys.column("file", near), keys.column("row", near))
    found: dict[tuple[str, str, int], list[int]] = {}
    for place, task, file, row in zip(*(column.tolist() for column in columns), strict=True):
        found.setdefault((catalog.tasks[task], base_names[file], row), []).append(place)
    rows = np.array([found.get(key, [0])[0] for key in wanted], np.int64)
    return rows, np.array([len(found.get(key, ())) for key in wanted], np.int64)
