# MOVED
from wds_load.format.tables import concatenated_ranges as concatenated_ranges
