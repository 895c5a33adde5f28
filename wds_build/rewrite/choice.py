"""The samples that `--subset`, `--exclude` and `--where` leave out, found from the index alone."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from wds_build.rows.joined import Joined, JoinedFile
from wds_load.errors import DatasetError, UsageError
from wds_load.index.catalog import Catalog
from wds_load.index.selection import select_rows
from wds_load.index.subset import subset_rows
from wds_load.index.where import parse_where

Mask = NDArray[np.bool_]


def left_out_by_index(
    catalog: Catalog, flags: argparse.Namespace, joined: Joined
) -> Iterator[tuple[str, Mask]]:
    """Each filter flag that is given, with a mask of the samples that it would leave out."""
    if flags.subset is not None:
        yield "--subset", ~_mask(catalog, subset_rows(catalog, flags.subset))
    if flags.exclude is not None:
        try:
            yield "--exclude", _mask(catalog, subset_rows(catalog, flags.exclude))
        except DatasetError as error:
            raise DatasetError(f"--exclude: {error}") from None
    if flags.where is not None:
        yield "--where", ~_where(catalog, filter_of(flags.where), joined)


def filter_of(where: Any) -> Any:
    """The command's conditions, or a Python caller's, in pyarrow's notation."""
    if not isinstance(where, list | tuple):
        return where
    return [each for given in where for each in _parsed(given)]


def ids_of(catalog: Catalog) -> NDArray[np.bytes_]:
    return catalog.keys.column("id").view("S12")


def _parsed(given: Any) -> list[Any]:
    return [*parse_where(given)] if isinstance(given, str) else [given]


def _where(catalog: Catalog, where: Any, joined: Joined) -> Mask:
    """The mask of the samples that meet `--where`.

    A column of `--join` is looked up in its file.
    """
    files = {name: file for file in joined.files for name in file.table.column_names}
    match where:
        case [str(name), str(), _] if name in files:
            return _in_file(catalog, files[name], where)
        case [[str(), *_], *_] if files:
            return np.asarray(np.all([_where(catalog, each, joined) for each in where], 0))
        case [[[*_], *_], *_] if files:
            return np.asarray(np.any([_where(catalog, each, joined) for each in where], 0))
        case [str(), *_]:
            where = [where]
    return _mask(catalog, select_rows(catalog, where=where))


def _in_file(catalog: Catalog, file: JoinedFile, condition: Any) -> Mask:
    name, rows = condition[0], file.rows_of(ids_of(catalog))
    values = file.table[name].take(pa.array(rows, mask=rows < 0))
    if pa.types.is_floating(values.type):
        # NaN is no value, as it will be in the index. Arrow compares no float16.
        values = pa.array(values.to_numpy().astype(np.float64), from_pandas=True)
    try:
        table = pa.table({name: values, f"{name}.row": np.arange(len(rows))})
        kept = table.filter(pq.filters_to_expression([tuple(condition)]))
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise UsageError(f"--where cannot be applied to {name} of {file.name}: {error}") from None
    return _mask(catalog, kept.column(1).to_numpy())


def _mask(catalog: Catalog, rows: NDArray[Any]) -> Mask:
    mask = np.zeros(len(catalog), np.bool_)
    mask[rows] = True
    return mask
