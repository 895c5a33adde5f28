"""A user's own encoder: `--encoder package.module:factory`. See `docs/codes.md`."""

from typing import Any

from wds_build.encoders.protocol import Encoder, Vision
from wds_build.encoders.stored import stored_codes
from wds_build.plugins import load_function
from wds_load.errors import DatasetError, whole_number
from wds_load.format.codes import FLOAT_TYPES, CodeSpec
from wds_load.format.manifest import Geometry
from wds_load.format.sample import MAX_POSITION_PIXELS

_NEEDED = (
    ("position_pixels", "patch_size"),
    ("codebook_size", "code_type"),
    ("version",),
    ("load",),
)


def custom_vision(name: str, code_type: str | None = None) -> Vision:
    described = load_function(name, "--encoder")()
    lacking = [names for names in _NEEDED if not any(hasattr(described, n) for n in names)]
    if lacking:
        missing = "; no ".join(" or ".join(names) for names in lacking)
        raise DatasetError(f"what {name} returns has no {missing}")
    geometry, (spec, size) = _geometry(described), _codes(described, code_type)

    def load(device: str, dtype: str) -> Encoder:
        encode = described.load(device, dtype)
        return lambda images: stored_codes(images, encode(images), spec, geometry.step, size)

    return Vision(name, spec, geometry, lambda: str(described.version), load, size)


def _geometry(described: Any) -> Geometry:
    merge = whole_number("merge_size", getattr(described, "merge_size", 1))
    patch, step = (getattr(described, name, None) for name in ("patch_size", "position_pixels"))
    if patch is None:
        patch = whole_number("position_pixels", step) // merge
    else:
        patch = whole_number("patch_size", patch)
    if step not in (None, patch * merge) or patch * merge > MAX_POSITION_PIXELS:
        raise DatasetError(
            f"the encoder has position_pixels={step}, patch_size={patch} and merge_size={merge}: "
            f"the first must be the product of the others, and at most {MAX_POSITION_PIXELS}"
        )
    return Geometry(patch=patch, merge=merge, min_pixels=(patch * merge) ** 2)


def _codes(described: Any, code_type: str | None) -> tuple[CodeSpec, int | None]:
    """How the codes are stored and, for indices, the size of their codebook."""
    shape = tuple(whole_number("code_shape", n) for n in getattr(described, "code_shape", ()))
    if (size := getattr(described, "codebook_size", None)) is not None:
        size = whole_number("codebook_size", size, 2)
        if size == 2 and shape:
            return CodeSpec("bits", shape), None
        return CodeSpec.for_indices(size, shape), size
    if (stated := getattr(described, "code_type", None)) not in FLOAT_TYPES:
        raise DatasetError(
            f"the encoder's code_type is {stated!r}: choose from {', '.join(FLOAT_TYPES)}, or for "
            "integers give a codebook_size"
        )
    return CodeSpec(code_type or str(stated), shape), None
