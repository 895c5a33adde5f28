"""The steps at which a mixture's shares change: its weights' stages, and its keys' retirements."""

from collections.abc import Iterator
from itertools import pairwise

from wds_load.sampling.mixture.course import NEVER, Course
from wds_load.sampling.mixture.weights import Shares, normalised


def shares_at(course: Course, step: int) -> Shares:
    """The shares of batches as that update begins. Before a loaded state, no key is retired."""
    slot = step * course.shape.slots
    known = slot >= course.legs[0].start.slot - course.shape.slots + 1
    retired = course.retired(course.leg(max(slot, course.legs[0].start.slot)).start)
    return normalised(course.batch_weights(step, retired if known else ()))


def stages(course: Course) -> Iterator[tuple[str, Shares]]:
    """A heading for each stage, and its shares of batches. The end of the mixture has none."""
    weights, slots = course.weights, course.shape.slots
    retiring: dict[int, list[str]] = {}
    retired = [(leg.start.slot, course.retired(leg.start)) for leg in course.legs]
    for (_, before), (slot, after) in pairwise([(0, []), *retired]):
        for key in sorted({*after} - {*before}):
            retiring.setdefault(-(-slot // slots), []).append(key)
    end = course.end // slots if course.spent < NEVER else NEVER
    for step in sorted({0, *weights.steps[1:], *weights.steps[: weights.ramp], *retiring} - {end}):
        if step < end:
            line = weights.ramp and weights.steps[0] <= step < weights.steps[-1]
            heading = f"{'At' if line else 'From'} step {step:,}"
            heading += f", with {', '.join(retiring[step])} retired" if step in retiring else ""
            yield heading + (", and on in a straight line" if line else ""), shares_at(course, step)
    if end < NEVER:
        yield f"No key is left after {end:,} steps, and the mixture ends", {}
