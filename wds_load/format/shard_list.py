# MOVED
from wds_load.format.tables import SHARD_COLUMNS as SHARD_COLUMNS
from wds_load.format.tables import ShardList as ShardList
from wds_load.format.tables import TABLE_SHARDS as TABLE_SHARDS
from wds_load.format.tables import shard_table as shard_table
