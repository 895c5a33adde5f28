# MOVED
from wds_load.layout.vocabulary import Encoded as Encoded
from wds_load.layout.vocabulary import EncodeRequest as Runs
