"""Reading files by HTTP ranges, going on from the byte reached after any fault.

S3, the Hub and plain web servers differ only in where a file is and in what a refusal means.
"""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from wds_load.errors import MissingFileError, StoreError, UsageError
from wds_load.storage.connections import (
    CHUNK_BYTES,
    Connections,
    Network,
    Refused,
    Reply,
    Target,
    basic_auth,
    host_and_port,
    with_message,
)
from wds_load.storage.retry import TRANSIENT_STATUSES, Transient, asked_wait, retrying
from wds_load.storage.store import Store, check_options, redact

T = TypeVar("T")

_OK = 200
_PARTIAL_CONTENT = 206
_RANGE_PAST_END = 416
_MAX_RELOCATIONS = 2
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")


@dataclass
class _Progress:
    """How far one read has come, and in which version of the file. It is kept across retries."""

    done: int = 0
    size: int | None = None
    etag: str = ""

    def restart_if_changed(self, reply: Reply, size: int | None) -> bool:
        """Drop the bytes so far, and return true, if `reply` is of another version of the file."""
        etag = reply.headers.get("etag", "")
        sizes_agree = size is None or self.size is None or size == self.size
        changed = self.done > 0 and not (etag == self.etag and sizes_agree)
        self.size = size
        self.etag = etag
        if changed:
            self.done = 0
        return changed


class RangedStore(Store):
    """A store that is read over HTTP. A subclass says where a file is, in `_locate`."""

    _connections: Connections
    #: What to check when access is refused.
    _credentials_hint: str

    @abstractmethod
    def _locate(self, path: str) -> Target:
        """The URL and headers with which to request a file."""

    def _is_stale(self, target: Target, reply: Reply) -> bool:
        """Whether a refusal or redirect means that `target` is out of date, as signatures get."""
        return False

    def _drop_target(self, path: str, target: Target, reply: Reply) -> None:
        """Make the next `_locate` give a fresh target in place of this stale one."""

    def _refusal(self, path: str, reply: Reply) -> Exception:
        """The error to raise for a reply that is no success."""
        name = self.describe(path)
        answer = with_message(f"HTTP {reply.status}", reply.error_message())
        if reply.status in TRANSIENT_STATUSES:
            return Transient(answer, asked_wait(reply.headers))
        if reply.status in (404, 410):
            return MissingFileError(f"{name} does not exist")
        if reply.status in (401, 403):
            return StoreError(f"{name}: access is refused ({answer}). {self._credentials_hint}")
        return StoreError(f"{name}: the server answers {answer}")

    def size(self, path: str) -> int:
        def receive(reply: Reply) -> int:
            if reply.status == _RANGE_PAST_END:
                return 0
            _, size = _body_start_and_file_size(reply)
            if reply.status == _PARTIAL_CONTENT:
                reply.read_short()
            return _count_body(reply) if size is None else size

        # Not HEAD: a signature holds for one method, and a refusal would come without its reason.
        return self._retrying(path, lambda: self._get(path, "0-0", receive))

    def etag(self, path: str) -> str:
        def receive(reply: Reply) -> str:
            reply.read_short()
            return reply.headers.get("etag") or reply.headers.get("last-modified", "")

        return self._retrying(path, lambda: self._get(path, "0-0", receive))

    def read(self, path: str, limit: int | None = None) -> bytes:
        chunks: list[bytes] = []
        progress = _Progress()

        def receive(reply: Reply) -> None:
            # A file that now ends before the byte reached has changed.
            is_past_end = reply.status == _RANGE_PAST_END
            first, size = (0, None) if is_past_end else _body_start_and_file_size(reply)
            if progress.restart_if_changed(reply, size) or first != progress.done:
                chunks.clear()
                progress.done = 0
                if reply.status != _OK:
                    raise Transient("the file changed while it was read")
            if limit is not None and size is not None and size > limit:
                raise self._too_large(path, size, limit)
            while chunk := reply.read():
                chunks.append(chunk)
                progress.done += len(chunk)
                if limit is not None and progress.done > limit:
                    raise self._too_large(path, progress.done, limit)
            if size is not None and progress.done < size:
                raise Transient("the body was cut short")

        def attempt() -> None:
            self._get(path, f"{progress.done}-" if progress.done else "", receive)

        self._retrying(path, attempt, lambda: progress.done)
        return b"".join(chunks)

    def read_into(self, path: str, start: int, buffer: memoryview) -> int:
        if not buffer.nbytes:
            return self.size(path)
        buffer = buffer.cast("B")
        end = start + len(buffer)
        progress = _Progress()
        receive = partial(self._receive_range, path, start, buffer, progress)

        def attempt() -> int | None:
            # With all bytes here and the size still unknown, ask for the last one again.
            progress.done = min(progress.done, len(buffer) - 1)
            return self._get(path, f"{start + progress.done}-{end - 1}", receive)

        size = self._retrying(path, attempt, lambda: progress.done)
        if size is None:
            raise self._cut(path, self.size(path), end)
        self.traffic.add(bytes=len(buffer))
        return size

    def _receive_range(
        self, path: str, start: int, buffer: memoryview, progress: _Progress, reply: Reply
    ) -> int | None:
        """Fill the rest of `buffer`. Returns the file's size, or `None` if it ends too soon."""
        if reply.status == _RANGE_PAST_END:
            return None
        end = start + len(buffer)
        first, size = _body_start_and_file_size(reply)
        if size is not None and size < end:
            raise self._cut(path, size, end)
        if progress.restart_if_changed(reply, size) and first > start:
            raise Transient("the file changed while it was read")
        # A server that ignores Range starts at 0.
        unwanted = start + progress.done - first
        if unwanted < 0:
            raise Refused("the server sends another range than was asked for")
        while reply.received < unwanted:
            if not reply.read(min(CHUNK_BYTES, unwanted - reply.received)):
                break
        try:
            reply.read_into(buffer[progress.done :])
        finally:
            progress.done += max(0, reply.received - unwanted)
        if progress.done == len(buffer):
            return _count_body(reply) if size is None else size
        if size is None:
            raise self._cut(path, reply.received, end)
        raise Transient("the body was cut short")

    def _retrying(
        self, path: str, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0
    ) -> T:
        name = self.describe(path)
        try:
            return retrying(name, attempt, progress, self.traffic)
        except Refused as error:
            failure = StoreError(f"{name}: {error}")
        raise failure

    def _get(self, path: str, byte_range: str, receive: Callable[[Reply], T]) -> T:
        """One try at a range such as `0-99`, or at the whole file. `receive` reads the reply."""
        headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
        relocations = 0
        while True:
            target = self._locate(path)
            is_stale = partial(self._is_stale, target) if relocations < _MAX_RELOCATIONS else None
            with self._connections.request("GET", target, headers, stop_at=is_stale) as reply:
                is_past_end = bool(byte_range) and reply.status == _RANGE_PAST_END
                if reply.status in (_OK, _PARTIAL_CONTENT) or is_past_end:
                    return receive(reply)
            if reply.status in TRANSIENT_STATUSES or is_stale is None or not is_stale(reply):
                raise self._refusal(path, reply)
            self._drop_target(path, target, reply)
            relocations += 1


