"""`Loader`: one rank's batches, an epoch at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from wds_load.batch.batch import Batch
from wds_load.batch.collation import shape_batch
from wds_load.dataset import Dataset, Source
from wds_load.errors import DatasetError
from wds_load.plan.epoch import (
    DEFAULT_LANES,
    DEFAULT_POOL_BYTES,
    PLAN_VERSION,
    OrderSettings,
    Planner,
)
from wds_load.plan.limits import Limits, whole_number
from wds_load.plan.ranks import TAILS, Division, Stint, divide_after
from wds_load.position import Position, load_position, save_position
from wds_load.schedule import items_of, windows_of
from wds_load.selection import Names
from wds_load.stream import read_batches
from wds_load.subset import Subset
from wds_load.world import find_rank


@dataclass(frozen=True)
class _Planned:
    epoch: int
    past: tuple[Stint, ...]
    division: Division


class Loader(IterableDataset[Batch]):
    """Every rank takes the same number of steps, and together they see every sample once.

    Each iteration is the next epoch, unless `set_epoch` or `load_state_dict` has said otherwise.
    The order is a pure function of the dataset and these arguments: see `docs/loading.md`.
    """

    def __init__(
        self,
        source: Source,
        *,
        split: Names = "train",
        tasks: Names = None,
        subset: Subset | None = None,
        limit: Mapping[str, int] | None = None,
        batch_size: int | None = None,
        token_budget: int | None = None,
        pack: bool = False,
        buckets: bool | Sequence[int] = False,
        seed: int = 0,
        shuffle: bool = True,
        tail: str = "even",
        lanes: int = DEFAULT_LANES,
        pool_bytes: int = DEFAULT_POOL_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        accumulate: int = 1,
        max_sequence_tokens: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if tail not in TAILS:
            raise ValueError(f"tail is {tail!r}: choose from {', '.join(TAILS)}")
        self.rank, self.world_size = find_rank(rank, world_size)
        self.accumulate, self._tail = whole_number("accumulate", accumulate), tail
        settings = OrderSettings(
            Limits.of(batch_size, token_budget, pack, buckets),
            whole_number("seed", seed, -(1 << 63)),
            bool(shuffle),
            whole_number("lanes", lanes),
            whole_number("pool_bytes", pool_bytes),
        )
        chosen = Dataset(
            source,
            split=split,
            tasks=tasks,
            subset=subset,
            limit=limit,
            storage_options=storage_options,
        )
        self._catalog, self._rows = chosen._catalog, chosen._rows
        self._planner = Planner(items_of(self._catalog, self._rows), settings)
        if max_sequence_tokens is not None:
            self._refuse_longer(whole_number("max_sequence_tokens", max_sequence_tokens))
        self._identity = self._describe()
        self._planned: _Planned | None = None
        self._position = Position()
        # Whether the next iteration starts at `_position`, and whether it may move on from there.
        self._pending, self._pinned = True, False

    def __len__(self) -> int:
        """The steps of a whole epoch on any rank, counting those taken before a resume."""
        start = self._position
        if self._remaining(start) == 0 and start.past and not self._pinned:
            start = Position(start.epoch + 1)
        return start.steps_before + self._division(start).steps

    @property
    def epoch(self) -> int:
        """The epoch that is under way or, after its last batch, the next."""
        return self._position.epoch + (not self._pinned and self._finished(self._position))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A place in it that was just restored is kept."""
        epoch = whole_number("epoch", epoch, 0)
        if not self._pending or epoch != self._position.epoch:
            self._position = Position(epoch)
        self._pending = self._pinned = True

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, the same on every rank. It counts the batches that were handed out."""
        return save_position(self._position, self.world_size, self.accumulate, self._identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the next batch, on this or any other world size and accumulation."""
        position = load_position(state, self.world_size, self.accumulate, self._identity)
        if self._remaining(position) < 0:
            raise DatasetError("the saved state is damaged: it counts more steps than an epoch has")
        self._position, self._pending, self._pinned = position, True, False

    def __iter__(self) -> Iterator[Batch]:
        start = self._position
        if not self._pending or (not self._pinned and self._finished(start)):
            start = Position(start.epoch + 1)
        self._position, self._pending, self._pinned = start, False, False
        for batch in self._batches(start):
            self._position = replace(self._position, steps=self._position.steps + 1)
            yield batch

    def _batches(self, start: Position) -> Iterator[Batch]:
        catalog, division = self._catalog, self._division(start)
        text, visual = (
            division.update_totals(
                catalog.counts.column(name, self._rows), self.accumulate
            ).tolist()
            for name in ("text_targets", "visual_targets")
        )
        repeated = division.repeated[self.rank].tolist()
        mine = division.batches.take(division.grid[self.rank, start.steps :])
        with closing(read_batches(catalog, windows_of(mine, self._rows))) as stream:
            for step, samples in enumerate(stream, start.steps):
                batch = shape_batch(samples, self._planner.settings.limits)
                update, batch.micro_step = divmod(step, self.accumulate)
                batch.epoch, batch.step = start.epoch, start.steps_before + step
                batch.update_text_targets, batch.update_visual_targets = (
                    text[update],
                    visual[update],
                )
                batch.repeated, batch.geometry = repeated[step], catalog.manifest.vision.geometry
                yield batch

    def _division(self, position: Position) -> Division:
        epoch, past, planned = position.epoch, position.past, self._planned
        if planned is None or (planned.epoch, planned.past) != (epoch, past):
            batches, key = self._planner.epoch(epoch), (self._planner.settings.seed, epoch)
            division = divide_after(
                batches, past, self.world_size, self.accumulate, self._tail, key
            )
            planned = self._planned = _Planned(epoch, past, division)
        return planned.division

    def _remaining(self, position: Position) -> int:
        return self._division(position).steps - position.steps

    def _finished(self, position: Position) -> bool:
        return bool(position.steps or position.past) and self._remaining(position) == 0

    def _refuse_longer(self, limit: int) -> None:
        lengths = self._planner.items.lengths
        if len(over := np.flatnonzero(lengths > limit)):
            ids = self._catalog.keys.sample_ids(self._rows[over[:5]])
            raise DatasetError(
                f"{len(over)} samples are longer than max_sequence_tokens={limit}, such as "
                + ", ".join(f"{i} ({n} tokens)" for i, n in zip(ids, lengths[over], strict=False))
                + ": raise the limit, or build with a lower --max-sequence-length"
            )

    def _describe(self) -> dict[str, Any]:
        """All that decides the order. Another value for any of these makes a state meaningless."""
        settings, limits = self._planner.settings, self._planner.settings.limits
        return {
            "dataset": self._catalog.fingerprint,
            "samples": f"{len(self._rows)}:{hashlib.sha256(self._rows.data).hexdigest()[:12]}",
            "plan": PLAN_VERSION,
            "batch_size": limits.batch_size,
            "token_budget": limits.token_budget,
            "pack": limits.pack,
            "buckets": limits.buckets if isinstance(limits.buckets, bool) else [*limits.buckets],
            "seed": settings.seed,
            "shuffle": settings.shuffle,
            "tail": self._tail,
            "lanes": settings.lanes,
            "pool_bytes": settings.pool_bytes,
        }
