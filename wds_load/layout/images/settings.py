"""Reading a processor's settings, which each version of transformers saves a little differently."""

from collections.abc import Mapping
from typing import Any

from wds_load.errors import DatasetError

#: A mean and a standard deviation for each channel.
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

HALVES: Normalisation = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
CLIP: Normalisation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# Pillow's numbers for its filters.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3

_USUAL = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}


def stated(config: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """Those settings, each with its default where the checkpoint has none, or null."""
    found = {name: config[name] for name in defaults if config.get(name) is not None}
    return defaults | {
        name: {k: v for k, v in value.items() if v} if isinstance(value, dict) else value
        for name, value in found.items()
    }


def require(config: Mapping[str, Any], whose: str = "image", **needed: Any) -> None:
    """Refuses a processor that does not resize and normalise, or differs from what is `needed`."""
    if not config:
        raise DatasetError("it has no preprocessor_config.json")
    needed = _USUAL | needed
    for name, value in stated(config, **needed).items():
        if value != needed[name]:
            raise DatasetError(
                f"its {whose} processor has {name}={value!r}, and only {needed[name]!r} is followed"
            )


def class_named(config: Mapping[str, Any], whose: str, known: tuple[str, ...]) -> str:
    """The processor's class, without the suffix of a backend. The first is the default."""
    name = str(config.get(f"{whose}_processor_type") or known[0])
    if (plain := name.removesuffix("Fast").removesuffix("Pil")) not in known:
        raise DatasetError(f"its {whose} processor is a {name}, and not a {' or '.join(known)}")
    return plain


def normalisation(config: Mapping[str, Any], usual: Normalisation) -> Normalisation:
    values = stated(config, image_mean=usual[0], image_std=usual[1]).values()
    mean, std = (tuple(v) if isinstance(v, list | tuple) else (v,) * 3 for v in values)
    return mean, std


def side_of(size: Any, name: str, *keys: str) -> int:
    """The side of a square, which a setting gives as a number or under each of those keys."""
    sides = [size.get(key) for key in keys] if isinstance(size, dict) else [size]
    if type(sides[0]) is not int or sides[0] < 1 or sides.count(sides[0]) < len(sides):
        raise DatasetError(
            f"its image processor has {name}={size!r}, and not one {' and '.join(keys)}"
        )
    return sides[0]
