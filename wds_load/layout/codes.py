"""Image codes that the layout itself knows: indices among the ids, and the built-in code.

The built-in code has UniAR's shape, needs no weights, and decodes back to a picture. A position's
1,024 bits are 8x8 cells of 4x4 pixels, row by row, each a big-endian RGB565 colour.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from wds_load.format.manifest import CodeSpec, Geometry, VisionInfo
from wds_load.format.record import TokenSequence
from wds_load.format.sample import Grid, payload_mask

BUILTIN = VisionInfo("builtin", "rgb565", CodeSpec("bits", (4, 4, 64)), Geometry())
#: The pixels a side of a cell, and the cells a side of a position.
CELL = 4
_CELLS = 8
# Of red, green and blue in RGB565.
_HIGHEST = np.array([31, 63, 31], np.uint16)
_SHIFTS = np.array([11, 5, 0], np.uint16)


def inline_codes(
    sequence: TokenSequence, codes: bytes, spec: CodeSpec, offset: int | None
) -> TokenSequence:
    """Replace each placeholder by its code plus `offset`. With no offset, change nothing."""
    if offset is None or not sequence.images:
        return sequence
    indices = spec.unpack(spec.view(codes, sequence.images[-1].code_span.end)).ravel()
    input_ids = sequence.input_ids.copy()
    input_ids[payload_mask(sequence.images, len(input_ids))] = indices + offset
    return replace(sequence, input_ids=input_ids)


def encode_cells(cells: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Packed codes from an RGB picture that has been reduced by `CELL`."""
    levels = ((cells * _HIGHEST + 127) // 255) << _SHIFTS
    colours = (levels[..., 0] | levels[..., 1] | levels[..., 2]).astype(">u2")
    rows, cols = cells.shape[0] // _CELLS, cells.shape[1] // _CELLS
    by_position = colours.reshape(rows, _CELLS, cols, _CELLS).swapaxes(1, 2)
    return np.ascontiguousarray(by_position).view(np.uint8).reshape(-1, *BUILTIN.codes.packed_shape)


def decode_cells(packed: NDArray[np.uint8], grid: Grid) -> NDArray[np.uint8]:
    """One image's packed codes as an RGB picture, a quarter of its width and height."""
    colours = np.frombuffer(packed.tobytes(), ">u2").reshape(grid.rows, grid.cols, _CELLS, _CELLS)
    flat = colours.swapaxes(1, 2).reshape(grid.rows * _CELLS, grid.cols * _CELLS, 1)
    levels = (flat >> _SHIFTS) & _HIGHEST
    return np.asarray((levels * 255 + _HIGHEST // 2) // _HIGHEST, np.uint8)
