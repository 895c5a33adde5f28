"""`Dataset`: a dataset's samples, in stored order, by position or by id."""

import enum
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, SupportsIndex

import msgpack
import numpy as np

from wds_load.errors import DatasetError, UsageError
from wds_load.format.lazy import cached_property
from wds_load.format.record import decode_sample
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.format.tar import EXTENSION
from wds_load.index.catalog import Catalog, open_catalog
from wds_load.index.filters import Subset, Where
from wds_load.index.ids import bound_ids
from wds_load.index.selection import STRICT, Damage, Names, Selection, validation_rows
from wds_load.reading.samples import bound_keys, look_up, read_samples
from wds_load.storage import Location


class _Default(enum.Enum):
    NOT_NAMED = "train, unless a Dataset that is the source names others"


#: The default of `split`, which differs from `None`: that means every split.
NOT_NAMED: Final = _Default.NOT_NAMED
Splits = Names | _Default


class UnknownSampleError(DatasetError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Dataset:
    """A folder, a URL, a list of those that share a tokenizer and codes, or part of a `Dataset`.

    It holds the `train` split unless `split` names others, or is `None` for all. A held-out sample
    can still be asked for by its id, and a loader of this dataset can name its split.

    `subset` is sample ids or a subset file, `where=[("difficulty", ">=", 3)]` chooses by kept
    columns, and `limit={task: n}` then keeps that task's first n. `cache_dir` is a local folder
    that keeps up to `cache_bytes` of what is read. `on_damage="skip"` leaves out up to
    `max_damaged` damaged samples as they are read, and `skip` leaves out those ids in the same
    way: see `docs/reference/loading.md`.
    """

    def __init__(
        self,
        source: "DatasetSource",
        *,
        split: Splits = NOT_NAMED,
        tasks: Names = None,
        subset: Subset | None = None,
        where: Where | None = None,
        limit: Mapping[str, int] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_bytes: float | None = None,
        on_damage: str | None = None,
        max_damaged: int | None = None,
        skip: Iterable[str] | None = None,
    ) -> None:
        self._is_split_named: bool = split is not NOT_NAMED
        if isinstance(source, Dataset):
            if cache_dir is not None or cache_bytes is not None:
                raise UsageError("give cache_dir and cache_bytes to the Dataset that opens the URL")
            given, inherited = source.in_all_splits, source.damage
            self._is_split_named |= source._is_split_named
        else:
            catalog = open_catalog(source, storage_options, cache_dir, cache_bytes)
            given, inherited = Selection.of(catalog), STRICT
        self.catalog: Catalog = given.catalog
        #: What the arguments choose, with the held-out samples too if no split was named.
        self.in_all_splits: Selection = given.narrowed(
            split=None if split is NOT_NAMED else split,
            tasks=tasks,
            subset=subset,
            where=where,
            limit=limit,
        )
        self.damage: Damage = Damage.of(self.catalog, on_damage, max_damaged, skip, inherited)
        # Now, so that a damaged index is refused at once and copies need not read it again.
        if self.in_all_splits.partition_count == 1:
            self.catalog.counts.load(self.in_all_splits.rows)

    def splits_for(self, split: Splits) -> Names:
        """The splits that a loader of this dataset takes, given its own `split` argument."""
        if split is not NOT_NAMED:
            return split
        return None if self._is_split_named else "train"

    @cached_property
    def selection(self) -> Selection:
        """Its samples."""
        chosen = self.in_all_splits
        if self._is_split_named:
            return chosen
        splits = self.catalog.names("split", chosen.sizes > 0)
        if splits and "train" not in splits:
            raise DatasetError(
                f"all these samples are held out: to use them, name their split, as in "
                f"split={splits[0]!r}"
            )
        return chosen.narrowed(split="train") if splits else chosen

    @property
    def rows(self) -> Ints:
        """Its samples' numbers in `catalog`."""
        return self.selection.rows

    def __len__(self) -> int:
        return len(self.selection)

    def __iter__(self) -> Iterator[Sample]:
        for catalog, rows in self.selection.stretches():
            yield from read_samples(catalog, rows, self.damage)

    def __contains__(self, sample_id: str) -> bool:
        return bool(len(self._rows_with(sample_id)))

    def __getitem__(self, key: str | SupportsIndex) -> Sample:
        """By position or by id: one ranged read, once the first id has fetched the table of ids."""
        (sample,) = self.__getitems__([key])
        return sample

    def __getitems__(self, keys: Sequence[str | SupportsIndex]) -> list[Sample]:
        """Several samples, read side by side. `DataLoader` calls it for a batch."""
        return look_up(self.catalog, np.array([*map(self._row, keys)], np.int64), self.damage)

    def _row(self, key: str | SupportsIndex) -> int:
        if not isinstance(key, str):
            number = operator.index(key)
            if not -len(self) <= number < len(self):
                raise IndexError(f"the dataset has {len(self)} samples, and none at {number}")
            return int(self.selection.rows_at(np.array([number % len(self)]))[0])
        rows = self._rows_with(key)
        if not len(rows):
            raise UnknownSampleError(f"the dataset has no sample with the id {key!r}")
        if len(rows) > 1:
            raise DatasetError(self.catalog.describe_collision(key, rows))
        return int(rows[0])

    def _rows_with(self, sample_id: str) -> Ints:
        rows, own = self.catalog.rows_with(sample_id), self.in_all_splits.rows
        return rows[own.searchsorted(rows, "right") > own.searchsorted(rows)]

    @property
    def sample_ids(self) -> list[str]:
        return self.catalog.keys.sample_ids(self.rows)

    @property
    def bound_ids(self) -> list[str]:
        """Each sample's `bound_id`: for a list that must outlast a merge or a mended source."""
        return bound_ids(bound_keys(self.catalog, self.rows))

    def available_views(self) -> list[str]:
        """The views that a `Mixture` can make of at least one of these samples."""
        # It imports the tokenizers and templates, which a plain loader does without.
        from wds_load.views.registry import available_views

        return available_views(self.catalog, self.in_all_splits.rows)

    def validation_ids(
        self, count: int, *, splits: Names = "validation", subset: Subset | None = None
    ) -> list[str]:
        """A fixed choice: each task's lowest split score, by task name, then the rest by score."""
        rows = self.in_all_splits.narrowed(split=splits, subset=subset).rows
        return self.catalog.keys.sample_ids(validation_rows(self.catalog, rows, count))


DatasetSource = Location | Sequence[Location] | Dataset


def decode(item: Mapping[str, Any] | bytes) -> Sample:
    """The sample in a webdataset item, or in a `.msg` member's bytes: `.map(wds_load.decode)`.

    Checksums are in the index, which such a pipeline does not read; only the structure is checked.
    """
    if not isinstance(item, Mapping):
        return decode_sample(item)
    name = f"sample {item.get('__key__')}"
    if EXTENSION not in item:
        raise DatasetError(f"{name} has no .{EXTENSION} member: is this a wds-build shard?")
    member = item[EXTENSION]
    if not isinstance(member, bytes):
        # webdataset's own `.decode()` stage has unpacked it already.
        member = msgpack.packb(member)
    return decode_sample(member, name)
