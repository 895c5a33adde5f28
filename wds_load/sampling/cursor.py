"""Where a loader is, and the one rule by which that moves.

A loop goes on where `state_dict()` says, and after an epoch's last batch comes the next epoch.
An iterator that is dropped after its first batch, with no optimizer step, has only looked.
A loop over held-out samples alone starts its epoch afresh, so that evaluations stay comparable.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, Generic, Protocol, Self, TypeVar

from wds_load.errors import StateError, UsageError
from wds_load.sampling.ranks import UpdateShape
from wds_load.sampling.source import Source, Step

# So many looks in a row at one batch are a training loop that makes an iterator for each step.
MOST_LOOKS = 100


class Position(Protocol):
    """A point between two steps. It is the same on every rank."""

    @property
    def epoch(self) -> int: ...

    @property
    def step(self) -> int:
        """The steps that were taken in its epoch."""

    def after(self, steps: int) -> Self: ...

    def start_of(self, epoch: int) -> Self: ...


P = TypeVar("P", bound=Position)
T = TypeVar("T")


class Sampler(Protocol[P]):
    """A pure generator of steps. `EpochSampler` and `MixtureSampler` are the two there are."""

    shape: UpdateShape
    start: P
    #: Whether each step has its update's totals from the index.
    knows_totals: bool

    @property
    def sources(self) -> list[Source]: ...

    @property
    def fingerprint(self) -> str:
        """Names all that decides the batches, beside the position."""

    def steps(self, position: P, rank: int, stride: int = 1) -> Iterator[Step]:
        """Every `stride`-th step of that rank, from the position to its epoch's end."""

    def is_end(self, position: P) -> bool: ...

    def following(self, position: P) -> P:
        """Where a loop goes on after that position's epoch."""

    def steps_into_update(self, position: P) -> int: ...

    def save(self, position: P) -> dict[str, Any]: ...

    def load(self, saved: Mapping[str, Any]) -> P: ...


class Cursor(Generic[P]):
    """The position that all loops over a loader share. With `is_held_out`, each starts afresh."""

    def __init__(self, sampler: Sampler[P], is_held_out: bool) -> None:
        self._sampler = sampler
        self._is_held_out = is_held_out
        self._position = sampler.start
        #: Counts the changes of `_position`, so that a loop knows when something else moved it.
        self.moves = 0
        self._is_restored = False
        # The start of the epoch that `set_epoch` chose, and whether no loop has moved since.
        self._chosen: P | None = None
        self._is_choice_latest = False
        # The positions after the first batches of loops that may yet be dropped.
        self._first_batches: list[P] = []
        self._looks = 0

    @property
    def position(self) -> P:
        """After the last batch that counts, or at the start of an epoch that was just chosen."""
        if self._first_batches:
            return self._first_batches[-1]
        return self.next_start() if self._is_choice_latest else self._position

    def current(self) -> P:
        """A position in the epoch under way or, after an epoch's last batch, in the next."""
        position = self.position
        if not self._sampler.is_end(position):
            return position
        return self._sampler.following(position) if self._first_batches else self.next_start()

    def next_start(self) -> P:
        """Where a new loop begins."""
        position = self._position
        is_end = self._sampler.is_end(position)
        if self._chosen is not None and self._chosen.epoch != position.epoch:
            return self._chosen
        if is_end and self._chosen is not None:
            # `for epoch in range(saved, n): set_epoch(epoch)` must not repeat the saved one.
            return position if self._is_restored else self._chosen
        if is_end:
            return self._sampler.following(position)
        if self._is_held_out and not self._is_restored:
            return position.start_of(position.epoch)
        return position

    def choose(self, epoch: int) -> None:
        """Make that the next loop's epoch. A position inside it is kept."""
        if self._is_restored and epoch < self._position.epoch and not self._is_held_out:
            raise StateError(
                f"set_epoch({epoch}) would discard the state that was just loaded, which is in "
                f"epoch {self._position.epoch}: loop over range(loader.epoch, epochs) or, to go "
                "back on purpose, make a new loader"
            )
        self._chosen = self._position.start_of(epoch)
        self._is_choice_latest = True
        self._first_batches = []
        self._looks = 0

    def begin_whole_epoch(self, epoch: int) -> None:
        """For Lightning, which counts epochs itself, and leaves a loop when it has had enough."""
        position = self.current()
        if self._chosen is not None:
            return
        if epoch > position.epoch:
            self.choose(epoch)
        elif position.step and not self._is_restored and not self._is_held_out:
            self.choose(position.epoch + 1)

    def restore(self, position: P) -> None:
        """Go to a loaded state's position. A loop that is running goes there too."""
        self._move(position)
        self._is_restored = True
        if self._chosen is not None and self._chosen.epoch != position.epoch:
            self._chosen = None

    def loop(self, read: Callable[[P], Generator[T, None, None]]) -> Generator[T, None, None]:
        """One loop's batches. `read` gives the rest of an epoch from a position."""
        position = self.next_start()
        choice = self._chosen
        moves = self.moves
        is_first = True
        while True:
            with closing(read(position)) as batches:
                for batch in batches:
                    position = position.after(1)
                    if is_first:
                        is_first = False
                        yield from self._offer_first(batch, position, choice)
                        if self.moves == moves or self._position == position:
                            moves = self._begin(position, choice)
                    else:
                        moves = self._move(position)
                        yield batch
                    if self.moves != moves:
                        break
                else:
                    if is_first:
                        self._begin(position, choice)
                    return
            # A loaded state or another loop has moved the position, and this loop follows it.
            own_epoch, position = position.epoch, self._position
            if self._sampler.is_end(position):
                if position.epoch == own_epoch:
                    self._move(position)
                    return
                position = self._sampler.following(position)
            moves = self.moves

    def _offer_first(
        self, batch: T, after: P, choice: P | None, outlives_loop: bool = False
    ) -> Generator[T, None, None]:
        """Yield a loop's first batch, which counts while that loop lives, or once trained on."""
        self._looks += 1
        if self._looks > MOST_LOOKS and not self._is_held_out:
            self._looks = 0
            raise UsageError(
                f"{MOST_LOOKS} iterators in a row were dropped after their first batch, so each "
                "gave the same one. To go through the batches, keep one: batches = iter(loader), "
                "and then next(batches). To use one batch again and again, keep that batch."
            )
        offered = [] if outlives_loop else self._first_batches
        offered.append(after)
        moves = self.moves

        def count_as_trained() -> None:
            if self.moves == moves:
                is_later_choice = self._chosen is not choice
                self._begin(after, choice)
                self._is_choice_latest = is_later_choice

        try:
            with self._on_optimizer_step(count_as_trained):
                yield batch
        finally:
            offered.remove(after)

    def _on_optimizer_step(self, note: Callable[[], None]) -> AbstractContextManager[object]:
        """Within it, each step of any optimizer calls `note`. Only a framework can tell."""
        return nullcontext()

    def _begin(self, position: P, choice: P | None) -> int:
        """A loop that began under that choice of epoch now counts."""
        if self._chosen is choice:
            self._chosen = None
        return self._move(position)

    def _move(self, position: P) -> int:
        self._position = position
        self._is_restored = self._is_choice_latest = False
        self._first_batches = []
        self._looks = 0
        self.moves += 1
        return self.moves
