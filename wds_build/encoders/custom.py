"""A user's own encoder: `--encoder package.module:factory`. See `docs/extending.md`."""

from wds_build.encoders.indices import stored_codes
from wds_build.encoders.protocol import Encoder, Vision
from wds_build.plugins import load_function
from wds_load.errors import DatasetError
from wds_load.format.codes import CodeSpec
from wds_load.format.manifest import Geometry
from wds_load.order.limits import whole_number


def custom_vision(name: str) -> Vision:
    described = load_function(name, "--encoder")()
    needed = ("position_pixels", "codebook_size", "version", "load")
    if missing := [attribute for attribute in needed if not hasattr(described, attribute)]:
        raise DatasetError(f"what {name} returns has no {', '.join(missing)}")
    step = whole_number("position_pixels", described.position_pixels)
    size = whole_number("codebook_size", described.codebook_size, 2)
    shape = tuple(whole_number("code_shape", n) for n in getattr(described, "code_shape", ()))
    bits = size == 2 and bool(shape)
    spec = CodeSpec("bits", shape) if bits else CodeSpec.for_indices(size, shape)

    def load(device: str, dtype: str) -> Encoder:
        encode = described.load(device, dtype)
        return lambda images: stored_codes(images, encode(images), spec, step, size)

    geometry = Geometry(patch=step, merge=1, min_pixels=step * step)
    return Vision(
        name, spec, geometry, lambda: str(described.version), load, None if bits else size
    )
