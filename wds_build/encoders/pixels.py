# MOVED
from wds_build.encoders.checkpoint import family_of as family_of
from wds_build.encoders.checkpoint import read_geometry as read_geometry
from wds_build.encoders.weightless import pixels_vision as pixels_vision
