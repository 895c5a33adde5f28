# MOVED
from wds_load.storage.store import StoreFile as StoreFile
