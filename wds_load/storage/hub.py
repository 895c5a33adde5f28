"""The Hub, read only: `hf://datasets/OWNER/NAME[@REVISION]` and `hf://buckets/OWNER/NAME`.

The Hub counts its `resolve` calls, so each file is resolved once, and its ranges go to the address
that came back until that expires.

`huggingface_hub` supplies the token and the settings, but makes no request here. Its listing has
no time-out, so a silent connection would hang it for ever, and nothing can break off its requests
or its waits between retries when a loop ends.
"""

import json
import os
import re
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from wds_load.errors import MissingFileError, StoreError, UsageError
from wds_load.storage.concurrency import PerProcess, new_lock
from wds_load.storage.connections import REDIRECTS, Connections, Network, Refused, Reply, Target
from wds_load.storage.ranged import RangedStore
from wds_load.storage.store import FileInfo, as_prefix, check_options, redact

_DATASET_URL = re.compile(
    r"(?i:hf)://datasets/(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/?]+))?(?:/(?P<folder>[^?]*))?"
)
_BUCKET_URL = re.compile(r"(?i:hf)://buckets/(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<folder>[^?]*))?")
_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="next"')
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
        if match := _BUCKET_URL.fullmatch(url):
            revision = ""
        elif match := _DATASET_URL.fullmatch(url):
            revision = unquote(match["revision"] or "main")
        else:
            raise UsageError(
                f"{redact(url)} must have the form hf://datasets/OWNER/NAME[@REVISION][/FOLDER] "
                "or hf://buckets/OWNER/NAME[/FOLDER]"
            )
        return cls(match["repo"], revision, as_prefix(match["folder"] or ""))


