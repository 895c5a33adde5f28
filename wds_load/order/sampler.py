"""Which batches each rank takes in any epoch, on one world size and accumulation."""

from wds_load.format.lazy import cached_property
from wds_load.order.epoch import Planner
from wds_load.order.position import Position, StateError
from wds_load.order.ranks import Division, Phase, divide_after


class Sampler:
    """It keeps the latest epoch's division, since planning one takes long."""

    def __init__(self, planner: Planner, world_size: int, accumulate: int, tail: str) -> None:
        self.planner, self._shape = planner, (world_size, accumulate, tail)
        self._latest: tuple[tuple[int, tuple[Phase, ...]], Division] | None = None

    def division(self, position: Position) -> Division:
        """The batches of that position's epoch, less those of earlier phases, among the ranks."""
        epoch, past = key = position.epoch, position.past
        latest = self._latest
        if latest is None or latest[0] != key:
            batches, seed = self.planner.epoch(epoch), self.planner.settings.seed
            latest = self._latest = key, divide_after(batches, past, *self._shape, (seed, epoch))
        return latest[1]

    def steps(self, position: Position) -> int:
        """The steps of that position's epoch since the world size last changed, taken or not."""
        return self.division(position).steps if position.past else self.epoch_steps

    @cached_property
    def epoch_steps(self) -> int:
        """The steps of an epoch in which the world size and accumulation do not change."""
        if (latest := self._latest) and not latest[0][1]:
            return latest[1].steps
        return self.division(Position()).steps

    def is_end(self, position: Position) -> bool:
        return bool(position.steps or position.past) and position.steps >= self.steps(position)

    def check(self, position: Position) -> None:
        """Refuse a saved position that lies beyond its epoch."""
        try:
            if position.steps <= self.division(position).steps:
                return
        except ValueError:
            pass
        raise StateError("the saved state is damaged: it counts more steps than an epoch has")
