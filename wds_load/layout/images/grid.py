# MOVED
from wds_load.layout.images.grids import GridRule as GridRule
from wds_load.layout.images.grids import fit_grid as fit_grid
from wds_load.layout.images.grids import smaller_caps as smaller_caps
