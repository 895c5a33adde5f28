# MOVED
from wds_load.adapters.uniar import uniar_freeze_encoder as uniar_freeze_encoder
from wds_load.adapters.uniar import uniar_from_codes as uniar_from_codes
