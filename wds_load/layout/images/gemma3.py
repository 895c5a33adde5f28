# MOVED
from wds_load.layout.images.tiles import Gemma3Rule as Gemma3Rule
