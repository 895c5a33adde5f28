# MOVED
from wds_load.format.spans import concatenated_ranges as concatenated_ranges
