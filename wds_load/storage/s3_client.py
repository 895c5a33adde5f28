"""A botocore client from the usual variables and files, and options as boto3 or s3fs spell them."""

import base64
import hashlib
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from wds_load.storage.concurrency import PerProcess, openssl_setup
from wds_load.storage.connections import Connections, Network, Target
from wds_load.storage.retry import timeout_seconds
from wds_load.storage.store import check_options

# S3 accepts a signature for 15 minutes. If its credentials end sooner, the refusal renews it.
_SIGNATURE_SECONDS = 60
# botocore may sign with an S3 Express session that has as little as 10 seconds left.
_EXPRESS_SIGNATURE_SECONDS = 5
_MAX_SIGNATURES = 4096
#: Error codes that a new signature may cure: the keys were rotated, or the process was suspended.
OUTDATED_SIGNATURE = re.compile("Token|AccessKey|Signature|RequestTimeTooSkewed")

_ALIASES = {
    "key": "aws_access_key_id",
    "username": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "password": "aws_secret_access_key",
    "token": "aws_session_token",
    "profile_name": "profile",
    "region": "region_name",
}
_CLIENT_ARGUMENTS = (
    "endpoint_url",
    "region_name",
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "use_ssl",
    "verify",
)
_OTHER_OPTIONS = (
    "anon",
    "profile",
    "requester_pays",
    "config",
    "config_kwargs",
    "s3_additional_kwargs",
)
# These tune s3fs's caches, of which there are none here.
_IGNORED = (
    "default_block_size",
    "default_cache_type",
    "default_fill_cache",
    "max_concurrency",
    "skip_instance_cache",
    "use_listings_cache",
)


@dataclass(frozen=True)
class S3Options:
    """`storage_options` under boto3's names. They hold secrets, so `repr` shows none."""

    given: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, url: str, options: Mapping[str, Any]) -> "S3Options":
        flat = {**(options.get("client_kwargs") or {}), **options}
        flat = {name: value for name, value in flat.items() if name not in _IGNORED}
        check_options(url, flat, (*_CLIENT_ARGUMENTS, *_OTHER_OPTIONS, "client_kwargs", *_ALIASES))
        return cls({_ALIASES.get(k, k): value for k, value in flat.items() if value is not None})


class _Signed(Exception):
    """Carries a signed request out of botocore, just before it would be sent."""

    def __init__(self, target: Target) -> None:
        self.target = target


def _make_loader() -> Any:
    from botocore.loaders import Loader, create_loader

    class QuickLoader(Loader):
        def list_available_services(self, type_name: str) -> list[str]:
            # botocore's own looks inside each service's folder: a fifth of a first request's time.
            folders = filter(os.path.isdir, self.search_paths)
            return sorted({name for folder in folders for name in os.listdir(folder)})

    paths = create_loader(os.environ.get("AWS_DATA_PATH")).search_paths
    return QuickLoader(paths, include_default_search_paths=False)


# Parsing the service's description takes most of the time that a client takes to make.
_loader = PerProcess(_make_loader)


