# MOVED
from wds_load.adapters.pixels import cut_tiles as cut_tiles
