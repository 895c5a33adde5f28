# MOVED
from wds_load.format.manifest import CodeSpec as CodeSpec
from wds_load.format.manifest import FLOAT_TYPES as FLOAT_TYPES
from wds_load.format.manifest import NO_CODES as NO_CODES
from wds_load.format.manifest import STORED_TYPES as STORED_TYPES
