"""`s3://`: botocore finds the endpoint and the credentials, lists, writes and signs.

Reads use our own connections. One signature serves a file's ranges for up to a minute.
"""

import io
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

from wds_load.errors import DatasetError, MissingFileError, StoreError, UsageError
from wds_load.storage.claims import swap_by_claim
from wds_load.storage.connections import Connections, Target
from wds_load.storage.per_process import PerProcess
from wds_load.storage.ranged import RangedStore
from wds_load.storage.refusals import message_of, with_message
from wds_load.storage.reply import Reply
from wds_load.storage.retry import TRANSIENT_STATUSES, Transient, asked_wait
from wds_load.storage.s3_client import S3Client, S3Options
from wds_load.storage.store import FileInfo
from wds_load.storage.urls import as_prefix, redact, redact_within

T = TypeVar("T")

PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_MAX_SIGNATURES = 4096
_TRANSIENT_CODES = (
    "RequestTimeout",
    "SlowDown",
    "InternalError",
    "ConditionalRequestConflict",
    "OperationAborted",
    "IncompleteBody",
)


class _Unmet(StoreError):
    """The condition of a write does not hold."""


class _Unsupported(StoreError):
    """The server lacks something that the request uses."""


class _Session:
    """A store's client, connections and cached signatures, which no two processes can share."""

    def __init__(self, options: S3Options) -> None:
        self.client = S3Client(options)
        self.connections = Connections(self.client.network)
        #: By path: when the signature must be renewed, and the signed request.
        self.signed: dict[str, tuple[float, Target]] = {}
        self.lock = threading.Lock()


