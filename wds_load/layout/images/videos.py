# MOVED
from wds_load.layout.disassemble import own_videos as own_videos
