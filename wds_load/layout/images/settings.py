# MOVED
from wds_load.layout.images.rule import BICUBIC as BICUBIC
from wds_load.layout.images.rule import BILINEAR as BILINEAR
from wds_load.layout.images.rule import CLIP as CLIP
from wds_load.layout.images.rule import LANCZOS as LANCZOS
from wds_load.layout.images.rule import normalisation as normalisation
from wds_load.layout.images.rule import require as require
from wds_load.layout.images.rule import stated as stated
