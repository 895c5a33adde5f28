# MOVED
from wds_load.index.catalog import Counts as Counts
from wds_load.index.catalog import ChunkReader as IndexPiece
