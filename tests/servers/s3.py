"""A real S3 server on loopback: MinIO, or moto where there is none.

with s3_server(tls=True) as server:
    os.environ.update(server.environment)
    server.create_bucket("bucket")
    server.put_folder("cot", "s3://bucket/cot")
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.servers.certificate import write_certificate

KEY, SECRET, REGION = "test-key", "test-secret-1234", "us-east-1"
# What would send a client elsewhere, or sign as somebody else.
FOREIGN_VARIABLES = (
    "AWS_PROFILE",
    "AWS_NO_SIGN_REQUEST",
    "AWS_DEFAULT_PROFILE",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL_S3",
)


@dataclass
class S3Server:
    endpoint: str
    #: moto accepts any credentials, and its conditional writes are not atomic.
    is_minio: bool
    ca_bundle: str | None = None

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        } | ({"AWS_CA_BUNDLE": self.ca_bundle} if self.ca_bundle else {})

    @cached_property
    def client(self):
        """boto3's own, as a reference that shares no code with the stores."""
        return self.new_client(attempts=3)

    def new_client(self, attempts):
        return boto3.Session(KEY, SECRET, region_name=REGION).client(
            "s3",
            endpoint_url=self.endpoint,
            verify=self.ca_bundle,
            config=Config(retries={"total_max_attempts": attempts}),
        )

    def create_bucket(self, name="bucket"):
        if name not in [bucket["Name"] for bucket in self.client.list_buckets()["Buckets"]]:
            self.client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def put_folder(self, folder, url):
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        for file in Path(folder).rglob("*"):
            if file.is_file():
                key = f"{prefix}/{file.relative_to(folder).as_posix()}".lstrip("/")
                self.client.upload_file(str(file), bucket, key)
        return url


@contextmanager
def s3_server(tls=False, region=None):
    """Start a server with no buckets, on a temporary folder. `region` makes MinIO insist on it."""
    minio = shutil.which("minio") or shutil.which("minio", path=Path(sys.executable).parent)
    if not minio and os.environ.get("CI"):
        raise RuntimeError("CI tests against MinIO, and there is no `minio` on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="s3-") as folder:
        public, private = write_certificate(f"{folder}/certs") if tls else (None, None)
        if minio:
            command = [minio, "server", f"{folder}/data", "--address", f"127.0.0.1:{port}"]
            command += ["--certs-dir", f"{folder}/certs", "--quiet"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
            command += ["-c", public, "-k", private] if tls else []
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        } | ({"MINIO_SITE_REGION": region} if region else {})
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, env=os.environ | settings, stdout=output, stderr=output
            )
        try:
            endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
            server = S3Server(endpoint, bool(minio), str(public) if tls else None)
            _wait_for(server, process, log)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_for(server, process, log):
    deadline, client = time.monotonic() + 120, server.new_client(attempts=1)
    while process.poll() is None and time.monotonic() < deadline:
        try:
            client.list_buckets()
            return
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] < 500:
                return
        except BotoCoreError:
            pass
        time.sleep(0.1)
    raise RuntimeError(f"the S3 server did not start:\n{log.read_text()}")
