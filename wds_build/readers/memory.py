# MOVED
from wds_build.readers.source_files import MemoryRows as MemoryRows
