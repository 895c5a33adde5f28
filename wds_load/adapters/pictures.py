"""A sample's stored images, for trainers that take pixels."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from PIL import Image

from wds_load.errors import DatasetError
from wds_load.format.image_files import open_picture
from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid, Sample
from wds_load.layout.images import image_rule
from wds_load.layout.images.rule import ImageRule

T = TypeVar("T")
R = TypeVar("R")

INLINE_CODES = "; if --code-offset put the codes in input_ids, pass text_only=True"
_DECODING_THREADS = 8
# What the published Qwen3-VL checkpoints ask, for samples that come without their dataset.
_QWEN3_VL = Geometry(min_pixels=65536)


def stored_images(sample: Sample, otherwise: str = "") -> list[tuple[bytes, Grid]]:
    """Each image's file and grid. `otherwise` adds the caller's own remedy to the message."""
    if len(sample.image_bytes) < len(sample.images):
        raise DatasetError(
            f"sample {sample.sample_id} has codes and no pixels: build the dataset with "
            f"--vision pixels, or with --keep-images to have both{otherwise}"
        )
    return [
        (data, image.grid) for data, image in zip(sample.image_bytes, sample.images, strict=True)
    ]


def geometry_for(samples: Iterable[Sample], known: Geometry | None) -> Geometry:
    """A loader's geometry or, if it fits the samples, Qwen3-VL's."""
    if known is not None:
        return known
    sizes = {(image.grid.patch, image.grid.merge) for sample in samples for image in sample.images}
    if sizes - {(_QWEN3_VL.patch, _QWEN3_VL.merge)}:
        raise DatasetError(
            "these images were not sized for Qwen3-VL, and only their dataset knows their model's "
            "settings: take the batch from a Loader or a Mixture, or collate a Dataset's samples"
        )
    return _QWEN3_VL


def rule_for(samples: Iterable[Sample], known: Geometry | None) -> ImageRule:
    geometry = geometry_for(samples, known)
    if (rule := image_rule(geometry)) is None:
        raise DatasetError(
            f"this dataset's images are for a {geometry.family} model, which this version of "
            "wds-interleaved does not know: upgrade it"
        )
    return rule


def in_threads(decode: Callable[[T], R], images: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_DECODING_THREADS, "wds-decode") as threads:
        return list(threads.map(decode, images))


def decode_picture(data: bytes, size: tuple[int, int] | None = None) -> Image.Image:
    """An image file as an RGB picture, at its stored size or resampled to `size`."""
    picture = open_picture(data).convert("RGB")
    picture.info = {}
    return picture.resize(size, Image.Resampling.BICUBIC) if size else picture
