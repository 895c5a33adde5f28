# MOVED
from wds_load.storage.ranged import WebStore as WebStore
