"""A shard: a plain ustar archive whose members, `SAMPLE_ID.msg`, lie back to back.

A sample's checksum covers its whole member (header, content and padding), so a reader that
slices by offset notices damage anywhere in what it read.
"""

import tarfile
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

BLOCK = 512
END = bytes(2 * BLOCK)
# Neither webdataset nor `datasets` decodes `.msgpack`.
EXTENSION = "msg"

_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
# The checksum of that header, less the digits of its size.
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])

Size = TypeVar("Size", int, NDArray[np.int64])

member_checksum = xxh3_64_intdigest


def pieces_checksum(*pieces: memoryview) -> int:
    """`member_checksum` of a member that is not in one piece."""
    state = xxh3_64()
    for piece in pieces:
        state.update(piece)
    return state.intdigest()


def member_bytes(size: Size) -> Size:
    """What a sample of `size` bytes takes in the archive."""
    return (size + (2 * BLOCK - 1)) & -BLOCK


def make_member(sample_id: str, data: bytes) -> bytes:
    """With the header that `tarfile` would write, in a tenth of its time."""
    name, size = f"{sample_id}.{EXTENSION}".encode(), b"%011o" % len(data)
    checksum = b"%06o" % (_BLANK_SUM + sum(name) + sum(size))
    header = (name, _BLANK[len(name) : 124], size, _BLANK[135:148], checksum, _BLANK[154:])
    return b"".join((*header, data, bytes(-len(data) % BLOCK)))
