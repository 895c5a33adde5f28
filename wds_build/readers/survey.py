# MOVED
from wds_build.readers.file_reader import BlockCutter as BlockCutter
from wds_build.readers.file_reader import Scan as Survey
from wds_load.format.progress import Block as Block

__all__ = ["Block", "BlockCutter", "Survey"]
