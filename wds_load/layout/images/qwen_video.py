# MOVED
from wds_load.layout.images.grids import Qwen3Video as Qwen3Video
from wds_load.layout.images.grids import MERGED as MERGED