class S3Store(RangedStore):
    _credentials_hint = (
        "Check the credentials and the endpoint: AWS_ACCESS_KEY_ID, AWS_PROFILE, AWS_ENDPOINT_URL "
        "or storage_options. Without the right to list, a missing file gives this too."
    )

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._bucket, _, prefix = url.partition("://")[2].partition("/")
        if "?" in prefix or not re.fullmatch(r"[\w.-]+", self._bucket):
            raise UsageError(
                f"{redact(url)} must have the form s3://BUCKET/PREFIX. "
                "Credentials and the endpoint go in AWS's variables or in storage_options."
            )
        self.url = url
        self._prefix = as_prefix(prefix)
        self._session = PerProcess(partial(_Session, S3Options.parse(url, options)))
        self._answered = self._has_credentials = False

    @property
    def _connections(self) -> Connections:  # type: ignore[override]
        return self._session.get().connections

    def list(self, folder: str = "") -> list[FileInfo]:
        prefix = self._prefix + as_prefix(folder)
        files = []
        more: dict[str, str] = {}
        while True:
            page = self._call(folder, "list_objects_v2", Prefix=prefix, **more)
            for entry in page.get("Contents", ()):
                # Consoles make an empty object to stand for a folder.
                if not entry["Key"].endswith("/"):
                    files.append(FileInfo(entry["Key"][len(self._prefix) :], entry["Size"]))
            if not page.get("IsTruncated"):
                return sorted(files, key=lambda file: file.path)
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def write(self, path: str, data: bytes | IO[bytes]) -> None:
        file = io.BytesIO(data) if isinstance(data, bytes) else data
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        if size <= PART_BYTES:
            self._call(path, "put_object", Key=self._prefix + path, Body=file.read())
        else:
            self._write_parts(path, file, max(PART_BYTES, -(-size // _MAX_PARTS)))

    def swap(self, path: str, data: bytes, expected: bytes | None) -> bool:
        condition = {"IfNoneMatch": "*"}
        if expected is not None:
            held, etag = self._read_tagged(path)
            if held != expected:
                return False
            condition = {"IfMatch": etag}
        mark = uuid.uuid4().hex
        put = {"Key": self._prefix + path, "Body": data, "Metadata": {"write": mark}, **condition}
        tries = 0

        def attempt() -> None:
            nonlocal tries
            tries += 1
            self._once(path, "put_object", **put)

        try:
            self._retrying(path, attempt)
        except _Unsupported:
            return swap_by_claim(self, path, data, expected)
        except (_Unmet, MissingFileError):
            # A try whose answer was lost may be the very write that the next one ran into.
            return tries > 1 and self._bears(path, mark)
        return True

    def delete(self, path: str) -> None:
        with suppress(MissingFileError):
            self._call(path, "delete_object", Key=self._prefix + path)

    def _write_parts(self, path: str, file: IO[bytes], part_bytes: int) -> None:
        mark, upload = uuid.uuid4().hex, {"Key": self._prefix + path}
        started = self._call(path, "create_multipart_upload", Metadata={"write": mark}, **upload)
        upload["UploadId"] = started["UploadId"]
        try:
            parts = []
            for number, body in enumerate(iter(lambda: file.read(part_bytes), b""), 1):
                sent = self._call(path, "upload_part", PartNumber=number, Body=body, **upload)
                parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            try:
                self._call(
                    path, "complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload
                )
            except StoreError:
                # An upload that was completed, with the answer lost, is unknown to the next try.
                if not self._bears(path, mark):
                    raise
        except BaseException:
            # Parts that are left are billed, and no listing shows them.
            with suppress(DatasetError, Transient):
                self._once(path, "abort_multipart_upload", **upload)
            raise

    def _read_tagged(self, path: str) -> tuple[bytes | None, str]:
        def take(reply: Reply) -> tuple[bytes, str]:
            return reply.rest(), reply.headers.get("etag", "")

        try:
            return self._retrying(path, lambda: self._get(path, "", take))
        except MissingFileError:
            return None, ""

    def _bears(self, path: str, mark: str) -> bool:
        """Whether the stored object came from the write that put `mark` in its metadata."""
        try:
            metadata = self._call(path, "head_object", Key=self._prefix + path)["Metadata"]
        except MissingFileError:
            return False
        return mark in metadata.values()

    def _locate(self, path: str) -> Target:
        def sign() -> Target:
            session, now = self._session.get(), time.monotonic()
            until, target = session.signed.get(path, (0, None))
            if target is None or now >= until:
                if len(session.signed) >= _MAX_SIGNATURES:
                    session.signed.clear()
                target = session.client.sign_get(self._bucket, self._prefix + path)
                session.signed[path] = now + session.client.reuse_seconds(target), target
            return target

        target = self._translated(path, sign)
        self._has_credentials = True
        return target

    def _relocate(self, path: str, target: Target, reply: Reply, body: bytes) -> bool:
        session = self._session.get()
        region = reply.headers.get("x-amz-bucket-region") or _element(body, "Region")
        signature = target.headers.get("Authorization", "")
        misplaced = reply.status in (301, 307, 400) and f"/{region}/" not in signature
        if misplaced and re.fullmatch(r"[\w-]+", region):
            with session.lock:
                if region != session.client.region:
                    self._translated(path, lambda: session.client.move_to(region))
            session.signed.clear()
            return True
        if _element(body, "Code") in ("ExpiredToken", "RequestTimeTooSkewed"):
            # The process was suspended, or the credentials were renewed early.
            # Another thread that was refused too may have dropped the signature already.
            session.signed.pop(path, None)
            return True
        return False

    def _refusal(self, path: str, reply: Reply, body: bytes) -> Exception:
        code, message = _element(body, "Code"), message_of(reply.headers, body)
        return self._error(path, reply.status, code, message, reply.headers)

    def _error(
        self, path: str, status: int, code: str, message: str, headers: Mapping[str, str]
    ) -> Exception:
        name = self.describe(path)
        answer = with_message(f"HTTP {status} {code}".removesuffix(f" {status}").strip(), message)
        if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return Transient(answer, asked_wait(headers))
        if code == "NoSuchBucket":
            return StoreError(f"{name}: there is no such bucket. Check its name and the endpoint.")
        if status == 404 and code != "NoSuchUpload":
            return MissingFileError(f"{name} does not exist")
        if status == 412:
            return _Unmet(f"{name} was changed by another writer")
        if status in (401, 403) or "Token" in code:
            return StoreError(f"{name}: access is refused ({answer}). {self._credentials_hint}")
        kind = _Unsupported if status == 501 or code == "NotImplemented" else StoreError
        return kind(f"{name}: the server answers {answer}")

    def _call(self, path: str, operation: str, **arguments: Any) -> Any:
        return self._retrying(path, lambda: self._once(path, operation, **arguments))

    def _once(self, path: str, operation: str, **arguments: Any) -> Any:
        arguments["Bucket"] = self._bucket
        result = self._translated(
            path, lambda: self._session.get().client.call(operation, **arguments)
        )
        self._answered = True
        return result

    def _translated(self, path: str, action: Callable[[], T]) -> T:
        """Run `action`, raising our errors for botocore's: unchained, since those quote URLs."""
        from botocore import exceptions, parsers

        name = self.describe(path)
        try:
            return action()
        except exceptions.ClientError as error:
            meta: Any = error.response.get("ResponseMetadata", {})
            said = error.response.get("Error", {})
            code, message = said.get("Code") or "", said.get("Message") or ""
            status, headers = meta.get("HTTPStatusCode", 0), meta.get("HTTPHeaders", {})
            failure = self._error(path, status, code, message, headers)
        except exceptions.NoCredentialsError:
            failure = StoreError(
                f"{name}: no AWS credentials were found. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
                "or for a public bucket AWS_NO_SIGN_REQUEST=1."
            )
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            kind = type(error).__name__
            absent = kind in ("EndpointConnectionError", "ProxyConnectionError", "SSLError")
            failure = Transient(f"the connection failed ({kind})", 0, absent and not self._answered)
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                failure = StoreError(f"{name}: the certificate is not trusted: set AWS_CA_BUNDLE")
            elif "Invalid header value" in str(error):
                failure = StoreError(f"{name}: a key or token holds a line break")
        except (parsers.ResponseParserError, exceptions.IncompleteReadError):
            failure = Transient("the answer was broken")
        except exceptions.CredentialRetrievalError as error:
            failure = Transient(str(error), 0, not (self._answered or self._has_credentials))
        except (exceptions.BotoCoreError, ValueError) as error:
            failure = StoreError(f"{name}: {redact_within(str(error))}")
        raise failure


def _element(body: bytes, name: str) -> str:
    match = re.search(rf"<{name}>([\w.-]{{1,80}})</{name}>".encode(), body)
    return match[1].decode() if match else ""
