"""What the builder asks of an image encoder."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from wds_load.format.codes import CodeSpec
from wds_load.format.manifest import Geometry, VisionInfo

Pixels = NDArray[np.uint8]

# torch's allocator and the CUDA runtime say the first, cuBLAS and cuDNN the others.
_OUT_OF_MEMORY = ("out of memory", "_STATUS_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED")


class Encoder(Protocol):
    def __call__(self, images: Sequence[Pixels], /) -> Any:
        """One pass over `[height, width, 3]` images whose sides are whole positions.

        Returns every position's stored code, in order, as an array, a tensor or a future of one.
        It may still be in the making: another thread waits for it.
        """


@dataclass(frozen=True)
class Vision:
    """An encoder that is described but not loaded, so that a dry run touches no weights.

    `load` takes a device and a dtype, and is `None` where no codes are made. `uses_torch` is
    false where neither of those two matters.
    """

    name: str
    codes: CodeSpec
    geometry: Geometry
    hash_weights: Callable[[], str]
    load: Callable[[str, str], Encoder] | None
    codebook_size: int | None = None
    uses_torch: bool = True

    def info(self) -> VisionInfo:
        weights = self.hash_weights()
        return VisionInfo(self.name, weights, self.codes, self.geometry, self.codebook_size)


def finished(codes: Any) -> NDArray[Any]:
    """What an encoder returned, as an array, once it is made."""
    codes = codes.result() if isinstance(codes, Future) else codes
    if hasattr(codes, "detach"):
        codes = codes.detach().cpu()
        # numpy has no bfloat16, and float32 holds every narrower float exactly.
        codes = codes.float() if codes.is_floating_point() else codes
    return np.asarray(codes.cpu() if hasattr(codes, "cpu") else codes)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an encoder failed for lack of GPU memory.

    Only torch's own allocator raises `OutOfMemoryError`. The libraries that it calls allocate too,
    and their failures are plain `RuntimeError`s, so the message decides.
    """
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY)
