# MOVED
from wds_load.layout.images.tiles import SmolVLMRule as SmolVLMRule
