"""One rank's steps of an epoch as batches, an era after another."""

from collections.abc import Iterator
from concurrent.futures import Future
from itertools import chain

from wds_load.batch.batch import Batch
from wds_load.format.sample import Sample
from wds_load.reading.batches import stored_batches
from wds_load.reading.damage import Damage
from wds_load.reading.fetch import fetch_pools
from wds_load.reading.prefetch import first_sound
from wds_load.reading.sampler import EraPlan, Sampler
from wds_load.sampling.position import Position
from wds_load.storage import Transfers

# Fewer samples are planned in less time than a training step takes.
PLANNED_AHEAD_SAMPLES = 100_000


def rank_batches(
    sampler: Sampler, rank: int, position: Position, stride: int, readers: Transfers, damage: Damage
) -> Iterator[Batch]:
    """Every `stride`-th batch from that position to its epoch's end."""
    planned: Future[EraPlan] | None = None
    while position.steps < sampler.steps(position):
        position = sampler.in_its_era(position)
        plan, planned = planned.result() if planned else sampler.plan(position), None
        steps = range(position.steps, plan.division.steps, stride)
        following = position.after(len(steps) * stride)
        epoch, before = position.epoch, position.steps_before
        half = len(steps) // 2 if len(plan.rows) > PLANNED_AHEAD_SAMPLES else None
        for taken, batch in enumerate(_era_batches(sampler, plan, rank, steps, readers, damage)):
            batch.epoch, batch.step = epoch, before + steps[taken]
            yield batch
            if taken == half:
                planned = _plan_ahead(sampler, following)
        position = following


def _plan_ahead(sampler: Sampler, position: Position) -> Future[EraPlan]:
    """Plan that position's era on a thread or, at an epoch's end, the next epoch's first."""
    ended = position.steps >= sampler.steps(position)
    thread = Transfers(1)
    plan = thread.submit(
        sampler.plan, Position(position.epoch + 1) if ended else sampler.in_its_era(position)
    )
    thread.shutdown(wait=False)
    return plan


def _era_batches(
    sampler: Sampler, plan: EraPlan, rank: int, steps: range, readers: Transfers, damage: Damage
) -> Iterator[Batch]:
    def stand_in() -> Sample:
        return first_sound(plan.catalog, plan.rows, damage)[1]

    division, settings = plan.division, sampler.settings
    mine = division.batches.take(division.grid[rank, steps.start :: steps.step])
    pools = mine.pools(plan.rows)
    if settings.global_batches and sampler.accumulate > 1:
        pools = mine.windows(plan.rows, plan.items.sizes, settings.pool_bytes)
    fetches = fetch_pools(plan.catalog, pools, readers, damage)
    batches = chain.from_iterable(
        stored_batches(fetch, settings.limits, plan.items.sides, stand_in) for _, fetch in fetches
    )
    geometry, repeated = plan.catalog.manifest.vision.geometry, division.repeated[rank]
    useful, spent = plan.step_costs
    has_images = bool(plan.catalog.counts.column("images", plan.rows).any())
    for step, batch in zip(steps, batches, strict=True):
        update, batch.micro_step = divmod(step, sampler.accumulate)
        batch.update_text_targets = plan.text_totals.item(update)
        batch.update_visual_targets = plan.visual_totals.item(update)
        if repeated.item(step):
            batch.mark_repeated()
        batch.loss_scale, batch.run_has_images = sampler.world_size, has_images
        batch.geometry, batch.step_cost = geometry, (useful.item(step), spent.item(step))
        yield batch
