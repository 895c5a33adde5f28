"""What will training do? An epoch's steps, padding, useful share, bytes and cost.

The flags are Loader's arguments, and the figures those of its first epoch. It reads the indexes
and no shard.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.index.selection import Selection
from wds_load.inspect.target import add_selection_flags, open_target
from wds_load.sampling.batching import DEFAULT_BATCH_SIZE, Limits
from wds_load.sampling.epochs import EpochSampler, PartitionPlan
from wds_load.sampling.ranks import TAILS, UpdateShape
from wds_load.sampling.shuffle import DEFAULT_BUFFER_BYTES, OrderSettings
from wds_load.sampling.source import Source
from wds_load.terminal import Answer, counted, emit, format_size, parse_size, positive, table

# A smaller gain in the useful share is not worth a change.
LEAST_GAIN = 0.01
EXAMPLES = (
    "plan cot --world-size 8 --batch-size 8 --token-budget 32768",
    "plan cot --token-budget 16384 --pack --accumulate 4 --price-per-million 0.40",
    "plan cot --world-size 8 --batch-size 8 --balance --global-batches 64",
    "plan cot --token-budget 8192 --buckets 512,2048",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def number(flag: str, about: str, default: int | None = None) -> None:
        add(flag, type=positive, metavar="N", default=default, help=about)

    number("--world-size", "data-parallel ranks (default 1)", 1)
    number("--batch-size", f"most samples a batch (with no budget, default {DEFAULT_BATCH_SIZE})")
    number("--token-budget", "most tokens a batch, padding included")
    number("--accumulate", "steps an update (default 1)", 1)
    number("--global-batches", "batches an update, over all ranks, in place of --accumulate")
    add("--pack", action="store_true", help="lay each batch out as one row")
    add(
        "--balance",
        action=argparse.BooleanOptionalAction,
        help="give all ranks batches of like cost at each step (default: with --pack)",
    )
    add(
        "--buckets",
        nargs="?",
        const=True,
        default=False,
        type=lambda text: [positive(length.strip()) for length in text.split(",")],
        metavar="N,N",
        help="pad to these lengths (alone: powers of two)",
    )
    add("--tail", choices=TAILS, default="even", help="how ranks get equal steps (default even)")
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the stored order")
    number("--lanes", "blocks that fill a shuffle buffer (default: by the buffer's size)")
    add(
        "--pool-bytes",
        type=parse_size,
        default=DEFAULT_BUFFER_BYTES,
        metavar="SIZE",
        help=f"what is shuffled together (default {DEFAULT_BUFFER_BYTES >> 20}MiB)",
    )
    add("--price-per-million", type=_price, metavar="PRICE", help="of a million trained tokens")
    add_selection_flags(parser, "train")


def run(flags: argparse.Namespace) -> None:
    limits = Limits.of(flags.batch_size, flags.token_budget, flags.pack, flags.buckets)
    order = (flags.seed, flags.shuffle, flags.lanes, flags.pool_bytes)
    settings = OrderSettings.of(limits, *order, flags.balance, flags.global_batches)
    shape = UpdateShape.of(flags.world_size, flags.accumulate, flags.global_batches)
    target = open_target(flags.dataset)
    selection = target.select(flags, "train")
    sampler = EpochSampler(Source(selection, settings), shape, flags.tail)
    answer = forecast(sampler) | {"suggestions": suggestions(sampler)}
    price = flags.price_per_million
    cost = None if price is None else answer["tokens"] * price / 1e6
    emit(flags, {"state": target.state, **answer, "cost": cost}, _lines)


def _price(text: str) -> float:
    try:
        if 0 <= (price := float(text)) < math.inf:
            return price
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a price such as 0.40")


def _lines(answer: Answer) -> Iterator[str]:
    least, most = (format_size(pick(answer["bytes_per_rank"])) for pick in (min, max))
    batches = answer["steps"] * answer["world_size"]
    fed = answer["samples"] - answer["dropped_samples"] + answer["repeated_samples"]
    rows = [
        ("steps", f"{answer['steps']:,} a rank, in {counted(answer['updates'], 'update')}"),
        ("samples", f"{answer['samples']:,}, {fed / batches:,.1f} a batch on average"),
        ("tokens", f"{answer['tokens']:,}"),
        ("targets", f"{answer['text_targets']:,} text, {answer['visual_targets']:,} visual"),
        ("padding", f"{answer['padding_share']:.1%} of {answer['padded_tokens']:,} places"),
        ("useful share", f"{answer['useful_share']:.1%} of compute; the rest pads or waits"),
        ("largest batch", f"{answer['largest_batch_tokens']:,} places"),
        ("batch shapes", f"{answer['shapes']:,}"),
        ("repeated", counted(answer["repeated_samples"], "sample")),
        ("dropped", counted(answer["dropped_samples"], "sample")),
        ("bytes a rank", most if least == most else f"{least} to {most}"),
    ]
    if over := answer["samples_over_budget"]:
        rows.append(("over the budget", f"{counted(over, 'sample')}, which a Loader refuses"))
    if answer["cost"] is not None:
        rows.append(("cost", f"{answer['cost']:,.{2 if answer['cost'] >= 1 else 4}f}"))
    so_far = ", of the samples built so far" if answer["state"] == "unfinished" else ""
    yield f"One epoch on {counted(answer['world_size'], 'rank')}{so_far}"
    yield from table(((f"  {name}", value) for name, value in rows), 2)
    for change in answer["suggestions"]:
        yield (
            f"With {change['setting']} the useful share would be {change['useful_share']:.1%}. "
            f"{change['effect']}"
        )


def forecast(sampler: EpochSampler) -> Answer:
    """The figures of the first epoch. A partition is planned at a time, as in a loader."""
    if not sampler.epoch_steps:
        raise DatasetError(
            f"--tail drop would drop all {sum(sampler.source.batch_counts)} batches, since one "
            f"update takes {sampler.shape.batches}: use --tail even, or smaller batches"
        )
    limits = sampler.source.settings.limits
    sums: Counter[str] = Counter()
    shapes: set[tuple[int, ...]] = set()
    fetched = np.zeros(sampler.shape.world_size, np.int64)
    costs = np.zeros(2)
    largest = 0
    for plan in sampler.plans(0):
        used = _shapes(plan, limits)
        slots = used.prod(1) * plan.partition.index.sides
        sums.update(_sums(plan, limits), padded_tokens=int(slots.sum()))
        shapes.update(map(tuple, np.unique(used, axis=0).tolist()))
        largest = max(largest, int(slots.max(initial=0)))
        fetched += _bytes(plan)
        costs += np.sum(plan.step_costs, 1)
    return {
        "samples": len(sampler.source.selection),
        "world_size": sampler.shape.world_size,
        "steps": sampler.epoch_steps,
        "updates": sampler.epoch_steps // sampler.shape.accumulate,
        **sums,
        "padding_share": 1 - sums["tokens"] / max(1, sums["padded_tokens"]),
        "useful_share": float(costs[0] / costs[1]),
        "largest_batch_tokens": largest,
        "shapes": len(shapes),
        "bytes_per_rank": fetched.tolist(),
    }


def suggestions(sampler: EpochSampler) -> list[Answer]:
    """Each change that raises the useful share, best first, as tried on one partition."""
    first = next(sampler.plans(0))
    selection = Selection.of(first.partition.catalog, first.partition.rows)
    now = _useful_share([first])
    found = []
    if now + LEAST_GAIN > 1:
        return []
    for setting, effect, settings in _alternatives(sampler.source.settings):
        trial = EpochSampler(Source(selection, settings), sampler.shape, sampler.tail)
        if (share := _useful_share(trial.plans(0))) >= now + LEAST_GAIN:
            found.append({"setting": setting, "useful_share": share, "effect": effect})
    return sorted(found, key=lambda change: -change["useful_share"])


def _alternatives(settings: OrderSettings) -> Iterator[tuple[str, str, OrderSettings]]:
    """A change in `Loader`'s arguments, what else it does, and the settings that it gives."""
    limits = settings.limits
    balanced = replace(settings, shuffle=True, balance=True)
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
        larger = replace(settings, buffer_bytes=4 * settings.buffer_bytes)
        yield f"pool_bytes={larger.buffer_bytes}", "Each rank needs more memory.", larger


