"""Reading files by HTTP ranges, from the byte reached after any fault. S3, the Hub and plain web
servers differ only in where a file is and in what a refusal means.
"""

import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from wds_load.errors import DatasetError, MissingFileError, StoreError
from wds_load.storage.connections import REDIRECTS, Connections, Refused, Target
from wds_load.storage.refusals import message_of, with_message
from wds_load.storage.reply import Reply
from wds_load.storage.retry import TRANSIENT_STATUSES, Transient, asked_wait, retrying
from wds_load.storage.store import Store

T = TypeVar("T")

MAX_REDIRECTS = 10
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")
_PIECE = 1 << 20


@dataclass
class _Reading:
    """The progress of one read, kept across its retries."""

    done: int = 0
    size: int | None = None
    etag: str = ""

    def is_of(self, size: int | None, reply: Reply) -> bool:
        """Whether the bytes so far are of the file that is now served. If not, start over."""
        etag = reply.headers.get("etag", "")
        same = etag == self.etag and (size == self.size or None in (size, self.size))
        self.size, self.etag = size, etag
        if self.done and not same:
            self.done = 0
            return False
        return True


class RangedStore(Store):
    _connections: Connections
    #: What to check when access is refused.
    _credentials_hint: str

    @abstractmethod
    def _locate(self, path: str) -> Target:
        """The URL and headers with which to request a file."""

    def _relocate(self, path: str, target: Target, reply: Reply, body: bytes) -> bool:
        """Drop a stale target, such as an expired signature. True if `_locate` is worth a retry."""
        return False

    def _refusal(self, path: str, reply: Reply, body: bytes) -> Exception:
        name, status = self.describe(path), reply.status
        answer = with_message(f"HTTP {status}", message_of(reply.headers, body))
        if status in TRANSIENT_STATUSES:
            return Transient(answer, asked_wait(reply.headers))
        if status in (404, 410):
            return MissingFileError(f"{name} does not exist")
        if status in (401, 403):
            return StoreError(f"{name}: access is refused ({answer}). {self._credentials_hint}")
        return StoreError(f"{name}: the server answers {answer}")

    def size(self, path: str) -> int:
        def take(reply: Reply) -> int:
            if reply.status == 416:
                return 0
            _, size = _extent(reply)
            if reply.status == 206:
                reply.start()
            return _drain(reply) if size is None else size

        # Not HEAD: a signature holds for one method, and a refusal would come without its reason.
        return self._retrying(path, lambda: self._get(path, "0-0", take))

    def stamp(self, path: str) -> str:
        def take(reply: Reply) -> str:
            reply.start()
            return reply.headers.get("etag") or reply.headers.get("last-modified", "")

        return self._retrying(path, lambda: self._get(path, "0-0", take))

    def read(self, path: str, limit: int | None = None) -> bytes:
        pieces: list[bytes] = []
        state = _Reading()

        def take(reply: Reply) -> bool:
            first, size = (0, -1) if reply.status == 416 else _extent(reply)
            if not state.is_of(size, reply) or first != state.done:
                pieces.clear()
                state.done = 0
                if reply.status != 200:
                    raise Transient("the file changed while it was read")
            if limit is not None and size is not None and size > limit:
                raise self._too_large(path, size, limit)
            while piece := reply.read(_PIECE):
                pieces.append(piece)
                state.done += len(piece)
                if limit is not None and state.done > limit:
                    raise self._too_large(path, state.done, limit)
            if size is not None and state.done < size:
                raise Transient("the body was cut short")
            return True

        def attempt() -> bool:
            return self._get(path, f"{state.done}-" if state.done else "", take)

        self._retrying(path, attempt, lambda: state.done)
        return b"".join(pieces)

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        buffer = buffer.cast("B") if buffer.nbytes else buffer
        end, state = start + buffer.nbytes, _Reading()

        def take(reply: Reply) -> int | None:
            if reply.status == 416:
                return None
            first, size = _extent(reply)
            if size is not None and size < end:
                raise self._cut(path, size, end)
            if not state.is_of(size, reply) and first > start:
                raise Transient("the file changed while it was read")
            if first > start + state.done:
                raise Refused("the server sends another range than was asked for")
            # A server that ignores Range starts at 0.
            skipped = start + state.done - first
            while reply.received < skipped and reply.read(min(_PIECE, skipped - reply.received)):
                pass
            try:
                reply.fill(buffer[state.done :])
            finally:
                state.done += max(0, reply.received - skipped)
            if state.done == len(buffer):
                return _drain(reply) if size is None else size
            if size is None:
                raise self._cut(path, reply.received, end)
            raise Transient("the body was cut short")

        def attempt() -> int | None:
            # With all bytes here and the size still unknown, ask for the last one again.
            state.done = min(state.done, len(buffer) - 1)
            return self._get(path, f"{start + state.done}-{end - 1}", take)

        size = self._retrying(path, attempt, lambda: state.done) if end > start else None
        if size is None:
            size = self.size(path)
            if end > start:
                raise self._cut(path, size, end)
        self.traffic.add(bytes=buffer.nbytes)
        return size

    def _retrying(
        self, path: str, attempt: Callable[[], T], progress: Callable[[], int] = int
    ) -> T:
        try:
            return retrying(self.describe(path), attempt, progress, self.traffic)
        except Refused as error:
            failure: DatasetError = StoreError(f"{self.describe(path)}: {error}")
        raise failure

    def _get(self, path: str, span: str, take: Callable[[Reply], T]) -> T:
        """One try at a file or a range of it, through any redirects."""
        headers = {"Range": f"bytes={span}"} if span else {}
        target = located = self._locate(path)
        relocations = 0
        for _ in range(MAX_REDIRECTS):
            with self._connections.request("GET", target, headers) as reply:
                if reply.status in (200, 206) or (span and reply.status == 416):
                    return take(reply)
                body = reply.start()
            passing = reply.status in TRANSIENT_STATUSES
            if not passing and relocations < 2 and self._relocate(path, located, reply, body):
                target = located = self._locate(path)
                relocations += 1
            elif reply.status in REDIRECTS and "location" in reply.headers:
                target = target.moved(reply.headers["location"])
            else:
                raise self._refusal(path, reply, body)
        raise Refused("the server redirects in a circle")


def _extent(reply: Reply) -> tuple[int, int | None]:
    """Where in the file the body starts, and the file's size if the server tells it."""
    if reply.headers.get("content-encoding", "").lower() in ("gzip", "br", "deflate", "zstd"):
        raise Refused("it is served compressed, so it has no ranges: store it as it was built")
    if reply.status == 200:
        return 0, reply.length
    if match := _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", "").strip()):
        return int(match[1]), int(match[3])
    raise Refused("the server sends a range without its place and the file's size")


def _drain(reply: Reply) -> int:
    while reply.read(_PIECE):
        pass
    return reply.received
