# MOVED
from wds_load.index.filters import IdSubset as IdSubset
from wds_load.index.filters import RowSubset as RowSubset
from wds_load.index.filters import Subset as Subset
from wds_load.index.filters import read_subset as read_subset
from wds_load.index.filters import subset_rows as subset_rows
