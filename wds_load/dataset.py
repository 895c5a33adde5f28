"""`Dataset`: a dataset's samples, in stored order or by id."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog, open_catalog
from wds_load.index.selection import Names, select_rows, validation_rows
from wds_load.index.subset import Subset
from wds_load.read.stream import read_samples
from wds_load.storage import Location
from wds_load.views import available_views


class UnknownSampleError(DatasetError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Dataset:
    """A folder, a URL, a list of those that share a tokenizer and codes, or part of a `Dataset`.

    It holds every split unless `split` names some. `subset` is sample ids or a subset file, and
    `limit={task: n}` keeps that task's first n. `rows` are its samples' numbers in `catalog`.
    """

    def __init__(
        self,
        source: "Source",
        *,
        split: Names = None,
        tasks: Names = None,
        subset: Subset | None = None,
        limit: Mapping[str, int] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.catalog: Catalog
        if isinstance(source, Dataset):
            self.catalog, rows = source.catalog, source.rows
        else:
            self.catalog, rows = open_catalog(source, storage_options), None
        self.rows: Ints = select_rows(
            self.catalog, rows, split=split, tasks=tasks, subset=subset, limit=limit
        )
        # Now, so that a damaged index is refused at once and copies need not read it again.
        self.catalog.counts.load(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Sample]:
        return read_samples(self.catalog, self.rows)

    def __contains__(self, sample_id: str) -> bool:
        (row,), (matches,) = self.catalog.find([sample_id])
        place = np.searchsorted(self.rows, row)
        return bool(matches and place < len(self) and self.rows[place] == row)

    def __getitem__(self, sample_id: str) -> Sample:
        """One ranged read, after the first call has fetched the table of ids."""
        rows, (matches,) = self.catalog.find([sample_id])
        if matches > 1:
            raise DatasetError(f"{matches} of the datasets have a sample {sample_id}: open one")
        if sample_id not in self:
            raise UnknownSampleError(f"the dataset has no sample with the id {sample_id!r}")
        (sample,) = read_samples(self.catalog, rows)
        return sample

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
