# MOVED
import sys

from wds_build.run.finish import PIECE_SAMPLES as PIECE_SAMPLES
from wds_build.run.finish import read_sidecars as read_sidecars
from wds_build.run.finish import write_index as write_index
from wds_build.run.finish import write_shard_tables as write_shard_tables

sys.modules[__name__] = sys.modules["wds_build.run.finish"]  # for tests that patch this module
