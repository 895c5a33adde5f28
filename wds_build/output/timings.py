# MOVED
from wds_build.run.report import read_timings as read_timings
