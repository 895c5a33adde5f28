# MOVED
from wds_load.adapters.pixels import pixel_values as pixel_values