class WebStore(RangedStore):
    """`http(s)://`: any web server, read only. The URL's query and password go with every file."""

    _credentials_hint = "Check the URL's password or signature, which may have expired."

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = redact(url)
        check_options(self.url, options, ("headers", "verify"))
        try:
            parts = urlsplit(url)
            is_valid = bool(parts.hostname) and parts.port != 0
        except ValueError:
            # Not chained, since its text may quote part of a password.
            is_valid = False
        if not is_valid:
            raise UsageError(
                f"{self.url} has no valid host or port. In a password, write / ? # as %2F %3F %23."
            )
        self._root = f"{parts.scheme}://{host_and_port(parts)}{parts.path.rstrip('/')}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = basic_auth(parts) | dict(options.get("headers") or {})
        verify = options.get("verify", True)
        verify = verify if isinstance(verify, bool) else os.fspath(verify)
        self._connections = Connections(Network(verify))

    def _locate(self, path: str) -> Target:
        return Target(f"{self._root}/{quote(path)}{self._query}", self._headers)


def _body_start_and_file_size(reply: Reply) -> tuple[int, int | None]:
    """Where in the file the body starts, and the file's size if the server tells it."""
    if reply.headers.get("content-encoding", "").lower() in ("gzip", "br", "deflate", "zstd"):
        raise Refused("it is served compressed, so it has no ranges: store it as it was built")
    if reply.status == _OK:
        return 0, reply.length
    if match := _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", "").strip()):
        return int(match[1]), int(match[3])
    raise Refused("the server sends a range without its place and the file's size")


def _count_body(reply: Reply) -> int:
    """Read to the end of a body of unknown length, and return that length."""
    while reply.read():
        pass
    return reply.received
