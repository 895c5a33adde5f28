# MOVED
from wds_build.run.job import BaseDataset as Base
