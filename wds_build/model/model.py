# MOVED
from wds_build.model import Model as Model
from wds_build.model import open_model as open_model
