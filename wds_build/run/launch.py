# MOVED
from wds_build.run.processes import BuildPart as BuildPart
from wds_build.run.processes import local_rank as local_rank
