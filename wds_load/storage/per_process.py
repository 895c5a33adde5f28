# MOVED
from wds_load.storage.concurrency import PerProcess as PerProcess
