"""One rank's batches of a mixture, from any micro-step on."""

from collections.abc import Iterator
from itertools import count, islice, repeat
from typing import NamedTuple

import numpy as np

from wds_load.batch.batch import Batch
from wds_load.errors import UsageError
from wds_load.format.spans import Ints
from wds_load.reading.mixture.feed import Dealt, Feed
from wds_load.reading.mixture.mixing import Mixing
from wds_load.reading.mixture.reading import Load, Mark, Reading, read_ahead
from wds_load.sampling.mixture.places import Place
from wds_load.sampling.mixture.updates import Part, parts_of, seating
from wds_load.sampling.pools import Pool
from wds_load.sampling.ranks import divide
from wds_load.storage import Transfers

# Every batch of a window is planned before its first is read. So windows begin short, and double.
_FIRST_WINDOW_BATCHES, _WINDOW_BATCHES = 16, 4096


class _Planned(NamedTuple):
    feed: Feed
    examples: Ints
    mark: Mark


class _Plans:
    """The batches of parts. It keeps each key's latest epoch, since planning one takes long."""

    def __init__(self, mixing: Mixing) -> None:
        self._mixing = mixing
        self._latest: dict[str, tuple[object, Dealt]] = {}

    def of(self, part: Part, rank: int | None) -> tuple[Feed, Dealt, Ints]:
        key, place, size, _ = part
        feed, name = self._mixing.feed(key, place), (place.epoch, place.runs[:-1], place.width)
        if key not in self._latest or self._latest[key][0] != name:
            dealt = feed.deal(place, rank)
            self._latest[key] = name, dealt._replace(grid=dealt.grid[dealt.grid >= 0])
        dealt = self._latest[key][1]
        return feed, dealt, dealt.grid[place.dealt : place.dealt + size]


def rank_batches(mixing: Mixing, rank: int, first: int, readers: Transfers) -> Iterator[Batch]:
    """The batches from that micro-step on, for ever or until every key is retired."""
    course, shape, stamp = mixing.course, mixing.shape, mixing.stamp
    if shape.global_batches:
        batches = read_ahead(_windows(mixing, _own(mixing, rank, first), readers))
    else:
        places = course.standing(first).places
        keys = {
            k: read_ahead(_stretches(mixing, k, places[k], rank, readers)) for k in mixing.feeds
        }
        batches = (next(keys[key]) for key in course.keys(first))
    for done, batch in enumerate(batches, first):
        batch.repeated |= shape.slot(done) >= course.spent
        batch.step, batch.micro_step = divmod(done, shape.accumulate)
        batch.origin = stamp, mixing.start, done + 1
        yield batch


def first_batches(
    feed: Feed, wanted: int, rank: int, world_size: int, readers: Transfers
) -> list[Batch]:
    """A rank's share of a feed's first batches. If those run out, all ranks get equally fewer."""
    batches = feed.planner.epoch(0)
    first = batches.take(np.arange(min(wanted * world_size, len(batches))))
    division = divide(first, world_size, 1, "even", feed.key)
    marks = map(Mark, repeat(0), count(), division.repeated[rank].tolist())
    loads = Reading(feed, readers).loads(division.batches.take(division.grid[rank]), marks)
    made = list(read_ahead(loads))
    for batch in made:
        batch.epoch = None
    return made


