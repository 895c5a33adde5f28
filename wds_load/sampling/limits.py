# MOVED
from wds_load.sampling.batching import Limits as Limits
