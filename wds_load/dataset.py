"""`Dataset`: a dataset's samples, in stored order, by position or by id."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from wds_load.errors import DatasetError, UsageError
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog, open_catalog
from wds_load.index.selection import Names, Selection, select_rows, validation_rows
from wds_load.index.subset import Subset
from wds_load.index.where import Where
from wds_load.reading.damage import STRICT, Damage
from wds_load.reading.prefetch import look_up, read_samples
from wds_load.sampling import eras
from wds_load.storage import Location
from wds_load.views import available_views


class UnknownSampleError(DatasetError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Dataset:
    """A folder, a URL, a list of those that share a tokenizer and codes, or part of a `Dataset`.

    It holds every split unless `split` names some. `subset` is sample ids or a subset file,
    `where=[("difficulty", ">=", 3)]` chooses by kept columns, and `limit={task: n}` then keeps that
    task's first n. `cache_dir` is a local folder that keeps up to `cache_bytes` of what is read.
    `on_damage="skip"` leaves out up to `max_damaged` damaged samples as they are read, and `skip`
    leaves out those ids in the same way: see `docs/damage.md`.
    """

    def __init__(
        self,
        source: "Source",
        *,
        split: Names = None,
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
        if isinstance(source, Dataset):
            if cache_dir is not None or cache_bytes is not None:
                raise UsageError("give cache_dir and cache_bytes to the Dataset that opens the URL")
            given = source.selection
        else:
            given = Selection.of(open_catalog(source, storage_options, cache_dir, cache_bytes))
        self.selection: Selection = given.narrowed(
            split=split, tasks=tasks, subset=subset, where=where, limit=limit
        )
        self.catalog: Catalog = given.catalog
        inherited = source.damage if isinstance(source, Dataset) else STRICT
        self.damage: Damage = Damage.of(self.catalog, on_damage, max_damaged, skip, inherited)
        # Now, so that a damaged index is refused at once and copies need not read it again.
        if len(self) <= eras.ERA_SAMPLES:
            self.catalog.counts.load(self.rows)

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
            if not -len(self) <= (place := operator.index(key)) < len(self):
                raise IndexError(f"the dataset has {len(self)} samples, and none at {place}")
            return int(self.selection.rows_at(np.array([place % len(self)]))[0])
        if not len(rows := self._rows_with(key)):
            raise UnknownSampleError(f"the dataset has no sample with the id {key!r}")
        if len(rows) > 1:
            raise DatasetError(self.catalog.describe_collision(key, rows))
        return int(rows[0])

    def _rows_with(self, sample_id: str) -> Ints:
        rows = self.catalog.rows_with(sample_id)
        return rows[self.rows.searchsorted(rows, "right") > self.rows.searchsorted(rows)]

    @property
    def sample_ids(self) -> list[str]:
        return self.catalog.keys.sample_ids(self.rows)

    def available_views(self) -> list[str]:
        """The views that a `Mixture` can make of at least one of these samples."""
        return available_views(self.catalog, self.rows)

    def validation_ids(
        self, count: int, *, splits: Names = "validation", subset: Subset | None = None
    ) -> list[str]:
        """A fixed choice: each task's lowest split score, by task name, then the rest by score."""
        rows = select_rows(self.catalog, self.rows, split=splits, subset=subset)
        return self.catalog.keys.sample_ids(validation_rows(self.catalog, rows, count))


Source = Location | Sequence[Location] | Dataset
