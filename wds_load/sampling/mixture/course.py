"""Where every key of a mixture is at any slot, from some standing on.

The way ahead is cut into *legs*, in each of which the shares are level. A leg ends where the
weights change, or where a key has had its last epoch.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from wds_load.sampling.mixture.places import Place
from wds_load.sampling.mixture.schedule import Schedule
from wds_load.sampling.mixture.weights import Shares, Weights, normalised

#: More slots than any run takes.
NEVER = 1 << 62


class Shape(NamedTuple):
    """How the ranks take an update."""

    world_size: int
    accumulate: int
    global_batches: int | None

    @property
    def slots(self) -> int:
        """The slots of an update."""
        return self.global_batches or self.accumulate

    @property
    def slot_batches(self) -> int:
        return 1 if self.global_batches else self.world_size

    def slot(self, micro_steps: int) -> int:
        """The slots done by then. With `global_batches`, an update counts only once it is whole."""
        update, within = divmod(micro_steps, self.accumulate)
        return update * self.slots + (0 if self.global_batches else within)


class Standing(NamedTuple):
    """All that the future needs to know of the past. `places` also has keys that were removed."""

    slot: int
    offsets: tuple[int, ...]
    places: Mapping[str, Place]


@dataclass(frozen=True)
class Leg:
    """The slots from `start.slot` up to `end`. `shares` are of batches."""

    start: Standing
    end: int
    shares: Shares
    schedule: Schedule


class Course:
    """The legs from `start` on. `batch_tokens` converts shares of tokens to shares of batches.

    When no key is left, the last leg fills its update with batches that count for nothing.
    """

    def __init__(
        self, start: Standing, weights: Weights, shape: Shape, batch_tokens: Mapping[str, float]
    ) -> None:
        self.weights, self.shape, self._batch_tokens = weights, shape, batch_tokens
        self._edges = [*(step * shape.slots for step in weights.edges()), NEVER]
        self.legs = [self._leg_from(start)]
        while self.legs[-1].shares and self.legs[-1].end < NEVER:
            self.legs.append(self._leg_from(self._within(self.legs[-1], self.legs[-1].end)))
        self._starts = [leg.start.slot for leg in self.legs]
        last = self.legs[-1]
        #: The slots from `spent` on only fill the last update, which is over at `end`.
        self.spent, self.end = NEVER if last.shares else last.start.slot, last.end

    def leg(self, slot: int) -> Leg:
        return self.legs[bisect_right(self._starts, slot) - 1]

    def standing(self, slot: int) -> Standing:
        return self._within(self.leg(slot), slot)

    def keys(self, first: int) -> Iterator[str]:
        """The key of each slot from that one on."""
        for leg, slots in self.between(first, self.end):
            yield from map(leg.schedule.key_at, slots)

    def between(self, first: int, last: int) -> Iterator[tuple[Leg, range]]:
        """The legs that those slots lie in, and the slots as each leg counts them."""
        legs = self.legs[bisect_right(self._starts, first) - 1 :]
        for leg in takewhile(lambda leg: leg.start.slot < last, legs):
            start = leg.start.slot
            yield leg, range(max(first, start) - start, min(last, leg.end) - start)

    def is_retired(self, key: str, epoch: int) -> bool:
        return epoch >= self.weights.max_epochs.get(key, NEVER)

    def retired(self, standing: Standing) -> list[str]:
        return [k for k in self.weights.keys if self.is_retired(k, standing.places[k].epoch)]

    def batch_weights(self, step: float, retired: Collection[str]) -> Shares:
        """The other keys' weights at that step, in batches."""
        shares = self.weights.at(step, retired)
        return {key: share / self._batch_tokens.get(key, 1) for key, share in shares.items()}

    def _leg_from(self, start: Standing) -> Leg:
        slots, piece = self.shape.slots, bisect_right(self._edges, start.slot)
        first, end = self._edges[piece - 1 : piece + 1]
        weights = self.batch_weights(((first + end) / slots - 1) / 2, self.retired(start))
        shares, keys = normalised(weights), self.weights.keys
        schedule = Schedule(dict.fromkeys(keys, 0.0) | (weights or {min(keys): 1}), start.offsets)
        length = end - start.slot if shares else -start.slot % slots
        for key in shares.keys() & self.weights.max_epochs.keys():
            left = start.places[key].batches_before(self.weights.max_epochs[key])
            length = _slots_for(schedule, key, -(-left // self.shape.slot_batches), length)
        places = {key: self._spread(p, shares.get(key, 0)) for key, p in start.places.items()}
        start = Standing(start.slot, start.offsets, places)
        return Leg(start, start.slot + length, shares, schedule)

    def _spread(self, place: Place, share: float) -> Place:
        """A key's place, divided into one stretch for each batch that it has at a time.

        With `global_batches` that follows its share, but not closely: each change adds to a state.
        """
        if not self.shape.global_batches:
            return place.divided(self.shape.world_size)
        width = max(1, int(share * self.shape.global_batches + 1e-6))
        near = place.width and (not share or abs(width - place.width) <= place.width / 8)
        return place if near else place.divided(width)

    def _within(self, leg: Leg, slot: int) -> Standing:
        slots, places = slot - leg.start.slot, dict(leg.start.places)
        turns = leg.schedule.turns(slots)
        for key in leg.shares:
            place = places[key].after_turns(turns[key], self.shape.slot_batches)
            # What only filled the last turn is not used up, in case the limit is raised later.
            limit = self.weights.max_epochs.get(key, NEVER)
            places[key] = place if place.epoch < limit else place.entering(limit)
        return Standing(slot, leg.schedule.offsets(slots), places)


def _slots_for(schedule: Schedule, key: str, turns: int, most: int) -> int:
    """The fewest slots in which the key has that many turns, or `most`."""
    if schedule.turns(most)[key] < turns:
        return most
    return bisect_right(range(most), turns - 1, key=lambda slots: schedule.turns(slots)[key])
