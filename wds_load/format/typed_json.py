# MOVED
from wds_load.format.manifest import decode_versioned as decode_versioned
from wds_load.format.manifest import dump_json as dump_json
from wds_load.format.manifest import from_json as from_json
from wds_load.format.manifest import parse_json as parse_json
from wds_load.format.manifest import parse_versioned as parse_versioned
