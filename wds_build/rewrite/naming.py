"""Which of a rewrite's samples a list or a `--join` file names, and the ids that a merge gives.

An id that could mean two samples, or an edited source's other row, is refused.
`wds_load.index.ids` explains bound ids.
"""

import hashlib
import re
from collections.abc import Set
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_build.pipeline.identity import answer_id, sample_id
from wds_build.rewrite.datasets import BuiltDataset
from wds_build.rows.kept_columns import JoinedFile
from wds_load.errors import DatasetError
from wds_load.format.record import origin_of
from wds_load.format.sample import ROW_CONTENT_BYTES, Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.filters import IdSubset, as_listed, subset_rows
from wds_load.index.ids import KEY, bound_ids, equals_before, keys_in, parse_ids
from wds_load.index.selection import Damage
from wds_load.reading.samples import bound_keys, read_records

# Rows from memory count as a file that is named for their hash, so its ids cannot go stale.
_HASHED_FILE = re.compile(r"[a-z]+-[0-9a-f]{16}")


def listed_rows(catalog: Catalog, subset: Any, flag: str, gone: Set[bytes] = frozenset()) -> Ints:
    """The rows that the file or the ids of `--subset` or `--exclude` name.

    A list may go on naming the samples whose rows' hashes start with one of `gone`.
    """
    try:
        listed = as_listed(subset, catalog.options)
        if not isinstance(listed, IdSubset):
            rows = subset_rows(catalog, listed)
            # A published subset lists the rows of a published source, which does not change.
            _refuse_places(catalog, rows if flag == "--exclude" else rows[:0])
            return rows
        keys = parse_ids(listed.bound_ids)
        contents = keys["content"].astype(f"V{ROW_CONTENT_BYTES}").tolist()
        is_gone = np.array([each in gone for each in contents], bool)
        is_left = ~is_gone | (catalog.find(listed.bound_ids)[1] > 0)
        rows = subset_rows(catalog, IdSubset(tuple(compress(listed.bound_ids, is_left))))
        by_plain_id = rows[keys["content"][is_left] == b""]
        _refuse_places(catalog, by_plain_id[_has_id_of_place(catalog, by_plain_id)])
    except DatasetError as error:
        raise type(error)(f"{flag}: {error}") from None
    return rows


def with_other_answers(catalog: Catalog, rows: Ints) -> Ints:
    """Those samples, and the others that `--loss-on each` has made of their source rows."""
    contents = keys_in(catalog.keys)["content"]
    sources = contents.astype(f"S{ROW_CONTENT_BYTES}")
    alike = np.flatnonzero(np.isin(sources, sources[rows]) & (sources != b""))
    places = np.rec.fromarrays([catalog.keys.column("file"), catalog.keys.column("row"), sources])
    # An equal copy that a merge has put in the same place is a twin, which a list may spare.
    named = {places[row].item(): contents[row] for row in rows}
    others = [row for row in alike if named.get(places[row].item()) not in (None, contents[row])]
    return np.union1d(rows, others).astype(np.int64)


def _has_id_of_place(catalog: Catalog, rows: Ints) -> NDArray[np.bool_]:
    """Which of those samples have an id that says only where their row was, and not what it is."""
    keys = catalog.keys_of(rows)
    tasks = [catalog.tasks[task] for task in catalog.shard_tasks[catalog.shard_of(rows)]]
    files = [keys.files[file] for file in keys.column("file")]
    row_ids = map(sample_id, tasks, files, keys.column("row").tolist())
    answers = (content[-1] for content in keys.column("content").tolist())
    ids = zip(keys.sample_ids(), map(answer_id, row_ids, answers), files, strict=True)
    return np.array([own == made and not _HASHED_FILE.fullmatch(f) for own, made, f in ids], bool)


def _refuse_places(catalog: Catalog, rows: Ints) -> None:
    """Refuse rows that a list names by their places: nothing shows for which build it was made.

    An earlier release's damaged sample has no bound id, and so can be named in no other way.
    """
    keys = bound_keys(catalog, rows)
    if names := bound_ids(keys[keys["content"] != b""][:1]):
        raise DatasetError(
            "the list names samples only by their places, where an edited source or a merge has "
            "others. Give bound ids: `Dataset(OLD, split=None, subset=LIST).bound_ids`, where OLD "
            f"is the dataset that the list was made from. For the place {names[0][:24]}, that of "
            f"the sample that has it now is {names[0]}"
        )


def joined_rows(catalog: Catalog, file: JoinedFile, on: str | None) -> Ints:
    """For each sample, its row in a file of `--join`, or -1. `on` is `--join-on`."""
    rows = np.arange(len(catalog))
    if on is None:
        is_bound = (file.keys["content"] != b"").any()
        used = file.rows_of(bound_keys(catalog, rows) if is_bound else keys_in(catalog.keys))
        try:
            _check_no_shared_id(catalog, _by_plain_id(file, used))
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


def refuse_join_by_places(catalog: Catalog, file: JoinedFile) -> None:
    """A plain id will do only where a format or a merge gave it, or the sample has no bound one."""
    rows = _by_plain_id(file, joined_rows(catalog, file, None))
    by_place = rows[_has_id_of_place(catalog, rows)]
    if (bound_keys(catalog, by_place)["content"] != b"").any():
        file.refuse_plain_ids()


def _by_plain_id(file: JoinedFile, used: Ints) -> Ints:
    """Given each sample's row in the file, the samples that it names by plain ids."""
    return np.flatnonzero((used >= 0) & (file.keys["content"][used] == b""))


def new_ids(
    catalog: Catalog, rows: Ints, base: BuiltDataset | None, is_allowed: bool
) -> dict[int, str]:
    """By row, new ids for those of the kept rows that need one. `base` is what they are added to.

    No sample keeps an id that another has too, even one that is left out. A list that was written
    for one of the datasets would otherwise hit another's sample.
    """
    keys = keys_in(catalog.keys)
    ids = keys["id"][rows]
    stored = keys_in(base.catalog.keys)["id"] if base else ids[:0]
    shared = np.isin(ids, ids[equals_before(ids) > 0]) | np.isin(ids, stored)
    if is_allowed or (base and base.manifest.settings.get("new_ids")):
        distinct = np.unique(keys.view("S20")).astype("S12")
        shared |= np.isin(ids, distinct[1:][distinct[1:] == distinct[:-1]])
    elif shared.any():
        first = catalog.keys.sample_ids(rows[shared][:1])[0]
        urls = [catalog.shard_stores[n].url for n in catalog.shard_of(catalog.rows_with(first))]
        urls += [base.store.url] if base else []
        raise DatasetError(
            f"{len(set(ids[shared].tolist())):,} sample ids collide, such as {first} of "
            f"{urls[0]} and {urls[1]}. An id comes from a task, a file's name and a row, so "
            "datasets that were built from files of one name share ids. Add --new-ids to give "
            "those samples others. --dedupe drops only those with equal turns and loss"
        )
    if not shared.any():
        return {}
    taken = {*catalog.keys.column("id").tolist(), *stored.astype("V12").tolist()}
    made = {}
    for row, key in zip(rows[shared].tolist(), bound_keys(catalog, rows[shared]), strict=True):
        # A hash of its bound id, hashed again for as long as some sample has that.
        digest = hashlib.sha256(key.tobytes()).digest()[:12]
        while digest in taken:
            digest = hashlib.sha256(digest).digest()[:12]
        taken.add(digest)
        made[row] = digest.hex()
    return made
