# MOVED
from wds_load.adapters.model_checks import RECURRENT as RECURRENT
