# MOVED
from wds_build.rows.normalise import as_prompt as as_prompt
from wds_build.rows.normalise import normalise as tidy

__all__ = ["as_prompt", "tidy"]
