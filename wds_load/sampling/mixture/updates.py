"""An update's batches and, with `global_batches`, the rank that takes each.

What an update holds follows from the course alone. Who takes what only decides how well it reads:
each stretch of a key has a *home* slot, so that a rank mostly goes forward through a few stretches.
The batches that are left over, about one for each key, fill the slots that stay free.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from wds_load.format.spans import Ints
from wds_load.sampling.mixture.course import Course
from wds_load.sampling.mixture.places import Place


class Part(NamedTuple):
    """That many batches of a key from `place` on, all in one epoch.

    They are `filler` if they only complete a turn or an update, after the last epoch.
    """

    key: str
    place: Place
    batches: int
    filler: bool


def parts_of(course: Course, update: int) -> Iterator[Part]:
    shape = course.shape
    for leg, slots in course.between(update * shape.slots, (update + 1) * shape.slots):
        before, after = leg.schedule.turns(slots.start), leg.schedule.turns(slots.stop)
        for key, turns in before.items():
            place = leg.start.places[key].after_turns(turns, shape.slot_batches)
            wanted = (after[key] - turns) * shape.slot_batches
            while wanted:
                filler = not leg.shares or course.is_retired(key, place.epoch)
                yield Part(key, place, count := min(wanted, place.left), filler)
                place, wanted = place.after_turns(count, 1), wanted - count


def seating(course: Course, update: int, parts: list[Part]) -> Ints:
    """At `[micro-step, rank]`, a batch's number among those of the parts, laid end to end."""
    shape = course.shape
    leg = course.leg(update * shape.slots)
    widths = {key: leg.start.places[key].width for key in sorted(leg.shares)}
    keys = sorted(widths, key=lambda key: -widths[key])
    firsts = dict(zip(keys, accumulate(map(widths.__getitem__, keys), initial=0), strict=False))
    homes = [firsts.get(p.key, shape.slots) + p.place.stretches(p.batches) for p in parts]
    slots, settled = np.unique(np.concatenate(homes).clip(None, shape.slots - 1), return_index=True)
    seated = np.full(shape.slots, -1)
    seated[slots] = settled
    seated[seated < 0] = np.delete(np.arange(shape.slots), settled)
    return seated.reshape(shape.accumulate, shape.world_size)
