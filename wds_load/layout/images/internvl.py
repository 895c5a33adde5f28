# MOVED
from wds_load.layout.images.tiles import InternVLRule as InternVLRule
