# MOVED
from wds_load.storage.store import lazy_buffer as untouched  # noqa: F401
from wds_load.storage.store import populate as populate
