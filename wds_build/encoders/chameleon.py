# MOVED
from wds_build.encoders.autoencoders import chameleon_vision as chameleon_vision
