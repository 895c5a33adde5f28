"""How far one key of a mixture has come, and its batches from there on.

Epochs lie end to end, so a turn may finish one and start the next, or hold many: no rank waits. An
epoch's batches are cut into contiguous *stretches*, one for each reader, and are *dealt* from those
in rotation. When the number of stretches changes, what is left is cut anew.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wds_load.format.spans import Ints

#: Reorders batches that lie at `[stretch, rotation]`, given the rotations' numbers. A -1 stays.
Arrange = Callable[[Ints, Ints], Ints]


class Edition(NamedTuple):
    """What an epoch of a key is planned from. An append changes it, and so may another key.

    `samples` names those that the datasets had at that `extent`. `plan` is the order's version.
    """

    samples: str
    extent: tuple[int, ...]
    plan: int
    pool_bytes: int
    batches: int


class Run(NamedTuple):
    """So many batches were dealt from `width` stretches."""

    width: int
    dealt: int = 0


class Place(NamedTuple):
    """A key's progress: `runs` into an epoch of `edition`. The epochs after it are of `later`."""

    edition: Edition
    later: Edition
    epoch: int = 0
    runs: tuple[Run, ...] = (Run(0),)
    turns: int = 0

    @property
    def width(self) -> int:
        return self.runs[-1].width

    @property
    def dealt(self) -> int:
        """The batches dealt since the epoch began or was last cut anew."""
        return self.runs[-1].dealt

    @property
    def left(self) -> int:
        """The batches left in this epoch. There is always one."""
        return self.edition.batches - sum(run.dealt for run in self.runs)

    def batches_before(self, epoch: int) -> int:
        return self.left + (epoch - self.epoch - 1) * self.later.batches

    def stretches(self, count: int) -> Ints:
        """The stretch of each of the next batches."""
        return np.arange(self.dealt, self.dealt + count) % self.width

    def after(self, batches: int) -> "Place":
        if batches < self.left:
            return self._replace(runs=(*self.runs[:-1], Run(self.width, self.dealt + batches)))
        epochs, dealt = divmod(batches - self.left, self.later.batches)
        return self.entering(self.epoch + 1 + epochs).after(dealt)

    def after_turns(self, turns: int, batches_each: int) -> "Place":
        return self.after(turns * batches_each)._replace(turns=self.turns + turns)

    def entering(self, epoch: int) -> "Place":
        return Place(self.later, self.later, epoch, (Run(self.width),), self.turns)

    def divided(self, width: int) -> "Place":
        return self if width == self.width else self.cut_anew(width)

    def cut_anew(self, width: int) -> "Place":
        return self._replace(runs=(*(run for run in self.runs if run.dealt), Run(width)))

    def followed_by(self, later: Edition) -> "Place":
        """This place with `later` as the edition of each epoch that has not begun."""
        place = self._replace(later=later)
        return place if self.left < self.edition.batches else place.entering(self.epoch)


def dealing(place: Place, rank: int | None, arrange: Arrange) -> Ints:
    """The batches of the place's last run, the dealt ones too, at `[rotation, stretch]`.

    `rank` is the one whose batch is at `place`. Each rotation is then a turn, so the first begins
    with -1 where the epoch before ended in it. With `global_batches` there is no such rank, and
    rotations count from the key's first batch: they are updates where its share is a whole number.
    """
    left = np.arange(place.edition.batches)
    for number, (width, dealt) in enumerate(place.runs, 1):
        within, stretch = np.divmod(np.arange(len(left)), width)
        each, odd = divmod(len(left), width)
        order = left[stretch * each + np.minimum(stretch, odd) + within]
        if rank is None:
            since = sum(run.dealt for run in place.runs[number - 1 :])
            first, late = divmod(place.turns - since, width)
        else:
            # Earlier runs ended with a whole turn.
            first, late = 0, ((rank if number == len(place.runs) else 0) - dealt) % width
        grid = np.full((-(-(late + len(order)) // width), width), -1)
        grid.flat[late : late + len(order)] = order
        grid = arrange(grid.T, first + np.arange(len(grid))).T
        left = np.sort(grid[grid >= 0][dealt:])
    return grid
