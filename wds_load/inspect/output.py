# MOVED
from wds_load.terminal import Answer as Answer
from wds_load.terminal import emit as emit
