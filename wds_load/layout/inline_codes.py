# MOVED
from wds_load.layout.codes import inline_codes as inline_codes
