# MOVED
from wds_load.storage.hub import BucketStore as BucketStore
