# MOVED
from wds_build.encoders.weightless import builtin_vision as builtin_vision
