# MOVED
from wds_load.layout.images.tiles import LlavaRule as LlavaRule
