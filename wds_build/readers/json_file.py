"""Rows from JSON, streamed: one a line, the items of an array, or objects one after another.

A survey finds where rows begin without parsing them, so that a broken row is one bad row and a
block can be read from its first byte.
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from wds_build.readers.cells import Row
from wds_build.readers.compression import is_packed, open_stream
from wds_build.readers.json_text import Brackets, parse
from wds_build.readers.survey import MAX_ROW_BYTES, Block, BlockCutter, Survey
from wds_build.trajectory import BadRow
from wds_load.errors import DatasetError
from wds_load.storage import FileInfo, Store

NOT_AN_OBJECT = "not a JSON object"

_HEAD = _PIECE = 1 << 20
_ROWS_FOR_COLUMNS = 1000
_BLANK = b" \t\r\n"
# A row may be a bare list of messages, each with one of these pairs of keys.
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))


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
    cutter, parsed = BlockCutter(), 0
    with open_stream(store, file) as stream:
        container, start, line = _recognise(stream, name)
        for text in _texts(stream, container, start, line, name):
            digest.update(b"%d\n%s" % (text.end - text.start, text.data or b""))
            sampled = parsed < _ROWS_FOR_COLUMNS or cutter.at_start
            if sampled and not isinstance(row := _row(text), BadRow):
                columns |= dict.fromkeys(row)
                parsed += 1
            cutter.add(text.start, text.end, text.line)
        blocks = cutter.blocks(is_packed(stream))
    return Survey(tuple(columns), blocks, digest.hexdigest(), container)


def read_rows(
    store: Store, file: FileInfo, found: Survey, blocks: Sequence[Block]
) -> Iterator[Row | BadRow]:
    name, first = store.describe(file.path), blocks[0]
    with open_stream(store, file) as stream:
        texts = _texts(stream, found.container, first.start, first.line, name)
        yield from map(_row, islice(texts, sum(block.rows for block in blocks)))


def first_row(store: Store, file: FileInfo) -> tuple[bool, Row | BadRow | None]:
    """Whether the file is one value that is no array, and its first row. Little of it is read."""
    name = store.describe(file.path)
    with open_stream(store, file) as stream:
        container, start, line = _recognise(stream, name)
        texts = [*islice(_texts(stream, container, start, line, name), 2)]
    return len(texts) == 1 and container != "json array", _row(texts[0]) if texts else None


def _recognise(stream: Any, name: str) -> tuple[str, int, int]:
    """How the rows are set apart, and the byte and line from which to look for them."""
    head = stream.read(_HEAD)
    if b"\0" in head[:4]:
        raise DatasetError(f"{name} is not UTF-8 text: if it is UTF-16, save it again as UTF-8")
    body = head.removeprefix(codecs.BOM_UTF8).lstrip(_BLANK)
    start = len(head) - len(body)
    line = 1 + head.count(b"\n", 0, start)
    if body.startswith(b"[") and not _is_line_of_messages(body):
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
    if _is_chat(row):
        return {"messages": row}
    if not isinstance(row, dict):
        return BadRow(f"line {text.line} is not a JSON object with named columns", NOT_AN_OBJECT)
    return row


def _is_line_of_messages(body: bytes) -> bool:
    """Whether more rows follow a first line that is a chat. Alone, it is an array of rows."""
    first, _, rest = body.partition(b"\n")
    try:
        return bool(rest.strip()) and _is_chat(parse(first, 1))
    except BadRow:
        return False


def _is_chat(value: Any) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(
        isinstance(message, dict)
        and any(speaker in message and said in message for speaker, said in _MESSAGE_KEYS)
        for message in messages
    )
