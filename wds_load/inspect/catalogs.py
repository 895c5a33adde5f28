# MOVED
from wds_load.inspect.target import catalog_from_sidecars as catalog_from_sidecars
