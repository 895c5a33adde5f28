"""What the builder asks of an image encoder, and the checks on what an encoder returns.

An encoder cuts an image into a grid of positions and gives each position a code: bits, an index or
floats. A *pass* is one call of an encoder, on several images. This module does not import torch.

A user's own encoder is named as `--encoder package.module:factory`: see `docs/reference/codes.md`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import DatasetError, whole_number
from wds_load.format.manifest import FLOAT_TYPES, CodeSpec, Geometry, VisionInfo
from wds_load.format.sample import MAX_POSITION_PIXELS
from wds_load.terminal import load_function

#: An RGB image, `[height, width, 3]`.
Pixels = NDArray[np.uint8]
#: Runs one pass over images whose sides are whole numbers of positions. It returns the codes of all
#: positions in their stored form, image after image, as an array, a tensor or a future of one. The
#: pass may still be running: `as_array` waits for it.
Encoder = Callable[[Sequence[Pixels]], Any]

# torch's allocator and the CUDA runtime say the first, cuBLAS and cuDNN the others.
_OUT_OF_MEMORY = ("out of memory", "_STATUS_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED")
# What the factory returns must have one attribute of each group.
_REQUIRED = (
    ("position_pixels", "patch_size"),
    ("codebook_size", "code_type"),
    ("version",),
    ("load",),
)


@dataclass(frozen=True)
class Vision:
    """An encoder that is described but not loaded, so that a dry run touches no weights."""

    name: str
    codes: CodeSpec
    geometry: Geometry
    hash_weights: Callable[[], str]
    #: Takes a device and a dtype, such as `cuda:0` and `bfloat16`. `None` if no codes are made.
    load: Callable[[str, str], Encoder] | None
    codebook_size: int | None = None
    #: False where neither the device nor the dtype matters.
    uses_torch: bool = True
    #: Why a model that has a vision tower is given text alone.
    refusal: str = ""

    def info(self) -> VisionInfo:
        """What a dataset records of the encoder. It reads the weights, to hash them."""
        weights = self.hash_weights()
        return VisionInfo(self.name, weights, self.codes, self.geometry, self.codebook_size)


def as_array(codes: Any) -> NDArray[Any]:
    """Wait for what an encoder returned, and copy it to the host if it is on a device."""
    if isinstance(codes, Future):
        codes = codes.result()
    is_tensor = hasattr(codes, "detach")
    if hasattr(codes, "cpu"):
        codes = codes.cpu()
    if is_tensor:
        codes = codes.detach()
        if codes.is_floating_point():
            # numpy has no bfloat16, and float32 holds every narrower float exactly.
            codes = codes.float()
    return np.asarray(codes)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an encoder failed for lack of GPU memory.

    Only torch's own allocator raises `OutOfMemoryError`. The libraries that it calls allocate too,
    and their failures are plain `RuntimeError`s, so the message decides.
    """
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)


def pack_pass_codes(
    images: Sequence[Pixels],
    results: Sequence[Any],
    spec: CodeSpec,
    position_pixels: int,
    codebook_size: int | None = None,
) -> NDArray[Any]:
    """Check an array or tensor of codes for each image, and join them in their stored form."""
    if len(results) != len(images):
        raise DatasetError(f"the encoder gave {len(results)} results for {len(images)} images")
    packed = []
    for image, codes in zip(images, results, strict=True):
        rows = image.shape[0] // position_pixels
        cols = image.shape[1] // position_pixels
        packed.append(pack_image_codes(codes, rows, cols, spec, codebook_size))
    return np.concatenate(packed)


