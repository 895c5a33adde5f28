# MOVED
from wds_load.storage.store import redact as redact
from wds_load.storage.store import redact_within as redact_within
from wds_load.storage.store import scheme_of as scheme_of