def sample_ids(mixing: Mixing, update: int) -> dict[str, list[str]]:
    """The ids of an update's samples on all ranks, by key."""
    course, shape = mixing.course, mixing.shape
    first, end = -(-course.legs[0].start.slot // shape.slots), course.end // shape.slots
    if update < first:
        raise UsageError(
            f"step {update} lies before the state that was loaded, which knows nothing of the "
            f"steps before {first}: ask a mixture with an earlier state, or with none"
        )
    if update >= end:
        raise UsageError(f"step is {update}, and every key is retired after {end} steps")
    plans, ids, seated = _Plans(mixing), dict[str, list[str]](), 0
    for part in parts_of(course, update):
        rank = None if shape.global_batches else seated % shape.world_size
        seated += part.batches
        if not part.filler:
            feed, dealt, numbers = plans.of(part, rank)
            rows = feed.examples.rows[dealt.batches.take(numbers).members()]
            ids.setdefault(part.key, []).extend(feed.catalog.keys_of(rows).sample_ids())
    return ids


def _stretches(
    mixing: Mixing, key: str, place: Place, rank: int, readers: Transfers
) -> Iterator[Load]:
    """A rank's own stretch of a key, in epoch after epoch. `place` is at the start of a turn."""
    width, turn, reading = place.width, place.turns, None
    place = place.after(rank)
    while True:
        feed = mixing.feed(key, place)
        reading = reading if reading and reading.feed is feed else Reading(feed, readers)
        batches, useful, padded, grid = feed.deal(place, rank)
        grid = grid[np.flatnonzero(grid >= 0)[place.dealt] // width :]
        grid = grid[grid[:, rank] >= 0]
        # Of a turn that straddles two epochs, only this epoch's batches are counted.
        real = grid >= 0
        costs = (useful[grid] * real).sum(1), (padded[grid] * real).max(1) * real.sum(1)
        steps = zip(*(column.tolist() for column in costs), strict=True)
        filler = mixing.course.is_retired(key, place.epoch)
        marks = map(Mark, repeat(place.epoch), count(turn), repeat(filler), steps)
        yield from reading.loads(batches.take(grid[:, rank]), marks)
        place, turn = place.after(len(grid) * width), turn + len(grid)


def _own(mixing: Mixing, rank: int, first: int) -> Iterator[_Planned]:
    """With `global_batches`, the batches that are seated at a rank."""
    course, shape, plans = mixing.course, mixing.shape, _Plans(mixing)
    start, skipped = divmod(first, shape.accumulate)
    for update in range(start, course.end // shape.slots):
        parts = list(parts_of(course, update))
        found, seated = [plans.of(part, None) for part in parts], seating(course, update, parts)
        useful = np.concatenate([dealt.useful[numbers] for _, dealt, numbers in found])[seated]
        padded = np.concatenate([dealt.padded[numbers] for _, dealt, numbers in found])[seated]
        costs = zip(
            useful.sum(1).tolist(), (padded.max(1) * shape.world_size).tolist(), strict=True
        )
        edges, own = np.cumsum([0, *(part.batches for part in parts)]), seated[:, rank]
        which = edges.searchsorted(own, "right") - 1
        cells = zip(which.tolist(), (own - edges[which]).tolist(), costs, strict=True)
        for number, within, cost in islice(cells, skipped, None):
            (feed, dealt, numbers), part = found[number], parts[number]
            batches, batch = dealt.batches, numbers[within]
            mark = Mark(part.place.epoch, part.place.turns + within, part.filler, cost)
            yield _Planned(feed, batches.order[batches.starts[batch] : batches.ends[batch]], mark)
        skipped = 0


def _windows(mixing: Mixing, planned: Iterator[_Planned], readers: Transfers) -> Iterator[Load]:
    """Batches of any keys, read `pool_bytes` at a time, however many stretches they come from."""
    readings, most = dict[Feed, Reading](), _FIRST_WINDOW_BATCHES
    while True:
        feeds, by_feed, held = list[Feed](), dict[Feed, list[_Planned]](), 0
        for batch in islice(planned, most):
            feeds.append(batch.feed)
            by_feed.setdefault(batch.feed, []).append(batch)
            held += int(batch.feed.items.sizes[batch.examples].sum())
            if held >= mixing.order.pool_bytes:
                break
        if not feeds:
            return
        begun = {}
        for feed, own in by_feed.items():
            _, examples, marks = zip(*own, strict=True)
            pool = Pool(np.concatenate(examples), np.cumsum([0, *map(len, examples)]))
            begun[feed], _ = readings.setdefault(feed, Reading(feed, readers)).begin(pool, marks)
        yield Load(map(next, map(begun.__getitem__, feeds)))
        most = min(2 * most, _WINDOW_BATCHES)
