"""An epoch's list of batches: a pure function of the items, the settings and the epoch.

Every epoch has the same number of batches, although a token budget makes the natural number vary.
Schedulers, Trainer and Lightning ask for the length once, and would cut a longer epoch short
without a word. So the number is fixed a little above the natural one, and an epoch that needs
fewer splits its largest batches.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wds_load.errors import UsageError, whole_number
from wds_load.format.lazy import cached_property
from wds_load.format.spans import Ints
from wds_load.sampling.balance import Costs, batch_costs, item_costs
from wds_load.sampling.batch_list import Batches
from wds_load.sampling.batching import cut, dealt_rows, packed_rows, sorted_batches
from wds_load.sampling.limits import Limits
from wds_load.sampling.pools import (
    Items,
    fixed_lanes,
    fresh_runs,
    generator,
    interleave,
    place_type,
    pool_bounds,
)

# Raise this when the same arguments would give another order: saved states record it.
PLAN_VERSION = 2
DEFAULT_POOL_BYTES = 256 << 20
# By default a pool is drawn from runs of this size, but never from fewer or more than these.
_RUN_BYTES, _FEWEST_RUNS, _MOST_RUNS = 4 << 20, 16, 64
# Under `global_batches` a rank reads several stretches at once, and this many pools fit its buffer.
_POOLS_A_BUFFER = 4
# Ranks start anywhere in the list of batches. One long stride could put them all in phase.
_STRIDE_BATCHES = 4
_REDRAWS = 12

#: From the index's counts, by name, to each sample's cost.
CostFunction = Callable[[Mapping[str, Ints]], ArrayLike]


@dataclass(frozen=True)
class OrderSettings:
    limits: Limits
    seed: int = 0
    shuffle: bool = True
    lanes: int | None = None
    pool_bytes: int = DEFAULT_POOL_BYTES
    balance: bool = False
    global_batches: int | None = None
    version: int = PLAN_VERSION

    @classmethod
    def of(
        cls,
        limits: Limits,
        seed: int,
        shuffle: bool,
        lanes: int | None,
        pool_bytes: int,
        balance: bool | CostFunction | None = None,
        global_batches: int | None = None,
    ) -> "OrderSettings":
        """Check a user's arguments, and make the settings from them."""
        if not (balance is None or isinstance(balance, bool) or callable(balance)):
            raise UsageError(f"balance is {balance!r}: give True, False or a function of counts")
        if balance and not shuffle:
            raise UsageError("balance changes the stored order, which shuffle=False keeps")
        return cls(
            limits,
            whole_number("seed", seed, -(1 << 63)),
            bool(shuffle),
            None if lanes is None else whole_number("lanes", lanes),
            whole_number("pool_bytes", pool_bytes),
            bool(limits.pack and shuffle if balance is None else balance),
            None if global_batches is None else whole_number("global_batches", global_batches),
        )

    def in_version(self, version: int) -> "OrderSettings":
        """The same arguments as that version of the order understands them."""
        if version > 1:
            return self
        older: dict[str, Any] = {"balance": False, "global_batches": None, "version": 1}
        return replace(self, lanes=self.lanes or _FEWEST_RUNS, **older)


