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
# A header's size field is bytes 124 to 135, and its checksum, the sum of its bytes, 148 to 154.
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])

Size = TypeVar("Size", int, NDArray[np.int64])

member_checksum = xxh3_64_intdigest


def split_checksum(start: memoryview, rest: memoryview) -> int:
    """`member_checksum` of a member that is in two pieces."""
    state = xxh3_64(start)
    state.update(rest)
    return state.intdigest()


def member_bytes(size: Size) -> Size:
    """The bytes that a record of `size` bytes takes: a header block, and padding to a block."""
    return (size + (2 * BLOCK - 1)) & -BLOCK


def make_member(sample_id: str, data: bytes) -> bytes:
    """A record as a tar member. The header is what `tarfile` writes, in a tenth of its time."""
    name = f"{sample_id}.{EXTENSION}".encode()
    size = b"%011o" % len(data)
    checksum = b"%06o" % (_BLANK_SUM + sum(name) + sum(size))
    header = (name, _BLANK[len(name) : 124], size, _BLANK[135:148], checksum, _BLANK[154:])
    return b"".join((*header, data, bytes(-len(data) % BLOCK)))
