"""`hf://datasets/OWNER/NAME[@REVISION]/PATH`, read only.

The first answer fixes the commit, so that a push changes nothing under a running loader. The Hub
counts its `resolve` calls, so each file is resolved once, and its ranges go to the address that
came back until that expires.

`huggingface_hub` supplies the token and the settings, but makes no request here. Its listing has
no time-out, so a silent connection would hang it for ever, and nothing can break off its requests
or its waits between retries when a loop ends.
"""

import json
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from wds_load.errors import MissingFileError, StoreError, UsageError
from wds_load.storage.connections import REDIRECTS, Connections, Network, Refused, Target
from wds_load.storage.per_process import PerProcess
from wds_load.storage.ranged import MAX_REDIRECTS, RangedStore
from wds_load.storage.reply import Reply
from wds_load.storage.store import FileInfo
from wds_load.storage.urls import as_prefix, check_options, redact

_URL = re.compile(
    r"(?i:hf)://datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/?]+))?(?:/(?P<folder>[^?]*))?"
)
_MAX_RESOLVED = 16_384


@dataclass(frozen=True)
class HubPlace:
    """The parts of an `hf://` URL."""

    repo: str
    #: Empty for a bucket.
    revision: str
    #: Empty, or with a slash at its end.
    prefix: str

    @classmethod
    def parse(cls, url: str) -> "HubPlace":
        match = _URL.fullmatch(url)
        if match is None:
            raise UsageError(
                f"{redact(url)} must have the form hf://datasets/OWNER/NAME[@REVISION][/FOLDER] "
                "or hf://buckets/OWNER/NAME[/FOLDER]"
            )
        prefix = as_prefix(match["folder"] or "")
        return cls(match["repo"], unquote(match["revision"] or "main"), prefix)


@dataclass
class _Resolved:
    lock: threading.Lock = field(default_factory=threading.Lock)
    target: Target | None = None


