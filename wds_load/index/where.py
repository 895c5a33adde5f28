# MOVED
from wds_load.index.filters import Where as Where
from wds_load.index.filters import parse_where as parse_where
