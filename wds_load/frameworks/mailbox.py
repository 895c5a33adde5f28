"""What a loader and its copies in `DataLoader` workers tell each other.

Workers get a copy of the loader and give nothing back, so the original would never learn that an
epoch had been used; and persistent ones never get another copy, so they would miss `set_epoch`.
A few integers in unnamed shared memory carry both: *orders* go down, and *reports* come up.

A worker never reads a live report, which a quicker sibling may have written for the same epoch.
It sees the one that stood when it was forked or pickled. Nor does it heed an order that came after
a sibling began the same iteration: the first to begin *holds* the orders so far for all of them.

A slow worker can be a whole iteration behind, so odd and even iterations use different cells.
There is no lock: the cell that makes others valid is written last and read first.
"""

import os
from multiprocessing import RawArray
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple
from weakref import WeakSet

from torch.utils.data import get_worker_info

#: The order for a place inside an epoch, which does not fit in an integer.
INSIDE_AN_EPOCH = -1
_ORDERS, _ORDERED_EPOCH, _RESTORES, _FAILED_ANSWERS, _FAILED_SERIAL, _FIRST_PRESENT = range(6)
# Where the even and the odd iterations' cells start, and what each has.
_HALVES = 6, 13
_ANSWERS, _SERIAL, _REPORTED_EPOCH, _FINISHED, _HELD_FOR, _HELD_ORDERS, _HELD_EPOCH = range(7)


class Report(NamedTuple):
    epoch: int
    finished: bool


class Mailbox:
    """A worker's `iteration` counts those that it has begun before."""

    def __init__(self) -> None:
        self._seen = [0, 0, 0, -1, 0, 0] + [-1, 0, 0, 0, 0, 0, 0] * len(_HALVES)
        self._detach()
        _MAILBOXES.add(self)

    def order(self, epoch: int) -> None:
        """Tell persistent workers their next epoch. Earlier reports are void from now on."""
        if get_worker_info() is None:
            self._look()
            self._cells[_ORDERED_EPOCH] = epoch
            self._cells[_ORDERS] += 1

    def hold_orders(self, iteration: int) -> None:
        """In a worker that begins that iteration: fix which orders it and its siblings obey."""
        at, cells = _HALVES[iteration % 2], self._cells
        cells[at + _HELD_ORDERS], cells[at + _HELD_EPOCH] = self._orders_for(iteration)
        cells[at + _HELD_FOR] = self._name(iteration)

    def new_order(self, iteration: int) -> int | None:
        """In a worker: the epoch ordered for that iteration since it last asked."""
        orders, epoch = self._orders_for(iteration)
        if orders <= self._seen[_ORDERS]:
            return None
        self._seen[_ORDERS] = orders
        return epoch

    def report(self, iteration: int, epoch: int, finished: bool) -> None:
        """In a worker: say which epoch it has taken."""
        serial = self._serial(iteration)
        at, cells = _HALVES[serial % 2], self._cells
        cells[at + _REPORTED_EPOCH], cells[at + _FINISHED] = epoch, finished
        cells[at + _SERIAL], cells[at + _ANSWERS] = serial, self._seen[_ORDERS]

    def report_failure(self, iteration: int) -> None:
        """In a worker: say that it has lost its share of that iteration."""
        cells = self._cells
        cells[_FAILED_SERIAL], cells[_FAILED_ANSWERS] = self._serial(iteration), self._seen[_ORDERS]

    def has_failed(self, before: int | None = None) -> bool:
        """Whether a worker has failed since the last order, in an iteration `before` that one."""
        cells = self._cells
        failed: bool = cells[_FAILED_ANSWERS] == self._seen[_ORDERS]
        return failed and (before is None or cells[_FAILED_SERIAL] < self._serial(before))

    def report_restore(self, first_present: int) -> None:
        """A state was loaded, which makes up for a failure and outdates running workers."""
        self._cells[_FAILED_ANSWERS], self._cells[_FIRST_PRESENT] = -1, first_present
        if get_worker_info() is None:
            self._cells[_RESTORES] += 1

    @property
    def restores(self) -> int:
        """How many states the main process has loaded."""
        return int(self._cells[_RESTORES])

    @property
    def first_present(self) -> int:
        """`History.first_present` of the state that any process loaded last."""
        return int(self._cells[_FIRST_PRESENT])

    def last_report(self) -> Report | None:
        """What workers have done since the last order. A worker is told only once."""
        self._look()
        seen, report = self._seen, None
        for at in sorted(_HALVES, key=lambda at: seen[at + _SERIAL]):
            if seen[at + _ANSWERS] == seen[_ORDERS]:
                report = Report(seen[at + _REPORTED_EPOCH], bool(seen[at + _FINISHED]))
            seen[at + _ANSWERS] = -1
        return report

    def _orders_for(self, iteration: int) -> tuple[int, int]:
        at, cells = _HALVES[iteration % 2], self._cells
        # Read first: if no sibling has begun even afterwards, these were given in time.
        live = cells[_ORDERS], cells[_ORDERED_EPOCH]
        if cells[at + _HELD_FOR] != self._name(iteration):
            return live
        return cells[at + _HELD_ORDERS], cells[at + _HELD_EPOCH]

    def _serial(self, iteration: int) -> int:
        """The iteration's number, counted on from earlier workers, which may still be running."""
        return max(self._seen[at + _SERIAL] for at in _HALVES) + 1 + iteration

    def _name(self, iteration: int) -> int:
        """An id of the iteration that only siblings share: their seeds differ by their numbers."""
        worker = get_worker_info()
        return hash((worker.seed - worker.id if worker else 0, self._serial(0), iteration))

    def _look(self) -> None:
        if get_worker_info() is not None:
            return
        if self._owner != os.getpid():
            self._detach()
        self._seen = list(self._cells)

    def _detach(self) -> None:
        """Give this copy its own memory. Only a worker's copy shares the original's."""
        self._cells: Any = RawArray("q", self._seen)
        self._owner = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        self._look()
        cells = self._cells if get_spawning_popen() else None
        return {"_cells": cells, "_seen": self._seen, "_owner": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._cells is None:
            self._detach()
        _MAILBOXES.add(self)


def _look_at_all() -> None:
    for mailbox in list(_MAILBOXES):
        mailbox._look()


_MAILBOXES: "WeakSet[Mailbox]" = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_look_at_all)
