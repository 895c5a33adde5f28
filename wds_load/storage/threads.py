# MOVED
from wds_load.storage.concurrency import CancellableExecutor as Transfers  # noqa: F401
from wds_load.storage.concurrency import pause as pause
