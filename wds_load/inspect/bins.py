"""Bins of a round width, for histograms."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from wds_load.index.statistics import percentiles
from wds_load.inspect.output import Answer


def round_width(least: float) -> Fraction:
    """The smallest of 1, 2 and 5 times a power of ten that is at least that."""
    power = Fraction(10) ** math.floor(math.log10(least))
    return next(step * power for step in (1, 2, 5, 10, 20) if step * power >= least)


def distribution(counts: Mapping[int, int], bins: int) -> Answer:
    """Percentiles, and about that many bins of a round width, of values that occur that often.

    Far outliers would flatten the rest, so they share a last bin that is marked as `beyond`.
    """
    values, weights = np.array(sorted(counts.items())).T
    total = int(weights.sum())
    # Rounded down, so that even among a few samples the longest can be an outlier.
    usual = values[np.searchsorted(np.cumsum(weights), total * 99 // 100)]
    top = int(values[values <= 2 * usual][-1])
    width = int(round_width(max(1, (top - int(values[0]) + 1) / bins)))
    first, last = int(values[0]) // width, top // width
    filled = np.bincount(np.minimum(values // width, last + 1) - first, weights).tolist()
    histogram: list[Answer] = [
        {"start": bin * width, "end": (bin + 1) * width, "samples": int(count)}
        for bin, count in enumerate(filled, first)
    ]
    if len(far := values[values // width > last]):
        histogram[-1] |= {"start": int(far[0]), "end": int(far[-1]) + 1, "beyond": True}
    mean = int(values @ weights) / total
    return percentiles(counts) | {"mean": mean, "histogram": histogram}
