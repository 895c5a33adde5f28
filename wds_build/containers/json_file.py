"""Rows from JSON, streamed: one a line, the items of an array, or objects one after another.

A survey finds where rows begin without parsing them, so that a broken row is one bad row and a
block can be read from its first byte.
"""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import xxhash

from wds_build.containers.cells import Row
from wds_build.containers.json_text import Brackets, parse
from wds_build.containers.survey import Block, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store
from wds_load.storage.reader import StoreFile

MAX_ROW_BYTES = 256 << 20
NOT_AN_OBJECT = "not a JSON object"

_HEAD = _PIECE = 1 << 20
_BLOCK_ROWS, _BLOCK_BYTES = 256, 16 << 20
# A block of gzip is reached by unpacking all that is before it.
_MAX_GZIP_BLOCKS = 32
_ROWS_FOR_COLUMNS = 1000
_BLANK = b" \t\r\n"


@dataclass(frozen=True)
class _Text:
    """One row's text, which is None if it was too long to keep."""

    data: bytes | None
    start: int
    end: int
    line: int


def survey(store: Store, file: FileInfo) -> Survey:
    """Reads the whole file once. Its columns are those of its first rows, and of each block's."""
    name, digest = store.describe(file.path), xxhash.xxh3_128()
    columns: dict[str, None] = {}
    blocks: list[Block] = []
    with _opened(store, file) as stream:
        container, start, line = _recognise(stream, name)
        parsed = rows = first = 0
        opening = None
        for text in _texts(stream, container, start, line, name):
            digest.update(b"%d\n%s" % (text.end - text.start, text.data or b""))
            sampled = parsed < _ROWS_FOR_COLUMNS or not opening
            if sampled and not isinstance(row := _row(text), BadRow):
                columns |= dict.fromkeys(row)
                parsed += 1
            opening, rows = opening or text, rows + 1
            if rows - first == _BLOCK_ROWS or text.end - opening.start >= _BLOCK_BYTES:
                blocks.append(_block(len(blocks), first, rows, opening, text))
                opening, first = None, rows
        if opening:
            blocks.append(_block(len(blocks), first, rows, opening, text))
        if isinstance(stream, gzip.GzipFile):
            blocks = _joined(blocks, _MAX_GZIP_BLOCKS)
    return Survey(tuple(columns), tuple(blocks), digest.hexdigest(), container)


def read_rows(
    store: Store, file: FileInfo, container: str, blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    if not blocks:
        return
    name, left = store.describe(file.path), sum(block.rows for block in blocks)
    with _opened(store, file) as stream:
        texts = _texts(stream, container, blocks[0].start, blocks[0].line, name)
        for text in islice(texts, left):
            left -= 1
            yield _row(text)
    if left:
        raise DatasetError(f"{name} changed while it was being read")


@contextmanager
def _opened(store: Store, file: FileInfo) -> Iterator[Any]:
    try:
        with io.BufferedReader(StoreFile(store, file.path, file.size), 4 << 20) as stream:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DatasetError(f"{store.describe(file.path)} is not sound gzip: {error}") from None


def _recognise(stream: Any, name: str) -> tuple[str, int, int]:
    """How the rows are set apart, and the byte and line from which to look for them."""
    head = stream.read(_HEAD)
    if b"\0" in head[:4]:
        raise DatasetError(f"{name} is not UTF-8 text: if it is UTF-16, save it again as UTF-8")
    body = head.removeprefix(codecs.BOM_UTF8).lstrip(_BLANK)
    start = len(head) - len(body)
    line = 1 + head.count(b"\n", 0, start)
    if body.startswith(b"["):
        return "json array", start + 1, line
    # An indented object has its second line indented too, where JSONL has a new row.
    first, _, rest = body.partition(b"\n")
    spread = first.startswith(b"{") and not first.rstrip().endswith(b"}")
    return (
        ("json objects" if spread and rest.lstrip().startswith(b'"') else "json lines"),
        start,
        line,
    )


def _texts(stream: Any, container: str, start: int, line: int, name: str) -> Iterator[_Text]:
    brackets = Brackets(depth=int(container == "json array"))
    cuts = {"json lines": _line_ends, "json array": _item_ends, "json objects": _object_ends}
    stream.seek(start)
    held: list[bytes] = []
    offset, lines, closed = start, 0, False

    def hold(part: bytes, end: int) -> None:
        nonlocal start, line, lines
        if not held:
            kept = part.lstrip(_BLANK)
            line += part.count(b"\n", 0, len(part) - len(kept))
            start, part = end - len(kept), kept
        if part and closed:
            raise DatasetError(
                f"{name}, line {line}: there is more after the array's end. Is a bracket or a "
                "quote missing before it? In JSONL, each line must be an object"
            )
        lines += part.count(b"\n")
        if part and (end - start <= MAX_ROW_BYTES or not held):
            held.append(part)

    def release(end: int) -> Iterator[_Text]:
        nonlocal line, lines
        if held:
            yield _Text(b"".join(held) if end - start <= MAX_ROW_BYTES else None, start, end, line)
        held.clear()
        line, lines = line + lines, 0

    while piece := stream.read(_PIECE):
        done = 0
        for end, after in () if closed else cuts[container](piece, brackets):
            hold(piece[done:end], offset + end)
            yield from release(offset + end)
            done, line = after, line + (piece[end:after] == b"\n")
            if closed := piece[end:after] in (b"]", b"}"):
                break
        offset += len(piece)
        hold(piece[done:], offset)
    if not closed and brackets.depth:
        raise DatasetError(
            f"{name} is cut, or a bracket or a quote is not closed: the JSON that starts on "
            f"line {line} has no end, so the rows after it cannot be told apart"
        )
    yield from release(offset)


def _line_ends(piece: bytes, brackets: Brackets) -> Iterator[tuple[int, int]]:
    """Where each row's text ends, and where the search for the next one begins."""
    end = -1
    while (end := piece.find(b"\n", end + 1)) >= 0:
        yield end, end + 1


def _item_ends(piece: bytes, brackets: Brackets) -> Iterator[tuple[int, int]]:
    places, marks, depths = brackets.feed(piece)
    ends = places[((depths == 1) & (marks == ord(","))) | (depths == 0)]
    return ((end, end + 1) for end in ends.tolist())


def _object_ends(piece: bytes, brackets: Brackets) -> Iterator[tuple[int, int]]:
    places, marks, depths = brackets.feed(piece)
    ends = places[(depths == 0) & (marks == ord("}"))]
    return ((end + 1, end + 1) for end in ends.tolist())


def _row(text: _Text) -> Row | BadRow:
    if text.data is None:
        limit = f"{MAX_ROW_BYTES >> 20} MiB"
        return BadRow(f"line {text.line}: the row is longer than {limit}", "row too large")
    try:
        row = parse(text.data, text.line)
    except BadRow as error:
        return error
    if not isinstance(row, dict):
        return BadRow(f"line {text.line} is not a JSON object with named columns", NOT_AN_OBJECT)
    return row


def _block(number: int, first_row: int, end_row: int, first: _Text, last: _Text) -> Block:
    size = last.end - first.start
    return Block(number, first_row, end_row - first_row, size, first.start, first.line)


def _joined(blocks: list[Block], most: int) -> list[Block]:
    step = max(1, -(-len(blocks) // most))
    runs = (blocks[start : start + step] for start in range(0, len(blocks), step))
    return [
        replace(run[0], number=n, rows=sum(b.rows for b in run), size=sum(b.size for b in run))
        for n, run in enumerate(runs)
    ]
