"""What will training do? An epoch's steps, padding, bytes and cost.

The flags are Loader's arguments, and the figures those of its first epoch. It reads the indexes
and no shard.
"""

import argparse
import math
from collections.abc import Iterator

import numpy as np

from wds_load.errors import DatasetError
from wds_load.format.spans import Ints
from wds_load.index.catalog import Catalog
from wds_load.index.items import items_of
from wds_load.inspect.output import Answer, emit
from wds_load.inspect.target import add_selection_flags, open_target
from wds_load.order.epoch import DEFAULT_LANES, DEFAULT_POOL_BYTES, OrderSettings, Planner
from wds_load.order.limits import DEFAULT_BATCH_SIZE, Limits
from wds_load.order.pools import concatenated_ranges
from wds_load.order.ranks import TAILS, divide
from wds_load.terminal import counted, format_size, parse_size, positive, table

EXAMPLES = (
    "plan cot --world-size 8 --batch-size 8 --token-budget 32768",
    "plan cot --token-budget 16384 --pack --accumulate 4 --price-per-million 0.40",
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
    add("--pack", action="store_true", help="lay each batch out as one row of the budget's length")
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
    number("--lanes", f"runs of shards read side by side (default {DEFAULT_LANES})", DEFAULT_LANES)
    add(
        "--pool-bytes",
        type=parse_size,
        default=DEFAULT_POOL_BYTES,
        metavar="SIZE",
        help=f"what is shuffled together (default {DEFAULT_POOL_BYTES >> 20}MiB)",
    )
    add("--price-per-million", type=_price, metavar="PRICE", help="of a million trained tokens")
    add_selection_flags(parser, "train")


def run(flags: argparse.Namespace) -> None:
    limits = Limits.of(flags.batch_size, flags.token_budget, flags.pack, flags.buckets)
    settings = OrderSettings(limits, flags.seed, flags.shuffle, flags.lanes, flags.pool_bytes)
    target = open_target(flags.dataset)
    answer = _forecast(target.catalog, target.select(flags, "train"), settings, flags)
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


def _forecast(
    catalog: Catalog, rows: Ints, settings: OrderSettings, flags: argparse.Namespace
) -> Answer:
    items, limits = items_of(catalog, rows), settings.limits
    epoch = Planner(items, settings).epoch(0)
    division = divide(epoch, flags.world_size, flags.accumulate, flags.tail, (settings.seed, 0))
    if not division.steps:
        raise DatasetError(
            f"--tail drop would drop all {len(epoch)} batches, since one update takes "
            f"{flags.world_size * flags.accumulate}: use --tail even, or smaller batches"
        )
    batches, grid, repeated = division.batches, division.grid, division.repeated
    sizes = batches.ends - batches.starts
    members = batches.order[concatenated_ranges(batches.starts, batches.ends)]

    def by_batch(values: Ints, how: np.ufunc = np.add) -> Ints:
        return np.asarray(how.reduceat(values[members], np.cumsum(sizes) - sizes))

    def column(name: str) -> Ints:
        return catalog.counts.column(name, rows)

    chosen, rejected = by_batch(column("tokens")), by_batch(column("rejected_tokens"))
    lengths = np.maximum(chosen, rejected) if limits.pack else by_batch(items.lengths, np.maximum)
    asked, which = np.unique(np.stack((sizes, lengths), 1), axis=0, return_inverse=True)
    shapes = np.array([limits.shape(n, length, items.sides) for n, length in asked.tolist()])
    used = which.ravel()[grid]
    slots = shapes.prod(1)[used] * items.sides
    tokens, samples = (chosen + rejected)[grid], sizes[grid]
    # A rank that repeats a batch has read it already, unless it has no other.
    fetched = ~repeated | (np.arange(division.steps) == 0)
    budget = (limits.token_budget or math.inf) / items.sides
    return {
        "samples": len(rows),
        "world_size": flags.world_size,
        "steps": division.steps,
        "updates": division.steps // flags.accumulate,
        "tokens": int(tokens.sum()),
        "padded_tokens": int(slots.sum()),
        "padding_share": 1 - int(tokens.sum()) / max(1, int(slots.sum())),
        "text_targets": int(by_batch(column("text_targets"))[grid][~repeated].sum()),
        "visual_targets": int(by_batch(column("visual_targets"))[grid][~repeated].sum()),
        "repeated_batches": int(repeated.sum()),
        "repeated_samples": int(samples[repeated].sum()),
        "dropped_samples": len(rows) - int(samples[~repeated].sum()),
        "samples_over_budget": int((items.lengths > budget).sum()),
        "largest_batch_tokens": int(slots.max()),
        "shapes": len(np.unique(shapes[np.unique(used)], axis=0)),
        "bytes_per_rank": (by_batch(items.sizes)[grid] * fetched).sum(1).tolist(),
    }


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
        ("largest batch", f"{answer['largest_batch_tokens']:,} places"),
        ("batch shapes", f"{answer['shapes']:,}"),
        ("repeated", counted(answer["repeated_samples"], "sample")),
        ("dropped", counted(answer["dropped_samples"], "sample")),
        ("bytes a rank", most if least == most else f"{least} to {most}"),
    ]
    if over := answer["samples_over_budget"]:
        rows.append(("over the budget", f"{counted(over, 'sample')}, each alone in its batch"))
    if answer["cost"] is not None:
        rows.append(("cost", f"{answer['cost']:,.{2 if answer['cost'] >= 1 else 4}f}"))
    so_far = ", of the samples built so far" if answer["state"] == "unfinished" else ""
    yield f"One epoch on {counted(answer['world_size'], 'rank')}{so_far}"
    yield from table(((f"  {name}", value) for name, value in rows), 2)
