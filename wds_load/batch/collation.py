# MOVED
from wds_load.batch.batch import collate as collate
from wds_load.batch.batch import shape_batch as shape_batch
