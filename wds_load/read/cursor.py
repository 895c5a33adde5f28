"""Where a loader is, and where its next iteration starts.

Each iteration is the next epoch, unless a place was just restored or an epoch just chosen. A
restored place at the very end of an epoch leads to the next, unless its own epoch was chosen too:
`for epoch in range(saved, n): loader.set_epoch(epoch)` must not see the next one twice.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from torch.utils.data import get_worker_info

from wds_load.frameworks.workers import INSIDE_AN_EPOCH, Noticeboard, Report
from wds_load.order.epoch import Planner
from wds_load.order.position import Position, StateError, epoch_number
from wds_load.order.ranks import Division, Stint, divide_after

_TOO_LATE = "a state was loaded after the persistent workers had started: make a new DataLoader"


class Timetable:
    """The division of any epoch on one world size and accumulation. It keeps the latest."""

    def __init__(self, planner: Planner, world_size: int, accumulate: int, tail: str) -> None:
        self.planner, self._shape = planner, (world_size, accumulate, tail)
        self._latest: tuple[tuple[int, tuple[Stint, ...]], Division] | None = None

    def division(self, position: Position) -> Division:
        epoch, past = key = position.epoch, position.past
        latest = self._latest
        if latest is None or latest[0] != key:
            batches, seed = self.planner.epoch(epoch), self.planner.settings.seed
            latest = self._latest = key, divide_after(batches, past, *self._shape, (seed, epoch))
        return latest[1]

    def steps(self, position: Position) -> int:
        """Of the stint under way, from its start."""
        return self.division(position).steps if position.past else self.epoch_steps

    @cached_property
    def epoch_steps(self) -> int:
        """Of any epoch that is taken on this world size and accumulation throughout."""
        if self._latest is not None and not self._latest[0][1]:
            return self._latest[1].steps
        return self.division(Position()).steps


@dataclass
class Run:
    """One iteration. It counts its own steps, so an older one that lives on disturbs nothing."""

    start: Position
    step: int
    stride: int = 1
    #: Raised at the first step: an error in `iter` would kill a persistent worker unexplained.
    refusal: str = ""


class Cursor:
    def __init__(self, timetable: Timetable) -> None:
        self._timetable, self._board = timetable, Noticeboard()
        self._run = Run(Position(), 0)
        # Whether the next iteration starts at `_run`, and whether it must stay in that epoch.
        self._pending, self._pinned = True, False
        # What workers last said, if they have had the loader since it was last moved.
        self._lent: Report | None = None
        self._refusal = ""
        # How many a worker has begun. Its first starts where the copy stood, whatever is ordered.
        self._iterations = 0
        #: Whether the place is one worker's own next step, and not the whole rank's.
        self.of_worker = False

    @property
    def position(self) -> Position:
        self._catch_up()
        if self._lent:
            raise StateError(
                "DataLoader workers are reading this loader, and only the training loop knows how "
                "many batches it has taken: save loader.state_dict(after=batch), or use "
                "StatefulDataLoader"
            )
        return replace(self._run.start, steps=self._run.step)

    @property
    def current(self) -> Position:
        """The start of the stint under way or, after an epoch's last batch, of the next epoch."""
        self._catch_up()
        start = self._run.start
        return Position(start.epoch + 1) if self._finished() else replace(start, steps=0)

    def choose(self, epoch: int) -> None:
        self._catch_up()
        kept = self._pending and epoch == self._run.start.epoch
        self._move(self.position if kept else Position(epoch), pinned=True)

    def suggest(self, epoch: int) -> None:
        """Choose an epoch unless the loader has moved or been restored, and so knows better."""
        self._catch_up()
        if self._pending and self.position == Position():
            self.choose(epoch_number("epoch", epoch))

    def restore(self, position: Position, of_worker: bool) -> None:
        self._catch_up()
        # StatefulDataLoader restores only once it is iterated, so after any `set_epoch`.
        chosen = self._run.start.epoch if self._pinned else None
        if of_worker and chosen not in (None, position.epoch):
            self._refusal = (
                f"set_epoch({chosen}) was called, and the restored workers are still in epoch "
                f"{position.epoch}: go on from that epoch, even if its last batch has been taken"
            )
        else:
            self._move(position, pinned=chosen == position.epoch)
            self.of_worker = of_worker
            # Workers restored to an epoch's end are replaced at once, perhaps before they begin.
            if of_worker:
                self._report_if_last()

    def begin(self) -> Run:
        start = self._upcoming()
        self._board.order(start.epoch + 1)
        self._run, self._pending, self._pinned = Run(start, start.steps), False, False
        self._lent = None
        return self._run

    def begin_share(self, worker: int, workers: int) -> Run:
        """A worker takes every `workers`-th step: the order in which DataLoader asks them."""
        self.leave(self._run)
        self._board.hold_orders(self._iterations)
        self._catch_up()
        if self._pending and self.of_worker:
            start, first = self._run.start, self._run.step
        else:
            start = self._upcoming()
            first = start.steps + worker
        self._iterations += 1
        if refusal := self._refusal:
            self._refusal = refusal if refusal == _TOO_LATE else ""
            return Run(self._run.start, 0, workers, refusal)
        self._run = Run(start, first, workers)
        self._pending, self._pinned, self.of_worker = False, False, True
        self._report_if_last()
        return self._run

    def report(self, run: Run, finished: bool = False) -> None:
        # A restored worker reports just before its first iteration.
        self._board.report(max(self._iterations - 1, 0), run.start.epoch, finished)

    def leave(self, run: Run) -> None:
        """A worker's state between iterations is the next epoch, wherever it stopped."""
        if run is self._run and not self._pending:
            self._move(Position(run.start.epoch + 1), pinned=False)

    def retry(self, run: Run) -> None:
        """After a failure, iterating again goes on with the batch that failed."""
        if run is self._run:
            self._pending = True

    def _report_if_last(self) -> None:
        """The last worker is made last, so no sibling is born after its report."""
        worker = get_worker_info()
        if worker is not None and worker.id == worker.num_workers - 1:
            self.report(self._run)

    def _upcoming(self) -> Position:
        self._catch_up()
        if self._pending and not self._finished():
            return self.position
        return Position(self._run.start.epoch + 1)

    def _finished(self) -> bool:
        if self._lent:
            return self._lent.finished
        run = self._run
        begun = bool(run.step or run.start.past)
        return begun and not self._pinned and run.step >= self._timetable.steps(run.start)

    def _move(self, position: Position, pinned: bool) -> None:
        self._run, self._pending, self._pinned = Run(position, position.steps), True, pinned
        self._lent, self.of_worker = None, False
        self._board.order(INSIDE_AN_EPOCH if position.steps or position.past else position.epoch)

    def _catch_up(self) -> None:
        """Take in what workers have done or, in a worker between iterations, what was ordered."""
        if report := self._board.last_report():
            if get_worker_info() is not None:
                self._move(Position(report.epoch + 1), pinned=False)
                return
            if report.epoch != self._run.start.epoch:
                self._run = Run(Position(report.epoch), 0)
            self._pending, self._pinned, self._lent = False, False, report
        elif self._iterations and self._pending:
            order = self._board.new_order(self._iterations)
            if order == INSIDE_AN_EPOCH:
                self._refusal = _TOO_LATE
            elif order is not None:
                self._refusal = ""
                self._move(Position(order), pinned=True)
