"""A grid of codes between a model's own control tokens, which the layout's settings name."""

from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.images.grid import GridRule
from wds_load.layout.images.rule import Spelling
from wds_load.layout.settings import LayoutSettings, with_size


class OwnTokensRule(GridRule):
    def __init__(self, geometry: Geometry, settings: LayoutSettings) -> None:
        super().__init__(geometry)
        self._start, self.token, self._end = settings.image_markers
        self._row_end = settings.row_end
        self.placeholder, self.tokens = self.token, settings.image_tokens
        self.marked_placeholder = "".join(settings.image_markers)
        self.fixed_markers = not self._row_end

    def spell(self, grid: Grid) -> Spelling:
        start, end = (with_size(text, grid.rows, grid.cols) for text in (self._start, self._end))
        if not self._row_end:
            return start, grid.positions, end
        rows: Spelling = (grid.cols, self._row_end) * (grid.rows - 1)
        return start, *rows, grid.cols, self._row_end + end