class HubStore(RangedStore):
    _credentials_hint = (
        "Check the repository's name. If it is private or gated, set HF_TOKEN or run "
        "`hf auth login` with an account that may read it."
    )

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants

        self.place = self._parse(url)
        self.url = url
        check_options(url, options, ("token", "endpoint"))
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self.endpoint: str = endpoint.rstrip("/")
        if not re.match(r"https?://[^/]", self.endpoint):
            raise UsageError("the Hub's endpoint (HF_ENDPOINT) must start with https:// or http://")
        self._token = options.get("token")
        #: The commit that all reads use, fixed by the first response.
        self.commit: str | None = None
        self._connections = Connections(Network())
        self._pinning = PerProcess(_lock)
        self._resolved: PerProcess[dict[str, _Resolved]] = PerProcess(dict)

    @staticmethod
    def _parse(url: str) -> HubPlace:
        return HubPlace.parse(url)

    def _tree(self, address: str, folder: str) -> list[FileInfo]:
        prefix = self.place.prefix
        inside = f"{prefix}{folder}".strip("/")
        page: Target | None = self._at(
            f"{address}/{quote(inside, '')}".rstrip("/") + "?recursive=true"
        )
        files = []
        while page is not None:
            try:
                entries, page = self._json(folder, page)
            except MissingFileError:
                break
            files += [
                FileInfo(e["path"][len(prefix) :], e["size"])
                for e in entries
                # A bucket lists every name that begins alike.
                if e["type"] == "file" and e["path"].startswith(as_prefix(inside))
            ]
        return sorted(files, key=lambda file: file.path)

    def list(self, folder: str = "") -> list[FileInfo]:
        api = f"/api/datasets/{self.place.repo}"
        with self._pinning.get():
            if self.commit is None:
                revision = self._at(f"{api}/revision/{quote(self.place.revision, '')}?expand=sha")
                self.commit = self._json(folder, revision)[0]["sha"]
        return self._tree(f"{api}/tree/{self.commit}", folder)

    def _locate(self, path: str) -> Target:
        known = self._resolved.get()
        if len(known) >= _MAX_RESOLVED:
            known.clear()
        resolved = known.setdefault(path, _Resolved())
        with resolved.lock:
            if resolved.target is None and self.place.revision and self.commit is None:
                with self._pinning.get():
                    resolved.target = self._resolve(path)
            resolved.target = resolved.target or self._resolve(path)
            return resolved.target

    def _resolve(self, path: str) -> Target:
        """Find a file's download URL. The request has no range, so that the URL serves for all."""
        revision = self.commit or quote(self.place.revision, "")
        file = quote(self.place.prefix + path)
        target = self._at(f"/datasets/{self.place.repo}/resolve/{revision}/{file}")
        for _ in range(MAX_REDIRECTS):
            with self._connections.request("HEAD", target) as reply:
                commit = reply.headers.get("x-repo-commit")
            self.commit = self.commit or commit
            if reply.status == 200:
                # Asked for by branch, it could be another commit's file a moment later.
                pinned = f"/resolve/{self.commit or revision}/"
                return Target(
                    target.url.replace(f"/resolve/{revision}/", pinned, 1), target.headers
                )
            if reply.status not in REDIRECTS or "location" not in reply.headers:
                raise self._refusal(path, reply, b"")
            target = target.moved(reply.headers["location"])
            # Without a commit, this was the redirect of a repository that has been renamed.
            if commit:
                return target
        raise Refused("the Hub redirects in a circle")

    def _relocate(self, path: str, target: Target, reply: Reply, body: bytes) -> bool:
        if reply.status in REDIRECTS:
            return False
        resolved = self._resolved.get().setdefault(path, _Resolved())
        with resolved.lock:
            if resolved.target is target:
                resolved.target = None
        return True

    def _refusal(self, path: str, reply: Reply, body: bytes) -> Exception:
        code = reply.headers.get("x-error-code")
        if code == "RevisionNotFound":
            revision = self.commit or self.place.revision
            return StoreError(f"{self.describe(path)}: the repository has no revision {revision}")
        if code == "RepoNotFound":
            return StoreError(
                f"{self.describe(path)}: the Hub shows no such repository. {self._credentials_hint}"
            )
        return super()._refusal(path, reply, body)

    def _at(self, address: str) -> Target:
        from huggingface_hub import constants, get_token

        if constants.HF_HUB_OFFLINE:
            raise StoreError(f"{self.url} cannot be read while HF_HUB_OFFLINE is set")
        token = self._token
        if token is True or (token is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            token = get_token()
        return Target(
            self.endpoint + address, {"Authorization": f"Bearer {token}"} if token else {}
        )

    def _json(self, path: str, page: Target) -> tuple[Any, Target | None]:
        """One page of a JSON response from the API, and the next page's target if there is one."""

        def attempt() -> tuple[Any, Target | None]:
            target = page
            for _ in range(MAX_REDIRECTS):
                with self._connections.request("GET", target) as reply:
                    body = reply.rest()
                if reply.status == 200:
                    link = re.search(r'<([^>]+)>;\s*rel="next"', reply.headers.get("link", ""))
                    try:
                        return json.loads(body), target.moved(link[1]) if link else None
                    except ValueError:
                        raise Refused("the endpoint does not answer as the Hub does") from None
                if reply.status not in REDIRECTS or "location" not in reply.headers:
                    raise self._refusal(path, reply, body)
                target = target.moved(reply.headers["location"])
            raise Refused("the Hub redirects in a circle")

        return self._retrying(path, attempt)

    def _read_only(self) -> StoreError:
        return StoreError(
            f"{self.url} cannot be written file by file: build into a folder or s3://, "
            "and publish that with wds-upload"
        )


def _lock() -> threading.Lock:
    """`threading.Lock` itself cannot be pickled."""
    return threading.Lock()
