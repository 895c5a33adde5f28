# MOVED
from wds_load.format.lazy import Displayed as Displayed
