"""A checkpoint's processor, or as much of it as loads with the packages that are installed."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from wds_build.encoders.checkpoint import Checkpoint
from wds_load.layout.images.rule import ImageRule
from wds_load.layout.images.tiles import TileRule


def attempt(step: Callable[[], Any]) -> Any:
    """The step's result, or `None` if it fails. A template and a processor can raise anything."""
    with suppress(Exception):
        return step()
    return None


def load_whole(checkpoint: Checkpoint) -> Any:
    from transformers import AutoProcessor

    loaded = AutoProcessor.from_pretrained(checkpoint.location, trust_remote_code=False)
    return loaded if hasattr(loaded, "image_processor") else None


def load_image_processor(checkpoint: Checkpoint, rule: ImageRule) -> Any:
    import transformers

    location, options = checkpoint.location, {}
    size = checkpoint.configs["image"].get("size")
    # There, Qwen's processor on Pillow forgets the checkpoint's `size`.
    if transformers.__version__ < "5" and not isinstance(rule, TileRule) and size:
        names = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
        stated = checkpoint.configs["image"]
        options = {old: stated.get(old) or size.get(new) for old, new in names.items()}
    load: Callable[..., Any] = transformers.AutoImageProcessor.from_pretrained
    return load(location, trust_remote_code=False, **options)


def load_without_video(checkpoint: Checkpoint, family: str, images: Any, tokenizer: Any) -> Any:
    """The checkpoint's processor without its video processor, which needs torchvision."""
    import transformers

    configs = checkpoint.configs
    named = (config.get("processor_class") for config in configs.values())
    own: Any
    if name := next(filter(None, named), None):
        own = getattr(transformers, name)
    else:
        config = transformers.CONFIG_MAPPING[family]
        own = transformers.PROCESSOR_MAPPING[config]
    lenient = type(own.__name__, (own,), {"check_argument_for_proper_class": lambda *_: None})
    taken = inspect.signature(own.__init__).parameters
    settings = {key: value for key, value in configs["processor"].items() if key in taken}
    parts = {"image_processor": images, "tokenizer": tokenizer}
    return lenient(**settings | parts | {"video_processor": None})
