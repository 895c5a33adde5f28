# MOVED
from wds_load.adapters.uniar import uniar_log_probs as uniar_log_probs
from wds_load.adapters.uniar import uniar_loss as uniar_loss
