# MOVED
from wds_build.encoders.autoencoders import emu3_vision as emu3_vision