class S3Client:
    """One process's access to a bucket: botocore, and our own connections for signed reads."""

    def __init__(self, bucket: str, options: S3Options) -> None:
        self._bucket = bucket
        self._given = options.given
        # GDAL's variable, for commands, which take no options.
        no_sign = os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "yes", "true")
        has_credentials = "aws_access_key_id" in self._given or "profile" in self._given
        self._anonymous = self._given.get("anon", no_sign and not has_credentials)
        self._extra = dict(self._given.get("s3_additional_kwargs") or {})
        if self._given.get("requester_pays"):
            self._extra["RequestPayer"] = "requester"
        self._region = self._given.get("region_name")
        self._sends_md5 = False
        # By key: when the signature must be renewed, and the signed request.
        self._signed: dict[str, tuple[float, Target]] = {}
        self.renew()
        self.connections = Connections(self._network())

    def renew(self, region: str | None = None) -> None:
        """Read the credentials again, since botocore reads a file only once, and sign afresh."""
        from botocore.session import Session

        self._region = region or self._region
        session = Session(profile=self._given.get("profile"))
        session.register_component("data_loader", _loader.get())
        self._client = self._make_client(session)
        self._session = session
        self._signed.clear()

    def call(self, operation: str, arguments: dict[str, Any]) -> Any:
        """Call an operation, and once more after a refusal that this client can cure."""
        from botocore.exceptions import ClientError

        try:
            return self._send(operation, arguments)
        except ClientError as error:
            if "content-md5" in str(error).lower():
                # A bucket with Object Lock wants a checksum, and every store knows this one.
                self._sends_md5 = True
            elif OUTDATED_SIGNATURE.search(error.response.get("Error", {}).get("Code") or ""):
                self.renew()
            else:
                raise
        return self._send(operation, arguments)

    def signed_get(self, key: str) -> Target:
        """A signed request for an object. `Range` need not be signed, so it serves for any part."""
        now = time.monotonic()
        expires, target = self._signed.get(key, (0, None))
        if target is None or now >= expires:
            if len(self._signed) >= _MAX_SIGNATURES:
                self._signed.clear()
            target = self._sign_get(key)
            is_express = "x-amz-s3session-token" in map(str.lower, target.headers)
            seconds = _EXPRESS_SIGNATURE_SECONDS if is_express else _SIGNATURE_SECONDS
            self._signed[key] = (now + seconds, target)
        return target

    def _send(self, operation: str, arguments: dict[str, Any]) -> Any:
        """One request, with those of the options' extra arguments that the operation takes."""
        meta = self._client.meta
        model = meta.service_model.operation_model(meta.method_to_api_mapping[operation])
        extra = {k: value for k, value in self._extra.items() if k in model.input_shape.members}
        if self._sends_md5 and "Body" in arguments:
            digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
            extra["ContentMD5"] = base64.b64encode(digest).decode()
        return getattr(self._client, operation)(**extra | arguments | {"Bucket": self._bucket})

    def _make_client(self, session: Any) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        settings: dict[str, Any] = {
            "connect_timeout": timeout_seconds(),
            "read_timeout": timeout_seconds(),
            "max_pool_connections": 64,
            "response_checksum_validation": "when_required",
        }
        checksums = "request_checksum_calculation"
        if not (
            os.environ.get(f"AWS_{checksums.upper()}") or checksums in session.get_scoped_config()
        ):
            # Many other makers' stores refuse trailing checksums. The signature covers the body.
            settings[checksums] = "when_required"
        if self._anonymous:
            settings["signature_version"] = UNSIGNED
        settings |= self._given.get("config_kwargs", {})
        config = Config(**settings).merge(self._given.get("config", Config()))
        # The store retries, since it must know when a conditional write is sent twice.
        config = config.merge(Config(retries={"total_max_attempts": 1, "mode": "standard"}))
        arguments = {name: self._given[name] for name in _CLIENT_ARGUMENTS if name in self._given}
        arguments["region_name"] = self._region
        with openssl_setup():
            client: Any = session.create_client("s3", config=config, **arguments)
        client.meta.events.register_first("before-send.s3.GetObject", _raise_signed)
        return client

    def _network(self) -> Network:
        """botocore's TLS and proxy settings, for our own client."""
        config = self._client.meta.config
        verify = self._given.get("verify", self._session.get_config_variable("ca_bundle") or True)
        cert = config.client_cert or ()
        return Network(
            verify if isinstance(verify, bool) else os.fspath(verify),
            tuple((config.proxies or {}).items()),
            (cert,) if isinstance(cert, str) else tuple(cert),
        )

    def _sign_get(self, key: str) -> Target:
        """The request that botocore itself would send for an object.

        A presigned URL is not that: by default it names the global endpoint and may use the old
        Signature Version 2, and it leaves out the headers that it signs for requester-pays buckets
        and customers' encryption keys.
        """
        try:
            self.call("get_object", {"Key": key})
        except _Signed as signed:
            return signed.target
        raise AssertionError("botocore sent a request that it should have handed over")


def _raise_signed(request: Any, **_: Any) -> None:
    headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in request.headers.items()}
    raise _Signed(Target(request.url, headers))
