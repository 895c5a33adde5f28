"""One JSON text to a value, within stated limits, and the brackets that give it its shape."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wds_build.trajectory import BadRow

MAX_DEPTH = 200

_STEP = np.zeros(256, np.int8)
_STEP[[*b"[{"]], _STEP[[*b"]}"]] = 1, -1
_IS_MARK = bytes(byte in b'[]{},"' for byte in range(256))
_PIECE = 1 << 20


@dataclass
class Brackets:
    """Follows the nesting of a text that is fed in pieces, far faster than parsing it."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def feed(self, piece: bytes) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The brackets and commas outside strings: places, bytes, and the depth after each."""
        plain = b" " + piece[1:] if self.escaped else piece
        plain = plain.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self.escaped = plain.endswith(b"\\")
        places = np.flatnonzero(np.frombuffer(plain.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(plain, np.uint8)[places]
        quotes = marks == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ self.quoted
        self.quoted = bool(inside[-1]) if len(inside) else self.quoted
        outside = ~(inside | quotes)
        depths = self.depth + np.cumsum(_STEP[marks[outside]], dtype=np.int64)
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return places[outside], marks[outside], depths


def parse(data: bytes, line: int) -> Any:
    """The value of a text that starts on that line of its file. Raises `BadRow`."""
    if _too_deep(data):
        raise BadRow(f"line {line}: the JSON nests more than {MAX_DEPTH} deep", "broken JSON")
    try:
        return json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise BadRow(f"line {line} is not UTF-8 text", "damaged text") from None
    except json.JSONDecodeError as error:
        where = f"line {line + error.lineno - 1} is broken JSON"
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        raise BadRow(
            f"{where}: {error.msg.removesuffix(' at')} near {near!r}", "broken JSON"
        ) from None
    except ValueError:
        raise BadRow(f"line {line} has a number of thousands of digits", "broken JSON") from None


def embedded(cell: Any, accept: Callable[[Any], object]) -> Any:
    """What a string spells in JSON, if that is an object or a list whose items are all accepted."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        value = parse(cell.encode(errors="surrogatepass"), 1)
    except BadRow:
        return cell
    return value if all(map(accept, value if isinstance(value, list) else [value])) else cell


def _too_deep(data: bytes) -> bool:
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    brackets = Brackets()
    pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return any(brackets.feed(piece)[2].max(initial=0) > MAX_DEPTH for piece in pieces)
