# MOVED
from wds_load.storage.connections import with_message as with_message
