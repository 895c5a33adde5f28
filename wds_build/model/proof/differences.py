"""Comparing ids and pixels with the model's own, and showing both sides of a difference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError
from wds_load.layout.assemble import Layout
from wds_load.layout.prefix import shared_length

_SHOWN_TOKENS = 12
# On average, once normalised. Pillow and torchvision resample a little differently.
_PIXEL_TOLERANCE = 0.01


def require_equal(layout: Layout, name: str, ours: Sequence[int], theirs: Sequence[int]) -> None:
    if ours == theirs:
        return
    first = shared_length(ours, theirs)
    near = slice(max(0, first - _SHOWN_TOKENS), first + _SHOWN_TOKENS)
    sides = [
        f"{len(ids):,} tokens: {layout.vocabulary.decode(ids[near])!r} {ids[near]}"
        for ids in (ours, theirs)
    ]
    raise _difference(name, "ids", f"They part at token {first}", sides)


def require_alike(name: str, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
    ours, theirs = np.squeeze(ours), np.squeeze(theirs)
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _PIXEL_TOLERANCE:
        sides = [
            f"shape {list(values.shape)}, mean {values.mean():.3f}, spread {values.std():.3f}"
            for values in (ours, theirs)
        ]
        raise _difference(name, "pixels", "They are", sides)


def _difference(name: str, what: str, how: str, sides: Sequence[str]) -> DatasetError:
    return DatasetError(
        f"for {name}, this build would not give the {what} that the model's own code gives. "
        f"{how}:\n  this build, {sides[0]}\n"
        f"  the model's own code, {sides[1]}\n"
        "Nothing was built. Please report this, with the model's name."
    )
