# MOVED
from wds_load.storage.store import COUNTERS as COUNTERS
from wds_load.storage.store import Traffic as Traffic
