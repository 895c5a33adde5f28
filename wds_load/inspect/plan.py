"""What will training do? An epoch's steps, padding, useful share, bytes and cost.

The flags are Loader's arguments, and the figures those of its first epoch. It reads the indexes
and no shard.
"""

import argparse
import math
from collections.abc import Iterator

from wds_load.inspect.forecast import forecast, suggestions
from wds_load.inspect.output import Answer, emit
from wds_load.inspect.target import add_selection_flags, open_target
from wds_load.reading.sampler import Sampler
from wds_load.sampling.epoch import DEFAULT_POOL_BYTES, OrderSettings
from wds_load.sampling.limits import DEFAULT_BATCH_SIZE, Limits
from wds_load.sampling.ranks import TAILS, accumulation
from wds_load.terminal import counted, format_size, parse_size, positive, table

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
    number("--lanes", "runs of shards that a pool is drawn from (default: by the pool's size)")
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
    order = (flags.seed, flags.shuffle, flags.lanes, flags.pool_bytes)
    settings = OrderSettings.of(limits, *order, flags.balance, flags.global_batches)
    accumulate = accumulation(flags.accumulate, flags.global_batches, flags.world_size)
    target = open_target(flags.dataset)
    selection = target.select(flags, "train")
    sampler = Sampler(selection, settings, flags.world_size, accumulate, flags.tail)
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
        rows.append(("over the budget", f"{counted(over, 'sample')}, each alone in its batch"))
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
