"""`timings.json`: what differs between two builds of the same bytes. Nothing depends on it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from wds_load.errors import DatasetError, StoreError
from wds_load.format.manifest import MAX_MANIFEST_BYTES, TIMINGS_NAME
from wds_load.format.progress import Marker
from wds_load.format.typed_json import from_json, parse_json
from wds_load.storage import Store


@dataclass(frozen=True)
class WorkerTiming:
    worker: str
    rows: int
    seconds: float
    spent: dict[str, float]
    peak_gpu_bytes: int


@dataclass(frozen=True)
class Timings:
    """`stamps` has each source file's stamp when its rows were last known to be those built."""

    workers: tuple[WorkerTiming, ...] = ()
    stamps: dict[str, str] = field(default_factory=dict)


def by_worker(markers: Iterable[Marker]) -> tuple[WorkerTiming, ...]:
    totals: dict[str, WorkerTiming] = {}
    for marker in markers:
        unit = marker.timing
        total = totals.get(unit.worker, WorkerTiming(unit.worker, 0, 0.0, {}, 0))
        totals[unit.worker] = WorkerTiming(
            unit.worker,
            total.rows + marker.rows,
            total.seconds + unit.seconds,
            dict(Counter(total.spent) + Counter(unit.spent)),
            max(total.peak_gpu_bytes, unit.peak_gpu_bytes),
        )
    return tuple(totals[worker] for worker in sorted(totals))


def read_timings(store: Store) -> Timings:
    try:
        data = store.read(TIMINGS_NAME, MAX_MANIFEST_BYTES)
        return from_json(Timings, parse_json(data, TIMINGS_NAME), TIMINGS_NAME)
    except StoreError:
        raise
    except DatasetError:
        return Timings()
