"""An update's totals of targets where the index cannot give them: after a transform or a view.

Each rank counts its own batches of the update. The sum over the ranks is one collective call, which
is made when the totals are first read. A batch that was only looked at causes none, since
the other ranks may never have seen it.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from wds_load.batch.batch import Batch, Totals
from wds_load.errors import UsageError
from wds_load.format.lazy import cached_property
from wds_load.format.sample import IGNORE_INDEX
from wds_load.frameworks.distributed import can_sum_over_ranks, in_worker, sum_over_ranks
from wds_load.sampling.ranks import UpdateShape

_TOTALS = ("update_text_targets", "update_visual_targets")


class Counted(NamedTuple):
    """What the loop gets for a planned `batch`, with its text and visual targets."""

    batch: Batch
    result: Any
    targets: tuple[int, int]
    #: Whether a transform changed those.
    is_changed: bool = False


@dataclass
class CountedTotals:
    """`own` are this rank's targets in the update, or `None` if this process has not seen it all.

    Where the ranks cannot be asked, `planned` stands in, unless it is known to be wrong.
    """

    own: tuple[int, int] | None
    world_size: int
    planned: Totals | None
    device: Any = None
    #: Whether the loop was dropped at its first batch. Then the other ranks are not asked.
    is_look: bool = False

    @property
    def text(self) -> int:
        return self._summed[0]

    @property
    def visual(self) -> int:
        return self._summed[1]

    @cached_property
    def _summed(self) -> list[int]:
        can_ask = self.world_size == 1 or (can_sum_over_ranks(self.world_size) and not in_worker())
        if self.own is not None and can_ask:
            if self.is_look:
                return [count * self.world_size for count in self.own]
            return sum_over_ranks(self.own, self.world_size, self.device)
        if self.planned is not None:
            return [self.planned.text, self.planned.visual]
        if self.own is not None and not in_worker():
            remedy = f"which needs a process group of the {self.world_size} ranks"
        else:
            remedy = (
                "which neither a transform nor a DataLoader's worker sees whole. Compute the loss "
                "and call transformers_inputs in the loop, and with accumulation use no workers: "
                "the loader makes batches and pixels ahead by itself"
            )
        raise UsageError(
            "the index does not know how many targets a view makes or a transform leaves, so "
            f"they are counted from the update's batches, {remedy}"
        )


def transformed(transform: Callable[[Batch], Any], shape: UpdateShape, batch: Batch) -> Counted:
    """Apply a user's transform, and count the targets that it leaves."""
    before, planned = batch.count_targets(), batch.totals
    if planned is None and shape.batches > 1:
        batch.totals = CountedTotals(None, shape.world_size, None)
    result = transform(batch)
    batch.totals = planned
    left = _batches_in(result) or [batch]
    for each in left:
        if each.origin is None:
            # The transform made it anew, as with `collate`, so it knows nothing of the loader.
            batch.pass_on(each)
            each.origin = batch.origin
        each.settle_labels()
    after = left[0].count_targets()
    if isinstance(result, Mapping) and {"labels", "num_items_in_batch"} <= result.keys():
        labels = int((result["labels"][:, 1:] != IGNORE_INDEX).sum())
        after = after if batch.rejected else (labels, after[1])
    has_read_totals = not vars(batch).keys().isdisjoint(_TOTALS)
    if after != before and has_read_totals and not isinstance(result, Batch):
        raise UsageError(
            "the transform changed which labels have loss, and used the update's totals, which "
            "are counted only afterwards: return the batch, and compute the loss or call "
            "transformers_inputs in the loop"
        )
    return Counted(batch, result, after, after != before)


def _batches_in(result: object) -> list[Batch]:
    """The batches to train on in a transform's result, which may be one or hold some."""
    if isinstance(result, Batch):
        return [] if result.for_generation else [result]
    if isinstance(result, Mapping):
        result = list(result.values())
    items = result if isinstance(result, list | tuple) else ()
    return [batch for item in items for batch in _batches_in(item)]


def counted(batches: Iterable[Batch]) -> Iterator[Counted]:
    return (Counted(batch, batch, batch.count_targets()) for batch in batches)


def with_counted_totals(
    made: Iterable[Counted], shape: UpdateShape, sees_all_steps: bool, earlier: int
) -> Generator[Any, None, None]:
    """What the loop gets, where each `Batch` has its update's true totals.

    The first `earlier` steps are only counted: they came before the loop's start.
    """
    update: list[Counted] = []
    handed = -earlier
    for step in made:
        update.append(step)
        if sees_all_steps and step.batch.micro_step != shape.accumulate - 1:
            continue
        text, visual = map(sum, zip(*(each.targets for each in update), strict=True))
        own = (text, visual) if sees_all_steps or shape.accumulate == 1 else None
        is_changed = any(each.is_changed for each in update)
        totals = CountedTotals(own, shape.world_size, None if is_changed else step.batch.totals)
        while update:
            step = update.pop(0)
            for batch in (step.batch, *_batches_in(step.result)):
                batch.totals = totals
                for name in _TOTALS:
                    vars(batch).pop(name, None)
            handed += 1
            try:
                if handed > 0:
                    yield step.result
            except GeneratorExit:
                totals.is_look = handed == 1
                raise


def with_totals(loader: Iterable[Batch], device: Any = None) -> Iterator[Batch]:
    """A loader's batches, whose totals are summed over the ranks on that device if need be."""
    for batch in loader:
        if isinstance(getattr(batch, "totals", None), CountedTotals):
            cast(CountedTotals, batch.totals).device = device
        yield batch
