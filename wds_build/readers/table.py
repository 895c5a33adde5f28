# MOVED
from wds_build.readers.layouts import reader_of as container_of

__all__ = ["container_of"]
