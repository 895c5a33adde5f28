# MOVED
from wds_build.encoders.protocol import pack_image_codes as stored_image  # noqa: F401
