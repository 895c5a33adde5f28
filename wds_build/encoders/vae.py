# MOVED
from wds_build.encoders.autoencoders import vae_folder as vae_folder
from wds_build.encoders.autoencoders import vae_vision as vae_vision
