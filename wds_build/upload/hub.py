"""The Hub as a destination: files go in commits of a hundred, and the manifest in the last."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from wds_build.upload.checked import RANGE_BYTES
from wds_build.upload.destination import OnProgress, for_each_file, overtaken, read_if_there
from wds_load.errors import DatasetError, StoreError
from wds_load.format.manifest import MANIFEST_NAME, FileRef
from wds_load.storage import Store
from wds_load.storage.hub import HubStore
from wds_load.storage.local import LocalStore
from wds_load.storage.refusals import with_message
from wds_load.storage.retry import TRANSIENT_STATUSES, Transient, asked_wait, retrying
from wds_load.storage.urls import redact_within

T = TypeVar("T")

FILES_PER_COMMIT = 100
# The client sends from files, so one commit of a remote source lies in the temporary folder.
STAGED_BYTES = 4 << 30


class HubDestination:
    def __init__(self, store: HubStore, jobs: int, public: bool) -> None:
        self.url, self._place, self._jobs, self._public = store.url, store.place, jobs, public
        self._api = HfApi(endpoint=store.endpoint)
        self._answered = False
        self._has_repo = self._has_branch = True
        logging.getLogger("huggingface_hub.utils._http").addFilter(_hide_signatures)

    def look(self) -> Store | None:
        def ask() -> None:
            try:
                self._api.dataset_info(
                    self._place.repo, revision=self._place.revision, expand=["sha"]
                )
            except RevisionNotFoundError:
                self._has_branch = False
            except RepositoryNotFoundError:
                self._has_repo, self._has_branch = False, self._place.revision == "main"

        self._call(ask)
        self._answered = True
        if not self._has_repo:
            return None
        # A new branch starts with the files of main.
        main = f"hf://datasets/{self._place.repo}/{self._place.prefix}"
        return HubStore(self.url if self._has_branch else main, {})

    def create(self) -> None:
        api, repo = self._api, self._place.repo
        if not self._has_repo:
            private = not self._public
            self._call(
                lambda: api.create_repo(repo, repo_type="dataset", private=private, exist_ok=True)
            )
        if not self._has_branch:
            branch = self._place.revision
            self._call(
                lambda: api.create_branch(repo, branch=branch, repo_type="dataset", exist_ok=True)
            )
        self._has_repo = self._has_branch = True

    def send(self, source: Store, files: Sequence[FileRef], report: OnProgress) -> None:
        sent = 0
        for group in _groups(files, None if isinstance(source, LocalStore) else STAGED_BYTES):
            with tempfile.TemporaryDirectory(prefix="wds-upload-") as scratch:
                folder = source.root if isinstance(source, LocalStore) else Path(scratch)
                take = (
                    _read_through if isinstance(source, LocalStore) else LocalStore(scratch).write
                )
                for_each_file(source, group, take, self._jobs, lambda _: None)
                # Kept over tries, so that they remember what is uploaded. A commit that is sent
                # twice, its first answer lost, changes nothing the second time.
                additions = [self._addition(file.path, folder / file.path) for file in group]
                self._call(partial(self._commit, additions, f"Add {len(group)} files"))
            sent += sum(file.size for file in group)
            report(sent)

    def publish(self, manifest: bytes, before: bytes | None, others: Mapping[str, bytes]) -> None:
        def attempt() -> None:
            now = HubStore(self.url, {})
            held = read_if_there(now, MANIFEST_NAME)
            if held not in (before, manifest):
                raise overtaken(self.url)
            if held == manifest != before and all(
                read_if_there(now, p) == d for p, d in others.items()
            ):
                # The last try succeeded, though its answer was lost.
                return
            files = {**others, MANIFEST_NAME: manifest}
            additions = [self._addition(path, data) for path, data in files.items()]
            self._commit(additions, "Publish the dataset", now.commit)

        self._call(attempt)

    def _addition(self, path: str, content: Path | bytes) -> CommitOperationAdd:
        return CommitOperationAdd(self._place.prefix + path, content)

    def _commit(
        self, additions: list[CommitOperationAdd], title: str, parent: str | None = None
    ) -> None:
        self._api.create_commit(
            self._place.repo,
            additions,
            commit_message=title,
            repo_type="dataset",
            revision=self._place.revision,
            num_threads=self._jobs,
            parent_commit=parent,
        )

    def _call(self, action: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return action()
            except DatasetError:
                raise
            # The client has used three HTTP libraries and Xet, each with errors of its own.
            except Exception as error:
                failure = self._translate(error)
            raise failure

        return retrying(self.url, attempt)

    def _translate(self, error: BaseException) -> Exception:
        while isinstance(error, RuntimeError) and error.__cause__:
            error = error.__cause__
        said = getattr(error, "server_message", None)
        text = redact_within(f"{said or error}".strip())
        response = getattr(error, "response", None)
        if response is None:
            kinds = {kind.__name__ for kind in type(error).__mro__}
            # A gateway's error page is not the JSON that the client expects.
            if kinds & {"TransportError", "ConnectionError", "Timeout", "JSONDecodeError"}:
                return Transient(
                    f"the connection failed ({type(error).__name__})", 0, not self._answered
                )
            return StoreError(f"{self.url}: {text}")
        status = response.status_code
        # 409 and 412: another commit to the repository came between.
        if status in TRANSIENT_STATUSES or status in (409, 412):
            return Transient(
                with_message(f"HTTP {status}", said or ""), asked_wait(response.headers)
            )
        if status in (401, 403):
            text += "\nSet HF_TOKEN, or run `hf auth login`, with a token that may write there."
        return StoreError(f"{self.url}: the Hub answers HTTP {status}: {text}")


def _groups(files: Sequence[FileRef], max_bytes: int | None) -> Iterator[list[FileRef]]:
    group: list[FileRef] = []
    for file in files:
        too_large = max_bytes and sum(held.size for held in group) + file.size > max_bytes
        if group and (too_large or len(group) == FILES_PER_COMMIT):
            yield group
            group = []
        group.append(file)
    if group:
        yield group


def _read_through(path: str, stream: IO[bytes]) -> None:
    while stream.read(RANGE_BYTES):
        pass


def _hide_signatures(record: logging.LogRecord) -> bool:
    """A log filter that redacts URLs: the client logs those it retries, and uploads' are signed."""
    record.msg, record.args = redact_within(record.getMessage()), ()
    return True
