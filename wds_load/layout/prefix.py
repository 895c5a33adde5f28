# MOVED
from wds_load.layout.turns import shared_length as shared_length
