# MOVED
from wds_build.pipeline.splits import SPLIT_FOLDERS as FIRST_SPLIT_NAMES
from wds_build.pipeline.splits import SPLIT_NAMES as SPLIT_NAMES
from wds_build.pipeline.splits import _first_named_split as first_named_split
from wds_build.pipeline.splits import named_split as named_split
