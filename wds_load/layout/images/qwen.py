# MOVED
from wds_load.layout.images.grids import Qwen3Rule as Qwen3Rule
from wds_load.layout.images.grids import Qwen2Rule as QwenRule
from wds_load.layout.images.grids import Qwen2Rule as Qwen2Rule
from wds_load.layout.images.grids import Qwen25Rule as Qwen25Rule
