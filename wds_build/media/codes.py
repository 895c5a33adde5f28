# MOVED
from wds_build.media.images import StoredCodes as StoredCodes
from wds_build.media.images import as_array as as_array
from wds_build.media.images import content_of as content_of
from wds_build.media.images import grid_size as grid_size
from wds_build.media.images import stored_form as stored_form
