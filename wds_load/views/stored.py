"""A source's samples as they are. Records of media teach nothing until a view lays them out."""

from wds_load.catalog import Ints
from wds_load.format.index import Table
from wds_load.format.sample import Sample
from wds_load.views.view import Context, Draw, Examples, Mask, of_kind


class Stored:
    def serves(self, counts: Table, rows: Ints) -> Mask:
        return of_kind(counts, rows, "trajectory", "pair", "text")

    def examples(self, context: Context, rows: Ints) -> Examples:
        return Examples(rows, None, _unchanged)


def _unchanged(record: Sample, number: int, draw: Draw) -> Sample:
    return record
