# MOVED
from wds_build.run.worker import RowProgress as Meter
