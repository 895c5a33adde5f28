"""When to try again, how long to wait first, and when to give up."""

import logging
import math
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from wds_load.errors import StoreError
from wds_load.storage.forks import mark_thread
from wds_load.storage.threads import pause
from wds_load.storage.traffic import Traffic

T = TypeVar("T")

TRANSIENT_STATUSES = frozenset({408, 425, 429, *range(500, 600)}) - {501, 505, 507}
# The Hub counts commits by the hour.
_LONGEST_ASKED_WAIT = 3700
_LONGEST_BACKOFF = 15
# An address that has never answered is more likely mistyped than down.
_UNKNOWN_HOST_SECONDS = 3

_log = logging.getLogger("wds_load")
# Apart from the global generator, whose sequence belongs to the training script.
_jitter = random.SystemRandom()


class Transient(Exception):
    """A failure that is worth a retry. Its text is shown, so it holds no URL."""

    def __init__(self, reason: str, wait: float = 0, unknown_host: bool = False) -> None:
        super().__init__(reason)
        self.wait, self.unknown_host = wait, unknown_host


def timeout_seconds() -> float:
    """How long a connection may stay silent."""
    return max(0.01, _seconds("WDS_TIMEOUT_SECONDS", 30))


def retrying(
    name: str,
    attempt: Callable[[], T],
    progress: Callable[[], int] = int,
    traffic: Traffic | None = None,
) -> T:
    """Retry `attempt` while it raises `Transient`. The time limit restarts if `progress` grows."""
    failures, since, reached = 0, 0.0, progress()
    mark_thread()
    while True:
        pause(0)
        if traffic:
            traffic.add(requests=1, retries=int(failures > 0))
        try:
            return attempt()
        except Transient as error:
            reason, asked, unknown_host = str(error), error.wait, error.unknown_host
        # Out here, an error does not chain to a library's, whose text may hold the URL.
        pause(0)
        if not failures or progress() > reached:
            failures, since, reached = 0, time.monotonic(), progress()
        failures += 1
        patience = _seconds("WDS_RETRY_SECONDS", 300)
        patience = min(patience, _UNKNOWN_HOST_SECONDS) if unknown_host else patience
        spent = time.monotonic() - since
        if asked > _LONGEST_ASKED_WAIT:
            raise StoreError(f"{name}: {reason}; the server asks to come back in {asked:.0f} s")
        # One wait that the server asked for may outlast all patience, and is no sign of an outage.
        if spent >= patience and not (asked and patience and failures <= 3):
            raise StoreError(f"{name}: {reason}; gave up after {failures} tries in {spent:.0f} s")
        backoff = min(_LONGEST_BACKOFF, 0.05 * 2 ** min(failures, 20)) * _jitter.uniform(0.5, 1)
        wait = asked + min(backoff, max(0, patience - spent))
        level = logging.WARNING if wait > 5 else logging.INFO
        _log.log(level, "%s: %s; trying again in %.1f s", name, reason, wait)
        pause(wait)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks us to wait, by `Retry-After` or a rate limit's reset time."""
    named = {name.lower(): value.strip() for name, value in headers.items()}
    if spent := re.findall(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", named.get("ratelimit", "")):
        return max(map(float, spent))
    names = ["retry-after"]
    # Servers send a reset time with every answer. It matters only once the quota is spent.
    names += [
        f"{x}ratelimit-reset" for x in ("", "x-") if named.get(f"{x}ratelimit-remaining") == "0"
    ]
    for value in (named[name] for name in names if name in named):
        if re.fullmatch(r"\d+(\.\d+)?", value):
            # Some give the moment, as Unix time.
            return max(0, float(value) - (time.time() if float(value) > 1e9 else 0))
        if date := parsedate_tz(value):
            return max(0, mktime_tz(date) - time.time())
    return 0


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 1e6:
        raise StoreError(f"{variable} is {text!r}: give a number of seconds, from 0 to a million")
    return seconds
