# MOVED
from wds_load.layout.codes import BUILTIN as BUILTIN
from wds_load.layout.codes import CELL as CELL
from wds_load.layout.codes import decode_cells as decode_cells
from wds_load.layout.codes import encode_cells as encode_cells