def _useful_share(plans: Iterable[PartitionPlan]) -> float:
    useful, spent = np.sum([np.sum(plan.step_costs, 1) for plan in plans], 0).tolist()
    return float(useful / spent) if spent else 0.0


def _by_batch(plan: PartitionPlan, column: str) -> Ints:
    return plan.assignment.batches.reduce(
        plan.partition.catalog.counts.column(column, plan.partition.rows)
    )


def _sums(plan: PartitionPlan, limits: Limits) -> dict[str, int]:
    assignment, repeated = plan.assignment, plan.assignment.repeated
    tokens = _by_batch(plan, "tokens") + _by_batch(plan, "rejected_tokens")
    samples = assignment.batches.sizes[assignment.grid]
    budget = (limits.token_budget or math.inf) / plan.partition.index.sides
    return {
        "tokens": int(tokens[assignment.grid].sum()),
        "text_targets": int(plan.text_totals.sum()),
        "visual_targets": int(plan.visual_totals.sum()),
        "repeated_batches": int(repeated.sum()),
        "repeated_samples": int(samples[repeated].sum()),
        "dropped_samples": len(plan.partition.rows) - int(samples[~repeated].sum()),
        "samples_over_budget": int((plan.partition.index.lengths > budget).sum()),
    }


def _shapes(plan: PartitionPlan, limits: Limits) -> Ints:
    """The rows and the length of every batch that a rank takes."""
    batches, index = plan.assignment.batches, plan.partition.index
    if limits.pack:
        lengths = np.maximum(_by_batch(plan, "tokens"), _by_batch(plan, "rejected_tokens"))
    else:
        lengths = batches.reduce(index.lengths, np.maximum)
    asked, which = np.unique(np.stack((batches.sizes, lengths), 1), axis=0, return_inverse=True)
    shapes = np.array([limits.shape(n, length, index.sides) for n, length in asked.tolist()])
    return np.asarray(shapes[which.ravel()[plan.assignment.grid.ravel()]])


def _bytes(plan: PartitionPlan) -> Ints:
    """The bytes of each rank's samples. A batch that a rank takes again counts once."""
    taken = np.sort(plan.assignment.grid)
    fresh = np.diff(taken, prepend=-1) > 0
    return np.asarray(
        (plan.assignment.batches.reduce(plan.partition.index.sizes)[taken] * fresh).sum(1)
    )
