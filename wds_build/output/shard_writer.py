# MOVED
import sys

from wds_build.run.shards import ClosedShard as PackedShard
from wds_build.run.shards import ShardWriter as ShardPacker

sys.modules[__name__] = sys.modules["wds_build.run.shards"]  # for tests that patch this module
