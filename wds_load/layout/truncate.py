# MOVED
from wds_load.layout.cutting import truncate as truncate
