"""Stream interleaved text and images from WebDataset shards.

Names are imported when they are first used, so that `Dataset` and `wds-inspect` need no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wds_load.batch.batch import Batch, collate
    from wds_load.codecs.decoding import codes_to_image
    from wds_load.dataset import Dataset, decode
    from wds_load.errors import DatasetError
    from wds_load.format.sample import Sample
    from wds_load.format.spans import Span, Transition
    from wds_load.loader import Loader
    from wds_load.mixture import Mixture

__all__ = ["Batch", "Dataset", "DatasetError", "Loader", "Mixture", "Sample", "Span"]
__all__ += ["Transition", "codes_to_image", "collate", "decode"]

_MODULES = {
    "Batch": "batch.batch",
    "Dataset": "dataset",
    "DatasetError": "errors",
    "Loader": "loader",
    "Mixture": "mixture",
    "Sample": "format.sample",
    "Span": "format.spans",
    "Transition": "format.spans",
    "codes_to_image": "codecs.decoding",
    "collate": "batch.batch",
    "decode": "dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
