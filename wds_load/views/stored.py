# MOVED
from wds_load.views.view import StoredView as Stored
from wds_load.views.view import unchanged as unchanged
