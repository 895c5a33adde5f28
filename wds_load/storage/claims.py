"""A conditional write made of plain ones, for a store that has none of its own.

A writer stores a claim and then lists the claims. Of two rivals, the one that lists later sees the
other's, so at most one finds itself alone. This needs a listing that shows every finished write.
"""

import logging
import posixpath
import random
import threading
import time
import uuid

from wds_load.errors import MissingFileError
from wds_load.storage.per_process import PerProcess
from wds_load.storage.store import Store
from wds_load.storage.threads import pause

#: Beside the file that is claimed.
CLAIMS_FOLDER = ".claims"
# A claim that stands this long is a killed writer's.
_STALE_SECONDS = 60
_LONGEST_BACKOFF = 4

_log = logging.getLogger("wds_load")
_jitter = random.SystemRandom()
_swapping = PerProcess(threading.Lock)


def swap_by_claim(store: Store, path: str, data: bytes, expected: bytes | None) -> bool:
    """`Store.swap`, by `write`, `list` and `delete`."""
    folder, name = posixpath.split(path)
    claims = posixpath.join(folder, CLAIMS_FOLDER)
    prefix, backoff = f"{claims}/{name}.", 0.02
    first_seen: dict[str, float] = {}
    with _swapping.get():
        while _content(store, path) == expected:
            own = prefix + uuid.uuid4().hex
            try:
                store.write(own, b"")
                rivals = {f.path for f in store.list(claims) if f.path.startswith(prefix)} - {own}
                if not rivals and _content(store, path) == expected and store.exists(own):
                    store.write(path, data)
                    return True
            finally:
                store.delete(own)
            for rival in rivals:
                if (
                    time.monotonic() - first_seen.setdefault(rival, time.monotonic())
                    > _STALE_SECONDS
                ):
                    store.delete(rival)
            if backoff < _LONGEST_BACKOFF <= 2 * backoff:
                message = "%s is claimed by another writer: if that was killed, this takes %d s"
                _log.warning(message, store.describe(path), _STALE_SECONDS)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
            pause(_jitter.uniform(0, backoff))
    return False


def _content(store: Store, path: str) -> bytes | None:
    try:
        return store.read(path)
    except MissingFileError:
        return None