class Planner:
    """`era` names a part of a large dataset. With `count`, every epoch has that many batches."""

    def __init__(
        self, items: Items, settings: OrderSettings, era: int = 0, count: int | None = None
    ) -> None:
        self.items, self.settings = items, settings
        self._era, self._count = (era,) if era else (), count
        # Counting draws the first epoch, which is kept until an epoch is asked for.
        self._first: Batches | None = None

    @cached_property
    def count(self) -> int:
        """The number of batches in every epoch."""
        limits, items = self.settings.limits, self.items
        if self._count is not None:
            return self._count
        longest = int(limits.padded(items.lengths.max(keepdims=True), items.sides)[0])
        widest = (limits.batch_size or len(items)) * longest * items.sides
        if limits.batch_size and widest <= (limits.token_budget or widest):
            return -(-len(items) // limits.batch_size)
        self._first = self._draw(0, 0)
        if not self.settings.shuffle:
            return len(self._first)
        # More draws where they are cheap: a small dataset's number varies the most.
        draws = range(1, min(4, 200_000 // len(items)))
        most = max([len(self._first), *(len(self._draw(0, attempt)) for attempt in draws)])
        return min(len(items), most + math.isqrt(most) // 8)

    def epoch(self, epoch: int) -> Batches:
        count, first, self._first = self.count, self._first, None
        if epoch and self.settings.shuffle:
            first = None
            for attempt in range(_REDRAWS if self._count is None else 2):
                if len(batches := self._draw(epoch, attempt)) <= count:
                    return batches.split_to(count)
        # The first epoch's batches were counted, so they also serve one that is this unlucky.
        batches = first or self._draw(0, 0)
        if len(batches) > count:
            batches = self._squeezed(epoch, len(batches) / count)
        return batches.split_to(count)

    def costs(self, batches: Batches) -> Costs | None:
        """What `balance` sorts those batches by, or `None` without it."""
        if not self.settings.balance:
            return None
        return batch_costs(batches, self.items, self.settings.limits)[1]

    def _squeezed(self, epoch: int, excess: float) -> Batches:
        """Where a count was only estimated, and too low: larger batches, so that none is lost."""
        limits = self.settings.limits
        budget = float(limits.token_budget or 0)
        while excess > 1:
            budget = math.ceil(budget * excess * 1.01)
            wider = replace(limits, token_budget=budget)
            batches = self._draw(epoch, 0, wider)
            excess = len(batches) / self.count
        warnings.warn(
            f"a part of the dataset fills batches worse than the part that was measured, so its "
            f"batches hold up to {budget} tokens, and not token_budget={limits.token_budget}",
            stacklevel=2,
        )
        return batches

    def _draw(self, epoch: int, attempt: int, wider: Limits | None = None) -> Batches:
        items, settings = self.items, self.settings
        limits, padded = wider or settings.limits, settings.limits.padded
        if not settings.shuffle:
            order = np.arange(len(items), dtype=place_type(len(items)))
            sizes = cut(padded(items.lengths, items.sides), limits, items.sides)
            edges = pool_bounds(items.sizes, settings.pool_bytes, 1)
            return Batches(order, np.cumsum(sizes) - sizes, np.cumsum(sizes), edges[1:])

        rng = generator("order", settings.seed, epoch, attempt, *self._era)
        order, edges = self._pools(limits, rng)
        stride = None if settings.balance or settings.version == 1 else _STRIDE_BATCHES
        found, start = [], 0
        for number in range(1, len(edges)):
            pool = order[start : edges[number]]
            lengths = padded(items.lengths[pool].astype(np.int64), items.sides)
            if not limits.pack:
                inner, sizes = sorted_batches(lengths, limits, items.sides, stride, rng)
            elif limits.token_budget is None:
                inner, sizes = dealt_rows(item_costs(items, pool), limits.batch_size or 1, rng)
            else:
                carried = int(edges[number - 1]) - start
                inner, sizes = packed_rows(lengths, carried, limits, items.sides, rng)
                # The last row is seldom full, so its samples join the next pool.
                if number + 1 < len(edges) and sizes[-1] != limits.batch_size:
                    sizes = sizes[:-1]
            pool[:] = pool[inner]
            found.append(sizes)
            start += int(sizes.sum())
        sizes = np.concatenate(found)
        pool_ends = np.cumsum([pool_sizes.sum() for pool_sizes in found])
        return Batches(order, np.cumsum(sizes) - sizes, np.cumsum(sizes), pool_ends)

    def _pools(self, limits: Limits, rng: np.random.Generator) -> tuple[Ints, Ints]:
        """All items, a pool after another, and the pools' edges."""
        items, settings = self.items, self.settings
        size = max(1, settings.pool_bytes // (_POOLS_A_BUFFER if settings.global_batches else 1))
        lanes = settings.lanes or min(max(size // _RUN_BYTES, _FEWEST_RUNS), _MOST_RUNS)
        pools = -(-int(items.sizes.sum(dtype=np.int64)) // size)
        cut_ring = fixed_lanes if settings.version == 1 else partial(fresh_runs, pools, rng)
        order = interleave(items, lanes, cut_ring, rng)
        # A pool is never smaller than a full batch of the longest samples, however few its bytes.
        longest = int(items.lengths.max()) * items.sides
        fitting = max(1, limits.token_budget // max(1, longest)) if limits.token_budget else None
        multiple = min(rows for rows in (limits.batch_size, fitting) if rows)
        return order, pool_bounds(items.sizes[order], size, multiple)
