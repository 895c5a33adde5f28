"""`hf://buckets/OWNER/NAME/PATH`, read only. A bucket is like a repository with no commits."""

import re
from urllib.parse import quote

from wds_load.errors import StoreError, UsageError
from wds_load.storage.connections import REDIRECTS, Refused, Target
from wds_load.storage.hub import HubPlace, HubStore
from wds_load.storage.ranged import MAX_REDIRECTS
from wds_load.storage.store import FileInfo
from wds_load.storage.urls import as_prefix, redact

_URL = re.compile(r"(?i:hf)://buckets/(?P<bucket>[\w.-]+/[\w.-]+)(?:/(?P<folder>[^?]*))?")


class BucketStore(HubStore):
    _credentials_hint = (
        "Check the bucket's name. If it is private, set HF_TOKEN or run `hf auth login` with an "
        "account that may read it."
    )

    @staticmethod
    def _parse(url: str) -> HubPlace:
        match = _URL.fullmatch(url)
        if match is None:
            raise UsageError(f"{redact(url)} must have the form hf://buckets/OWNER/NAME[/FOLDER]")
        return HubPlace(match["bucket"], "", as_prefix(match["folder"] or ""))

    def list(self, folder: str = "") -> list[FileInfo]:
        return self._tree(f"/api/buckets/{self.place.repo}/tree", folder)

    def _resolve(self, path: str) -> Target:
        """Follow redirects until one leaves the Hub. With no range, that URL serves for all."""
        file = quote(self.place.prefix + path)
        target = self._at(f"/buckets/{self.place.repo}/resolve/{file}")
        for _ in range(MAX_REDIRECTS):
            with self._connections.request("GET", target) as reply:
                if reply.status == 200:
                    return target
                body = reply.start()
            if reply.status not in REDIRECTS or "location" not in reply.headers:
                raise self._refusal(path, reply, body)
            target = target.moved(reply.headers["location"])
            if not target.url.startswith(f"{self.endpoint}/"):
                return target
        raise Refused("the Hub redirects in a circle")

    def _read_only(self) -> StoreError:
        return StoreError(f"{self.url} is read only: build into a folder, and `hf buckets sync` it")