def pack_image_codes(
    values: Any,
    rows: int,
    cols: int,
    spec: CodeSpec,
    codebook_size: int | None,
    giver: str = "the encoder",
) -> NDArray[Any]:
    """Check one image's codes, and return them in their stored form.

    `values` is `[rows, cols, *spec.shape]` or `[rows * cols, *spec.shape]`. Without the checks, an
    index could wrap round or a float overflow unseen. Errors say that `giver` gave the codes.
    """
    codes = as_array(values)
    if codes.shape not in ((rows, cols, *spec.shape), (rows * cols, *spec.shape)):
        raise DatasetError(
            f"{giver} gave codes of shape {list(codes.shape)} for an image of {rows} rows and "
            f"{cols} columns, not {[rows, cols, *spec.shape]}"
        )
    codes = codes.reshape(-1, *spec.shape)
    if spec.type in FLOAT_TYPES:
        return _pack_floats(codes, spec, giver)
    if codes.dtype.kind not in "biu":
        raise DatasetError(f"{giver} gave codes of type {codes.dtype}, not integers")
    size = codebook_size or 2
    if codes.min() < 0 or codes.max() >= size:
        raise DatasetError(
            f"{giver} gave codes from {codes.min()} to {codes.max()}, outside its codebook "
            f"of {size}"
        )
    return spec.pack(codes)


def _pack_floats(codes: NDArray[Any], spec: CodeSpec, giver: str) -> NDArray[Any]:
    if codes.dtype.kind != "f":
        raise DatasetError(f"{giver} gave codes of type {codes.dtype}, not floats")
    if not np.isfinite(codes).all():
        raise DatasetError(f"{giver} gave codes that are NaN or infinite")
    packed = spec.pack(codes)
    if not np.isfinite(spec.unpack(packed)).all():
        raise DatasetError(
            f"{giver} gave codes as large as {np.abs(codes).max():.4g}, which {spec.type} cannot "
            "hold: choose another --code-type"
        )
    return packed


def custom_vision(name: str, code_type: str | None = None) -> Vision:
    """Call the factory `name`, and check its result. `code_type` overrides that of its floats."""
    plugin = load_function(name, "--encoder")()
    missing = [
        " or ".join(group)
        for group in _REQUIRED
        if not any(hasattr(plugin, attribute) for attribute in group)
    ]
    if missing:
        raise DatasetError(f"what {name} returns has no {'; no '.join(missing)}")
    geometry = _read_geometry(plugin)
    spec, codebook_size = _read_code_spec(plugin, code_type)

    def load(device: str, dtype: str) -> Encoder:
        unchecked = plugin.load(device, dtype)

        def encode(images: Sequence[Pixels]) -> Any:
            return pack_pass_codes(images, unchecked(images), spec, geometry.step, codebook_size)

        return encode

    return Vision(name, spec, geometry, lambda: str(plugin.version), load, codebook_size)


def _read_geometry(plugin: Any) -> Geometry:
    merge = whole_number("merge_size", getattr(plugin, "merge_size", 1))
    stated_side = getattr(plugin, "position_pixels", None)
    if getattr(plugin, "patch_size", None) is None:
        patch = whole_number("position_pixels", stated_side) // merge
    else:
        patch = whole_number("patch_size", plugin.patch_size)
    side = patch * merge
    if stated_side not in (None, side) or side > MAX_POSITION_PIXELS:
        raise DatasetError(
            f"the encoder has position_pixels={stated_side}, patch_size={patch} and "
            f"merge_size={merge}: the first must be the product of the others, and at most "
            f"{MAX_POSITION_PIXELS}"
        )
    return Geometry(patch=patch, merge=merge, min_pixels=side * side)


def _read_code_spec(plugin: Any, code_type: str | None) -> tuple[CodeSpec, int | None]:
    """How the codes are stored and, for indices, the size of their codebook."""
    shape = tuple(whole_number("code_shape", n) for n in getattr(plugin, "code_shape", ()))
    if getattr(plugin, "codebook_size", None) is not None:
        size = whole_number("codebook_size", plugin.codebook_size, 2)
        if size == 2 and shape:
            return CodeSpec("bits", shape), None
        return CodeSpec.for_indices(size, shape), size
    stated_type = getattr(plugin, "code_type", None)
    if stated_type not in FLOAT_TYPES:
        raise DatasetError(
            f"the encoder's code_type is {stated_type!r}: choose from {', '.join(FLOAT_TYPES)}, "
            "or for integers give a codebook_size"
        )
    return CodeSpec(code_type or str(stated_type), shape), None
