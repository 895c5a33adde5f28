"""The figures of a sampler's first epoch, and the settings that would waste less compute."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.index.selection import Selection
from wds_load.inspect.output import Answer
from wds_load.reading.sampler import EraPlan, Sampler
from wds_load.sampling.epoch import OrderSettings
from wds_load.sampling.limits import Limits

# A smaller gain in the useful share is not worth a change.
LEAST_GAIN = 0.01


def forecast(sampler: Sampler) -> Answer:
    """An era is planned at a time, as in a loader."""
    if not sampler.epoch_steps:
        raise DatasetError(
            f"--tail drop would drop all {sum(sampler.batch_counts)} batches, since one update "
            f"takes {sampler.world_size * sampler.accumulate}: use --tail even, or smaller batches"
        )
    limits, sums, shapes = sampler.settings.limits, Counter[str](), set[tuple[int, ...]]()
    fetched, costs, largest = np.zeros(sampler.world_size, np.int64), np.zeros(2), 0
    for plan in sampler.plans(0):
        used = _shapes(plan, limits)
        slots = used.prod(1) * plan.items.sides
        sums.update(_sums(plan, limits), padded_tokens=int(slots.sum()))
        shapes.update(map(tuple, np.unique(used, axis=0).tolist()))
        largest = max(largest, int(slots.max(initial=0)))
        fetched += _bytes(plan)
        costs += np.sum(plan.step_costs, 1)
    return {
        "samples": len(sampler.selection),
        "world_size": sampler.world_size,
        "steps": sampler.epoch_steps,
        "updates": sampler.epoch_steps // sampler.accumulate,
        **sums,
        "padding_share": 1 - sums["tokens"] / max(1, sums["padded_tokens"]),
        "useful_share": float(costs[0] / costs[1]),
        "largest_batch_tokens": largest,
        "shapes": len(shapes),
        "bytes_per_rank": fetched.tolist(),
    }


def suggestions(sampler: Sampler) -> list[Answer]:
    """Each change that raises the useful share, best first. They are tried on the first era."""
    first, found = next(sampler.plans(0)), []
    selection, now = Selection.of(first.catalog, first.rows), _useful_share([first])
    if now + LEAST_GAIN > 1:
        return []
    for setting, effect, settings in _alternatives(sampler.settings):
        trial = Sampler(selection, settings, sampler.world_size, sampler.accumulate, sampler.tail)
        if (share := _useful_share(trial.plans(0))) >= now + LEAST_GAIN:
            found.append({"setting": setting, "useful_share": share, "effect": effect})
    return sorted(found, key=lambda change: -change["useful_share"])


def _alternatives(settings: OrderSettings) -> Iterator[tuple[str, str, OrderSettings]]:
    """A change in `Loader`'s arguments, what else it does, and the settings that it gives."""
    limits, balanced = settings.limits, replace(settings, shuffle=True, balance=True)
    shuffle = "" if settings.shuffle else "shuffle=True, "
    if not settings.balance:
        effect = "It reorders steps." if limits.pack else "A step's samples become alike in length."
        yield f"{shuffle}balance=True", effect, balanced
    if not limits.pack:
        packed = replace(balanced, limits=replace(limits, pack=True, buckets=False))
        setting = f"{shuffle}pack=True{', buckets=False' if limits.buckets else ''}"
        yield setting, "The model must take packed rows.", packed
    if limits.batch_size and limits.token_budget and limits.pack:
        unpadded = replace(settings, limits=replace(limits, token_budget=None))
        yield "token_budget=None", "Rows then vary in length.", unpadded
    if settings.balance:
        larger = replace(settings, pool_bytes=4 * settings.pool_bytes)
        yield f"pool_bytes={larger.pool_bytes}", "Each rank needs more memory.", larger


def _useful_share(plans: Iterable[EraPlan]) -> float:
    useful, spent = np.sum([np.sum(plan.step_costs, 1) for plan in plans], 0).tolist()
    return float(useful / spent) if spent else 0.0


def _by_batch(plan: EraPlan, column: str) -> Ints:
    return plan.division.batches.reduce(plan.catalog.counts.column(column, plan.rows))


def _sums(plan: EraPlan, limits: Limits) -> dict[str, int]:
    division, repeated = plan.division, plan.division.repeated
    tokens = _by_batch(plan, "tokens") + _by_batch(plan, "rejected_tokens")
    samples = division.batches.sizes[division.grid]
    budget = (limits.token_budget or math.inf) / plan.items.sides
    return {
        "tokens": int(tokens[division.grid].sum()),
        "text_targets": int(plan.text_totals.sum()),
        "visual_targets": int(plan.visual_totals.sum()),
        "repeated_batches": int(repeated.sum()),
        "repeated_samples": int(samples[repeated].sum()),
        "dropped_samples": len(plan.rows) - int(samples[~repeated].sum()),
        "samples_over_budget": int((plan.items.lengths > budget).sum()),
    }


def _shapes(plan: EraPlan, limits: Limits) -> Ints:
    """The rows and the length of every batch that a rank takes."""
    batches, items = plan.division.batches, plan.items
    if limits.pack:
        lengths = np.maximum(_by_batch(plan, "tokens"), _by_batch(plan, "rejected_tokens"))
    else:
        lengths = batches.reduce(items.lengths, np.maximum)
    asked, which = np.unique(np.stack((batches.sizes, lengths), 1), axis=0, return_inverse=True)
    shapes = np.array([limits.shape(n, length, items.sides) for n, length in asked.tolist()])
    return np.asarray(shapes[which.ravel()[plan.division.grid.ravel()]])


def _bytes(plan: EraPlan) -> Ints:
    """The bytes of each rank's samples. A batch that a rank takes again counts once."""
    taken = np.sort(plan.division.grid)
    fresh = np.diff(taken, prepend=-1) > 0
    return np.asarray((plan.division.batches.reduce(plan.items.sizes)[taken] * fresh).sum(1))
