# MOVED
from wds_load.format.sample import extension_of as extension_of
from wds_load.format.sample import open_picture as open_picture
