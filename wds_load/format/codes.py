"""How one position's visual code is stored: packed bits, indices in a narrow integer, or floats."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_load.errors import UsageError
from wds_load.format.lazy import cached_property

STORED_TYPES: dict[str, np.dtype[Any]] = {
    "none": np.dtype("u1"),
    "bits": np.dtype("u1"),
    "uint8": np.dtype("u1"),
    "uint16": np.dtype("<u2"),
    "uint32": np.dtype("<u4"),
    "float16": np.dtype("<f2"),
    # numpy has no such type, so these are kept as their bits: the upper half of a float32's.
    "bfloat16": np.dtype("<u2"),
    "float32": np.dtype("<f4"),
}
FLOAT_TYPES = ("float16", "bfloat16", "float32")
MAX_CODE_VALUES = 1 << 20


@dataclass(frozen=True)
class CodeSpec:
    """The type and the unpacked shape of one position's code."""

    type: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        sizes_fit = len(self.shape) <= 8 and all(
            type(size) is int and 0 <= size <= MAX_CODE_VALUES for size in self.shape
        )
        if (
            self.type not in STORED_TYPES
            or not sizes_fit
            or math.prod(size or 1 for size in self.shape) > MAX_CODE_VALUES
            or (self.type == "bits" and not self.shape)
        ):
            raise UsageError(f"codes of type {self.type!r} and shape {self.shape} cannot be stored")

    @classmethod
    def for_indices(cls, codebook_size: int, shape: tuple[int, ...] = ()) -> "CodeSpec":
        return cls(np.min_scalar_type(codebook_size - 1).name, shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return STORED_TYPES[self.type]

    @cached_property
    def packed_shape(self) -> tuple[int, ...]:
        if self.type == "bits":
            return (*self.shape[:-1], -(-self.shape[-1] // 8))
        return self.shape

    @cached_property
    def position_bytes(self) -> int:
        return math.prod(self.packed_shape) * self.dtype.itemsize

    def view(self, data: bytes | bytearray | memoryview, positions: int) -> NDArray[Any]:
        """Stored bytes as an array of packed codes, without a copy."""
        return np.frombuffer(data, self.dtype).reshape(positions, *self.packed_shape)

    def pack(self, values: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `unpack`. Floats go to the nearest stored value, which may be infinite."""
        if self.type == "bits":
            return np.packbits(values.astype(np.uint8), axis=-1)
        with np.errstate(over="ignore"):
            if self.type != "bfloat16":
                return values.astype(self.dtype)
            bits = values.astype(np.float32).view(np.uint32)
        # A tie goes to the even side, as in torch.
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(self.dtype)

    def unpack(self, packed: NDArray[Any]) -> NDArray[Any]:
        """Bits as uint8 zeros and ones, highest first; indices as int64; floats as floats.

        bfloat16 becomes float32, which holds it exactly.
        """
        if self.type == "bits":
            return np.unpackbits(packed, axis=-1, count=self.shape[-1])
        if self.type == "bfloat16":
            return (packed.astype(np.uint32) << 16).view(np.float32)
        return packed if packed.dtype.kind == "f" else packed.astype(np.int64)


# Images that are kept as pixels have positions, and nothing in them.
NO_CODES = CodeSpec("none", (0,))
