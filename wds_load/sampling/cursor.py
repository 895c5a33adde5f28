"""Where a loader is, and where its next iteration starts.

Each iteration is the next epoch, unless a position was just restored or an epoch just chosen. A
restored position at the very end of an epoch leads to the next, unless its own epoch was chosen
too: `for epoch in range(saved, n): loader.set_epoch(epoch)` must not see the next one twice.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from wds_load.sampling.position import Position, epoch_number

T = TypeVar("T")


class Cursor:
    def __init__(self, is_end: Callable[[Position], bool]) -> None:
        self._is_end, self._position = is_end, Position()
        # Where the next iteration starts, if that was set, and whether it must stay in that epoch.
        self._start: Position | None = self._position
        self._pinned = False
        # The latest restored position. Iterations that began before it go there too.
        self._restored = self._position

    @property
    def position(self) -> Position:
        """After the last batch handed out, unless a position was restored or chosen since."""
        return self._position

    @property
    def current(self) -> Position:
        """A position in the epoch under way or, after an epoch's last batch, in the next."""
        return self._upcoming() if self._is_end(self._position) else self._position

    def choose(self, epoch: int) -> None:
        """Set the next iteration's epoch. A position in it that was just restored is kept."""
        start = self._start
        self._move(start if start and start.epoch == epoch else Position(epoch), pinned=True)

    def suggest(self, epoch: int) -> None:
        """Choose an epoch, unless the loader has already moved or been restored."""
        if self._start == Position():
            self.choose(epoch_number("epoch", epoch))

    def restore(self, position: Position) -> None:
        self._move(position, pinned=self._chosen_epoch == position.epoch)
        self._restored = position

    def iterate(
        self, read: Callable[[Position], Generator[T, None, None]]
    ) -> Generator[T, None, None]:
        """One iteration. `read` gives the rest of an epoch from a position."""
        position, restored = self._begin(), self._restored
        while True:
            with closing(read(position)) as batches:
                while self._restored is restored:
                    # An iteration that has no batch left does not claim the state.
                    if self._position is not position and not self._is_end(position):
                        self._take_over(position)
                    try:
                        batch = next(batches)
                    except StopIteration:
                        return
                    except Exception:
                        # Iterating again goes on with the batch that failed.
                        self._start = self._start or position
                        raise
                    position = self._position = position.after(1)
                    yield batch
            epoch, position = position.epoch, (restored := self._restored)
            if self._start is restored:
                self._start, self._pinned = None, False
            # The end of its own epoch ends the iteration. That of another leads into the next.
            if position.epoch != epoch and self._is_end(position):
                position = Position(position.epoch + 1)
            self._take_over(position)

    @property
    def _chosen_epoch(self) -> int | None:
        return self._start.epoch if self._start and self._pinned else None

    def _upcoming(self) -> Position:
        start = self._start
        if start and (self._pinned or not self._is_end(start)):
            return start
        return Position((start or self._position).epoch + 1)

    def _begin(self) -> Position:
        start = self._upcoming()
        self._start, self._pinned = None, False
        self._take_over(start)
        return start

    def _take_over(self, position: Position) -> None:
        """An iteration begins, or goes on after another has had the loader."""
        self._position = position

    def _move(self, position: Position, pinned: bool = False) -> None:
        self._position = self._start = position
        self._pinned = pinned
