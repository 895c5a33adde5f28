"""The progress of the whole build: every worker's finished units, and this one's rows in hand."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from wds_load.errors import DatasetError
from wds_load.format.progress import BuildPlan
from wds_load.index.build_files import done_units
from wds_load.storage import Store
from wds_load.terminal import Progress

_DRAW_SECONDS = 0.25
_LIST_SECONDS = 5


class Meter:
    """Counts the rows that are done, for the progress bar. Safe to call from many threads."""

    def __init__(self, store: Store, plan: BuildPlan, done: Iterable[int]) -> None:
        self._store, self._plan, self._done = store, plan, set(done)
        self._in_hand = 0
        self._lock = threading.Lock()

    def on_row(self) -> None:
        with self._lock:
            self._in_hand += 1

    def on_unit(self, unit: int) -> None:
        with self._lock:
            self._done.add(unit)
            self._in_hand -= self._plan.units[unit].rows

    def rows(self) -> int:
        with self._lock:
            done = sum(self._plan.units[unit].rows for unit in self._done)
            return min(self._plan.rows, done + self._in_hand)

    @contextmanager
    def showing(self) -> Iterator[None]:
        stopped = threading.Event()
        thread = threading.Thread(target=self._show, args=(stopped,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _show(self, stopped: threading.Event) -> None:
        listed = time.monotonic()
        with Progress(self._plan.rows, "rows", self.rows()) as progress:
            while not stopped.wait(_DRAW_SECONDS):
                if time.monotonic() - listed > _LIST_SECONDS:
                    # If the store is really failing, a worker will say so.
                    with suppress(DatasetError):
                        done = done_units(self._store, self._plan)
                        with self._lock:
                            self._done.update(done)
                    listed = time.monotonic()
                progress.update(self.rows())
