"""A source's samples as they are. Media with no caption have no loss, and are left out."""

from collections.abc import Sequence

import numpy as np

from wds_load.format.index import Table
from wds_load.format.sample import Sample
from wds_load.format.spans import Ints
from wds_load.views.view import Context, Examples, Mask, Wanted


class Stored:
    def serves(self, counts: Table, rows: Ints) -> Mask:
        targets = counts.column("text_targets", rows) + counts.column("visual_targets", rows)
        return np.asarray(targets > 0)

    def examples(self, context: Context, rows: Ints) -> Examples:
        return Examples(rows, None, unchanged)


def unchanged(wanted: Sequence[Wanted]) -> list[Sample]:
    return [record for record, _, _ in wanted]
