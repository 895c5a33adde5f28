"""What a loader has handed out, waited for and read, as the numbers of `stats()`."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from wds_load.index.catalog import Catalog
from wds_load.storage.concurrency import PerProcess
from wds_load.storage.store import COUNTERS, Traffic

if TYPE_CHECKING:
    from wds_load.batch.batch import Batch


class Readings:
    """One process's counts. Only the thread that takes the batches adds to them."""

    def __init__(self, traffic: list[Traffic]) -> None:
        self._traffic = traffic
        self._before = self._totals()
        self._batches = self._samples = self._skipped = 0
        self._waited = self._useful = self._spent = 0.0

    def add(self, batch: "Batch", waited: float) -> None:
        self._batches += 1
        self._waited += waited
        self._skipped += len(batch.skipped_ids)
        if not batch.repeated:
            self._samples += len(batch.sample_ids)
        if cost := batch.step_cost:
            self._useful += cost[0]
            self._spent += cost[1]

    def stats(self) -> dict[str, float]:
        totals = self._totals()
        return {
            "batches": self._batches,
            "samples": self._samples,
            "skipped_samples": self._skipped,
            "waited_seconds": self._waited,
            **{name: totals[name] - self._before[name] for name in COUNTERS},
            **({"useful_share": float(self._useful / self._spent)} if self._spent else {}),
        }

    def _totals(self) -> Counter[str]:
        return sum((Counter(traffic.totals()) for traffic in self._traffic), Counter())


class Meter:
    """A loader's readings. Like the stores' counters, they start anew after a fork or pickling."""

    def __init__(self, catalogs: Iterable[Catalog]) -> None:
        stores = (store for catalog in catalogs for store, _ in catalog.datasets)
        distinct = {id(store.traffic): store.traffic for store in stores}
        self.readings = PerProcess(partial(Readings, list(distinct.values())))

    def stats(self) -> dict[str, float]:
        return self.readings.get().stats()
