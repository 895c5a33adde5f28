"""`http(s)://`: any web server, read only. The URL's query and password go with every file."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from wds_load.errors import UsageError
from wds_load.storage.connections import Connections, Network, Target, basic_auth
from wds_load.storage.ranged import RangedStore
from wds_load.storage.urls import check_options, redact


class WebStore(RangedStore):
    _credentials_hint = "Check the URL's password or signature, which may have expired."

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url = redact(url)
        check_options(self.url, options, ("headers", "verify"))
        try:
            parts = urlsplit(url)
            sound = bool(parts.hostname) and parts.port != 0
        except ValueError:
            # Its text may quote part of a password.
            sound = False
        if not sound:
            raise UsageError(
                f"{self.url} has no sound host or port. In a password, write / ? # as %2F %3F %23."
            )
        self._root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = basic_auth(parts) | dict(options.get("headers") or {})
        verify = options.get("verify", True)
        verify = verify if isinstance(verify, bool) else os.fspath(verify)
        self._connections = Connections(Network(verify))

    def _locate(self, path: str) -> Target:
        return Target(f"{self._root}/{quote(path)}{self._query}", self._headers)
