# MOVED
from wds_build.rewrite.inputs import is_shard as is_shard
