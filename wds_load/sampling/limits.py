"""What a batch may hold, and the shape that it is then padded to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wds_load.errors import UsageError, whole_number
from wds_load.format.spans import Ints

DEFAULT_BATCH_SIZE = 8
SMALLEST_BUCKET = 128


@dataclass(frozen=True)
class Limits:
    """`sides` is 2 where samples are preference pairs, each of which takes two rows."""

    batch_size: int | None = None
    token_budget: int | None = None
    pack: bool = False
    buckets: bool | tuple[int, ...] = False

    @classmethod
    def of(
        cls,
        batch_size: int | None,
        token_budget: int | None,
        pack: bool = False,
        buckets: bool | Sequence[int] | None = False,
    ) -> "Limits":
        """Check a user's arguments, and make the limits from them."""
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size)
        if token_budget is not None:
            token_budget = whole_number("token_budget", token_budget)
        elif buckets:
            raise UsageError("buckets need a token_budget")
        elif pack and batch_size is None:
            raise UsageError("pack needs a token_budget or a batch_size, to say how long a row is")
        elif batch_size is None:
            batch_size = DEFAULT_BATCH_SIZE
        if pack and buckets:
            raise UsageError("pack already gives every batch one shape: leave out buckets")
        if buckets and buckets is not True:
            lengths = tuple(sorted({whole_number("a bucket", length) for length in buckets}))
            if token_budget and lengths[-1] > token_budget:
                raise UsageError(f"the bucket {lengths[-1]} is over token_budget={token_budget}")
            return cls(batch_size, token_budget, False, lengths)
        return cls(batch_size, token_budget, bool(pack), bool(buckets))

    def bucket_lengths(self, sides: int = 1) -> tuple[int, ...]:
        """The budget itself is always the last, so that whatever fits it has a bucket."""
        if not self.buckets or not self.token_budget:
            return ()
        budget = max(1, self.token_budget // sides)
        powers = (SMALLEST_BUCKET << shift for shift in range(budget.bit_length()))
        lengths = powers if self.buckets is True else self.buckets
        return (*(length for length in lengths if length < budget), budget)

    def padded(self, lengths: Ints, sides: int = 1) -> Ints:
        """The length to which each sample would be padded if it were alone."""
        if not self.buckets:
            return lengths
        steps = np.array(self.bucket_lengths(sides))
        bucket = steps[np.minimum(np.searchsorted(steps, lengths), len(steps) - 1)]
        return np.asarray(np.maximum(bucket, lengths))

    def shape(self, rows: int, length: int, sides: int = 1) -> tuple[int, int]:
        """The padded shape of one side of a batch. A sample over the budget keeps its length."""
        budget = (self.token_budget or 0) // sides
        if self.pack:
            return 1, max(length, budget)
        if not self.buckets or length > budget:
            return rows, length
        steps = self.bucket_lengths(sides)
        length = steps[bisect_left(steps, length)]
        return max(rows, min(budget // length, self.batch_size or budget)), length
