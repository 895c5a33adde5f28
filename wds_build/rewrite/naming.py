"""Which of a rewrite's samples a list or a `--join` file names, and the ids that a merge gives.

An id that could mean two samples is refused. `wds_load.index.ids` explains bound ids.
"""

import hashlib
from collections.abc import Set
from itertools import compress
from typing import Any

import numpy as np

from wds_build.pipeline.identity import sample_id
from wds_build.rows.kept_columns import JoinedFile
from wds_load.errors import DatasetError
from wds_load.format.record import origin_of
from wds_load.format.sample import ROW_CONTENT_BYTES, Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.filters import IdSubset, as_listed, subset_rows
from wds_load.index.ids import KEY, Keys, bound_ids, keys_in, parse_ids
from wds_load.index.selection import Damage
from wds_load.reading.samples import read_records


def keys_of(catalog: Catalog, rows: Ints) -> Keys:
    """Those rows' bound ids. Where the index has no content, that of an intact record."""
    keys = keys_in(catalog.keys)[rows]
    unknown = np.flatnonzero(keys["content"] == b"")
    tolerant = Damage("skip", max_damaged=len(unknown))
    records = read_records(catalog, rows[unknown], tolerant) if len(unknown) else ()
    for number, record in zip(unknown, records, strict=True):
        if isinstance(record, Sample):
            keys["content"][number] = record.content_hash
    return keys


def row_contents(catalog: Catalog, rows: Ints) -> list[bytes]:
    """The starts of the hashes of those samples' source rows."""
    if not len(rows):
        return []
    return list(keys_of(catalog, rows)["content"].astype(f"V{ROW_CONTENT_BYTES}").tolist())


def listed_rows(catalog: Catalog, subset: Any, flag: str, gone: Set[bytes] = frozenset()) -> Ints:
    """The rows that the file or the ids of `--subset` or `--exclude` name.

    A list may go on naming the samples whose `row_contents` are in `gone`.
    """
    try:
        listed = as_listed(subset, catalog.options)
        if not isinstance(listed, IdSubset):
            return subset_rows(catalog, listed)
        keys = parse_ids(listed.bound_ids)
        contents = keys["content"].astype(f"V{ROW_CONTENT_BYTES}").tolist()
        is_gone = np.array([each in gone for each in contents], bool)
        is_left = ~is_gone | (catalog.find(listed.bound_ids)[1] > 0)
        rows = subset_rows(catalog, IdSubset(tuple(compress(listed.bound_ids, is_left))))
        _check_no_namesake(catalog, rows[keys["content"][is_left] == b""])
    except DatasetError as error:
        raise type(error)(f"{flag}: {error}") from None
    return rows


def joined_rows(catalog: Catalog, file: JoinedFile, on: str | None) -> Ints:
    """For each sample, its row in a file of `--join`, or -1. `on` is `--join-on`."""
    rows = np.arange(len(catalog))
    if on is None:
        is_bound = (file.keys["content"] != b"").any()
        used = file.rows_of(keys_of(catalog, rows) if is_bound else keys_in(catalog.keys))
        by_plain_id = np.flatnonzero((used >= 0) & (file.keys["content"][used] == b""))
        try:
            _check_no_shared_id(catalog, by_plain_id)
            _check_no_namesake(catalog, by_plain_id)
        except DatasetError as error:
            raise type(error)(f"--join {file.name}: {error}. Or join before you merge") from None
        return used
    values = catalog.keys.kept_values(on)
    if [] not in values and None not in values:
        return file.rows_with(values)
    records = read_records(catalog, rows, Damage("skip", max_damaged=len(rows)))
    found = (
        file.row_of(origin_of(each), each.columns, 0) if isinstance(each, Sample) else -1
        for each in records
    )
    return np.fromiter(found, np.int64)


def _check_no_shared_id(catalog: Catalog, rows: Ints) -> None:
    """Refuse if two of those samples have one id, and may differ."""
    keys = np.sort(keys_in(catalog.keys)[rows].view("S20")).view(KEY)
    ids, contents = keys["id"], keys["content"]
    may_differ = (contents[1:] != contents[:-1]) | (contents[:-1] == b"")
    if len(shared := keys[1:][(ids[1:] == ids[:-1]) & may_differ]):
        name = bound_ids(shared[:1])[0][:24]
        raise DatasetError(catalog.describe_collision(name, catalog.rows_with(name)))


def _check_no_namesake(catalog: Catalog, rows: Ints) -> None:
    """Refuse plain ids of those rows if they may have been written before a merge, for others.

    A *namesake* comes from the same task, file name and row, so it had the same id at first. A list
    that has any id which the merge made was written after it.
    """
    if not len(rows):
        return
    keys = catalog.keys
    tasks = catalog.shard_tasks[catalog.shard_of(np.arange(len(catalog)))]
    columns = (keys.column("row"), keys.column("file"), tasks)
    order = np.lexsort(columns)
    contents = keys_in(keys)["content"].astype(f"S{ROW_CONTENT_BYTES}")[order]
    is_pair = np.all([np.diff(column[order]) == 0 for column in columns], axis=0)
    is_pair &= (contents[1:] != contents[:-1]) | (contents[1:] == b"")
    named = np.intersect1d(rows, np.append(order[1:][is_pair], order[:-1][is_pair]))
    for row, name in zip(named.tolist(), keys.sample_ids(named), strict=True):
        number, file, task = (column.item(row) for column in columns)
        if name != sample_id(catalog.tasks[task], keys.files[file], number):
            return
    if len(named):
        raise DatasetError(
            f"several samples had the id {keys.sample_ids(named[:1])[0]} before they were merged: "
            f"give the bound_id of the one that is meant. That of the one that has it now is "
            + bound_ids(keys_of(catalog, named[:1]))[0]
        )


def new_ids(catalog: Catalog, rows: Ints, stored: Keys) -> dict[int, str]:
    """For each row, a hash of its bound id: hashed again for as long as some sample has it.

    `stored` are the keys of the dataset that is appended to.
    """
    if not len(rows):
        return {}
    taken = {*catalog.keys.column("id").tolist(), *stored["id"].astype("V12").tolist()}
    made = {}
    for row, key in zip(rows.tolist(), keys_of(catalog, rows), strict=True):
        digest = hashlib.sha256(key.tobytes()).digest()[:12]
        while digest in taken:
            digest = hashlib.sha256(digest).digest()[:12]
        taken.add(digest)
        made[row] = digest.hex()
    return made