@dataclass
class _Resolved:
    """A file's download address. Threads that want it wait for the one that is resolving it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    target: Target | None = None


class HubStore(RangedStore):
    """A dataset's repository. It keeps to the first commit that it sees, whatever is pushed."""

    _credentials_hint = (
        "Check the repository's name. If it is private or gated, set HF_TOKEN or run "
        "`hf auth login` with an account that may read it."
    )

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants

        self.place = HubPlace.parse(url)
        self.url = url
        check_options(url, options, ("token", "endpoint"))
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self.endpoint: str = endpoint.rstrip("/")
        if not re.match(r"https?://[^/]", self.endpoint):
            raise UsageError("the Hub's endpoint (HF_ENDPOINT) must start with https:// or http://")
        self._token = options.get("token")
        #: The commit that all reads use, fixed by the first response.
        self.commit: str | None = None
        self._commit_lock = PerProcess(new_lock)
        self._connections = Connections(Network())
        self._resolved: PerProcess[dict[str, _Resolved]] = PerProcess(dict)

    def _list_tree(self, api_path: str, folder: str) -> list[FileInfo]:
        prefix = self.place.prefix
        listed = f"{prefix}{folder}".strip("/")
        address = f"{api_path}/{quote(listed, safe='')}".rstrip("/")
        page: Target | None = self._target(f"{address}?recursive=true")
        files = []
        while page is not None:
            try:
                entries, page = self._get_json(folder, page)
            except MissingFileError:
                break
            for entry in entries:
                # A bucket lists every name that begins alike.
                if entry["type"] == "file" and entry["path"].startswith(as_prefix(listed)):
                    files.append(FileInfo(entry["path"].removeprefix(prefix), entry["size"]))
        return sorted(files, key=lambda file: file.path)

    def list(self, folder: str = "") -> list[FileInfo]:
        api_path = f"/api/datasets/{self.place.repo}"
        with self._commit_lock.get():
            if self.commit is None:
                revision = quote(self.place.revision, safe="")
                target = self._target(f"{api_path}/revision/{revision}?expand=sha")
                description, _ = self._get_json(folder, target)
                self.commit = description["sha"]
        return self._list_tree(f"{api_path}/tree/{self.commit}", folder)

    def _locate(self, path: str) -> Target:
        by_path = self._resolved.get()
        if len(by_path) >= _MAX_RESOLVED:
            by_path.clear()
        resolved = by_path.setdefault(path, _Resolved())
        with resolved.lock:
            if resolved.target is None:
                # Until the commit is fixed, two requests at once could see different ones.
                fixes_commit = self.place.revision and self.commit is None
                with self._commit_lock.get() if fixes_commit else nullcontext():
                    resolved.target = self._resolve(path)
            return resolved.target

    def _resolve(self, path: str) -> Target:
        """Find a file's download URL. The request has no range, so that the URL serves for all."""
        revision = self.commit or quote(self.place.revision, safe="")
        file = quote(self.place.prefix + path)
        target = self._target(f"/datasets/{self.place.repo}/resolve/{revision}/{file}")

        def leads_to_file(redirect: Reply) -> bool:
            # One that names no commit is the redirect of a repository that has been renamed.
            return bool(redirect.headers.get("x-repo-commit"))

        with self._connections.request("HEAD", target, stop_at=leads_to_file) as reply:
            self.commit = self.commit or reply.headers.get("x-repo-commit")
        if reply.is_redirect:
            return reply.redirect_target()
        if reply.status != 200:
            raise self._refusal(path, reply)
        # The Hub serves this file itself. By branch, it could be another commit's a moment later.
        at_commit = f"/resolve/{self.commit or revision}/"
        url = reply.target.url.replace(f"/resolve/{revision}/", at_commit, 1)
        return Target(url, reply.target.headers)

    def _is_stale(self, target: Target, reply: Reply) -> bool:
        # Download servers refuse an expired address in many ways.
        return reply.status not in REDIRECTS

    def _drop_target(self, path: str, target: Target, reply: Reply) -> None:
        resolved = self._resolved.get().setdefault(path, _Resolved())
        with resolved.lock:
            # Another thread may have resolved it again already.
            if resolved.target is target:
                resolved.target = None

    def _refusal(self, path: str, reply: Reply) -> Exception:
        name = self.describe(path)
        code = reply.headers.get("x-error-code")
        if code == "RevisionNotFound":
            revision = self.commit or self.place.revision
            return StoreError(f"{name}: the repository has no revision {revision}")
        if code == "RepoNotFound":
            return StoreError(f"{name}: the Hub shows no such repository. {self._credentials_hint}")
        return super()._refusal(path, reply)

    def _target(self, address: str) -> Target:
        """A path on the Hub's own host, with the token."""
        from huggingface_hub import constants, get_token

        if constants.HF_HUB_OFFLINE:
            raise StoreError(f"{self.url} cannot be read while HF_HUB_OFFLINE is set")
        token = self._token
        if token is True or (token is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            token = get_token()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return Target(self.endpoint + address, headers)

    def _get_json(self, path: str, page: Target) -> tuple[Any, Target | None]:
        """One page of a response from the API, and the next page's target if there is one."""

        def attempt() -> tuple[Any, Target | None]:
            with self._connections.request("GET", page) as reply:
                if reply.status != 200:
                    raise self._refusal(path, reply)
                body = reply.read_all()
            try:
                content = json.loads(body)
            except ValueError:
                raise Refused("the endpoint does not answer as the Hub does") from None
            link = _NEXT_PAGE.search(reply.headers.get("link", ""))
            return content, reply.target.join(link[1]) if link else None

        return self._retrying(path, attempt)

    def _read_only(self) -> StoreError:
        return StoreError(
            f"{self.url} cannot be written file by file: build into a folder or s3://, "
            "and publish that with wds-upload"
        )


class BucketStore(HubStore):
    """A bucket, which is like a repository with no commits."""

    _credentials_hint = (
        "Check the bucket's name. If it is private, set HF_TOKEN or run `hf auth login` with an "
        "account that may read it."
    )

    def list(self, folder: str = "") -> list[FileInfo]:
        return self._list_tree(f"/api/buckets/{self.place.repo}/tree", folder)

    def _resolve(self, path: str) -> Target:
        file = quote(self.place.prefix + path)
        target = self._target(f"/buckets/{self.place.repo}/resolve/{file}")

        def leaves_hub(redirect: Reply) -> bool:
            return not redirect.redirect_target().url.startswith(f"{self.endpoint}/")

        with self._connections.request("GET", target, stop_at=leaves_hub) as reply:
            if reply.status == 200:
                return reply.target
            if reply.is_redirect:
                return reply.redirect_target()
        raise self._refusal(path, reply)

    def _read_only(self) -> StoreError:
        return StoreError(f"{self.url} is read only: build into a folder, and `hf buckets sync` it")
