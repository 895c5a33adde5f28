"""A loader in `DataLoader` workers, each of which takes every n-th step of the epoch.

The original and the workers' copies each have a cursor, and keep in step through a `Mailbox`.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from wds_load.errors import StateError
from wds_load.frameworks.mailbox import INSIDE_AN_EPOCH, Mailbox, Report
from wds_load.reading.epochs import Epochs, History
from wds_load.sampling.cursor import Cursor
from wds_load.sampling.position import Position

T = TypeVar("T")
#: From a position and a stride to those steps' batches, up to the epoch's end.
_Read = Callable[[Position, int], Generator[T, None, None]]

_TOO_LATE = "a state was loaded after the DataLoader's workers had started: make a new DataLoader"
_FAILED = (
    "a DataLoader worker failed, and only the training loop knows how many batches it had taken. "
    "To go on, call loader.load_state_dict(loader.state_dict(after=batch)) with the last of them "
    "and make a new DataLoader; to start an epoch from its beginning, call loader.set_epoch"
)


def worker_place() -> tuple[int, int]:
    """This process's number among a rank's DataLoader workers, and how many there are."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


class WorkerCursor(Cursor):
    """A cursor that also works in and around workers. `shape` is for messages."""

    def __init__(self, epochs: Epochs, shape: str) -> None:
        super().__init__(epochs.is_end)
        self._epochs, self._mailbox, self._shape = epochs, Mailbox(), shape
        # What workers last said, if they have had the loader since it was last moved.
        self._report: Report | None = None
        # Raised at the first step: an error in `iter` would kill a persistent worker unexplained.
        self._refusal = ""
        # How many a worker has begun. Its first starts where the copy stood, whatever is ordered.
        self._iterations = 0
        # Whether the position is one worker's own next step, and not the whole rank's.
        self._of_worker = False
        self._history = History()

    @property
    def position(self) -> Position:
        self._sync()
        if self._report:
            raise StateError(
                "DataLoader workers are reading this loader, and only the training loop knows how "
                "many batches it has taken: save loader.state_dict(after=batch), or use "
                "StatefulDataLoader"
            )
        return self._position

    @property
    def current(self) -> Position:
        self._sync()
        if not self._report:
            return super().current
        finished = self._report.finished and not self._mailbox.has_failed()
        return self._upcoming() if finished else self._position

    @property
    def unknown_epochs(self) -> int:
        """How many first epochs were of an edition that only restored workers were told of."""
        first = self._mailbox.first_present
        return first if first > self._history.first_present else 0

    @property
    def history(self) -> History:
        """That of the loaded state. Of one that only workers loaded, it has the later epochs."""
        first = self.unknown_epochs
        return History(Position(first), since=first) if first else self._history

    def choose(self, epoch: int) -> None:
        self._sync()
        super().choose(epoch)

    def suggest(self, epoch: int) -> None:
        self._sync()
        super().suggest(epoch)

    def extra_state(self) -> dict[str, str]:
        """Names the worker whose position this is: StatefulDataLoader saves one for each."""
        return {"worker": self._describe()} if self._of_worker else {}

    def load(self, history: History, state: Mapping[str, Any]) -> None:
        """Check and restore the position that was saved in that state."""
        position, worker = history.loaded, state.get("worker")
        if worker not in (None, self._describe()):
            raise StateError(
                f"the saved state is of {worker}, and this is {self._describe()}: to change "
                "any of these, save loader.state_dict(after=batch) and not the DataLoader's state"
            )
        # A worker's next step may lie past the end.
        self._epochs.sampler(position).check(position._replace(steps=0) if worker else position)
        self._sync()
        self._history = history
        self._mailbox.report_restore(history.first_present)
        # StatefulDataLoader restores only once it is iterated, so after any `set_epoch`.
        if worker and self._chosen_epoch not in (None, position.epoch):
            self._refusal = (
                f"set_epoch({self._chosen_epoch}) was called, and the restored workers are still "
                f"in epoch {position.epoch}: go on from that epoch, even if its last batch has "
                "been taken"
            )
            return
        self.restore(position)
        self._of_worker = bool(worker)
        # Workers restored to an epoch's end are replaced at once, perhaps before they begin.
        if worker:
            self._report_if_last()

    def batches(self, read: _Read[T]) -> Iterator[T]:
        """One iteration, or in a worker its share of one."""
        if get_worker_info() is None:
            return self.iterate(lambda start: read(start, 1))
        # At once, because StatefulDataLoader saves a worker's state before its first batch.
        refusal = self._begin_share()
        return self._share(read, self._position, self._iterations, self._mailbox.restores, refusal)

    def _begin_share(self) -> str:
        """Go to this worker's first step, or return the reason why it cannot."""
        self._leave()
        self._mailbox.hold_orders(self._iterations)
        self._sync()
        failed = self._mailbox.has_failed(before=self._iterations)
        self._iterations += 1
        if refusal := self._refusal or (_FAILED if failed else ""):
            self._refusal = refusal if refusal == _TOO_LATE else ""
            return refusal
        if not self._of_worker:
            self._position = self._upcoming().after(worker_place()[0])
        self._start, self._pinned, self._of_worker = None, False, True
        self._report_if_last()
        return ""

    def _share(
        self, read: _Read[T], position: Position, iteration: int, restores: int, refusal: str
    ) -> Iterator[T]:
        if refusal:
            raise StateError(refusal)
        worker, stride = worker_place()
        if worker == 0:
            self._tell(position.epoch)
        try:
            with closing(read(position, stride)) as batches:
                for batch in batches:
                    if self._mailbox.restores != restores:
                        raise StateError(_TOO_LATE)
                    position = position.after(stride)
                    # An abandoned iteration that lives on must not move a later one.
                    if iteration == self._iterations and self._start is None:
                        self._position = position
                    yield batch
            self._tell(position.epoch, finished=True)
        except Exception:
            self._tell(position.epoch)
            self._mailbox.report_failure(iteration - 1)
            raise
        finally:
            if iteration == self._iterations:
                self._leave()

    def _leave(self) -> None:
        """A worker's state between iterations is the next epoch, wherever it stopped."""
        if self._start is None:
            self._move(self._upcoming())

    def _tell(self, epoch: int, finished: bool = False) -> None:
        # A restored worker reports just before its first iteration.
        self._mailbox.report(max(self._iterations - 1, 0), epoch, finished)

    def _report_if_last(self) -> None:
        """The last worker is made last, so no sibling is born after its report."""
        worker = get_worker_info()
        if worker is not None and worker.id == worker.num_workers - 1:
            self._tell(self._position.epoch)

    def _describe(self) -> str:
        worker = get_worker_info()
        process = f"worker {worker.id} of {worker.num_workers}" if worker else "the main process"
        return f"{process} with {self._shape}"

    def _sync(self) -> None:
        """The main process reads the workers' progress, and an idle worker reads `set_epoch`."""
        if report := self._mailbox.last_report():
            if get_worker_info() is not None:
                self._move(Position(report.epoch + 1))
                return
            if report.epoch != self._position.epoch:
                self._position = Position(report.epoch)
            self._start, self._pinned, self._report = None, False, report
        elif self._iterations and self._start is not None:
            order = self._mailbox.new_order(self._iterations)
            if order == INSIDE_AN_EPOCH:
                self._refusal = _TOO_LATE
            elif order is not None:
                self._refusal = ""
                self._move(Position(order), pinned=True)

    def _begin(self) -> Position:
        self._sync()
        if self._mailbox.has_failed():
            raise StateError(_FAILED)
        return super()._begin()

    def _take_over(self, position: Position) -> None:
        super()._take_over(position)
        self._report = None
        if self._start is None:
            self._mailbox.order(position.epoch + 1)

    def _move(self, position: Position, pinned: bool = False) -> None:
        super()._move(position, pinned)
        self._report, self._of_worker = None, False
        self._mailbox.order(
            INSIDE_AN_EPOCH if position.begun or position.edition else position.epoch
        )
