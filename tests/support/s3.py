"""Runs MinIO on loopback, and reads and writes it with a client of its own, which shares nothing with helixkv's."""

import hashlib
import hmac
import http.client
import os
import shutil
import subprocess
import time
import urllib.parse
import xml.etree.ElementTree as ElementTree
from pathlib import Path

from support.binary import PATIENCE_S, wait_until
from support.etcd import free_port

KEY_ID, SECRET, BUCKET = "test-key-id", "test-secret/with+signs", "kv-cache"
MINIO = shutil.which("minio") or shutil.which("minio", path=Path(__file__).parents[2] / "build/tools")


def isolated(environment: dict[str, str]) -> dict[str, str]:
    """Without the user's AWS settings and proxies, and with no way to a metadata service."""
    kept = {k: v for k, v in environment.items() if not k.startswith("AWS_") and not k.lower().endswith("_proxy")}
    files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    return kept | files | {"AWS_EC2_METADATA_DISABLED": "true"}


class Minio:
    def __init__(self, directory: Path) -> None:
        self.port, self.directory = free_port(), directory
        self.url = f"http://127.0.0.1:{self.port}"
        self.keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
        settings = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_DOMAIN": "localhost"}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on", "HOME": str(directory)}
        command = [str(MINIO), "server", "--quiet", f"--address=127.0.0.1:{self.port}", str(directory / "objects")]
        with (directory / "minio.log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=settings)
        wait_until(self._has_made_bucket)

    def _has_made_bucket(self) -> bool:
        assert self.process.poll() is None, (self.directory / "minio.log").read_text()
        try:
            return self.request("PUT", f"/{BUCKET}")[0] in (200, 409)
        except OSError:
            return False

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.directory / "objects", ignore_errors=True)

    def request(self, method: str, path: str, body: bytes = b"", service: str = "s3", **query: str):
        now, digest = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256(body).hexdigest()
        headers = {"host": f"127.0.0.1:{self.port}", "x-amz-content-sha256": digest, "x-amz-date": now}
        fields = {name.replace("_", "-"): value for name, value in query.items()}
        encoded = urllib.parse.urlencode(sorted(fields.items()), quote_via=urllib.parse.quote, safe="")
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        canonical = "\n".join([method, path, encoded, lines, ";".join(headers), digest])
        scope, key = [now[:8], "us-east-1", service, "aws4_request"], f"AWS4{SECRET}".encode()
        signed = "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), hashlib.sha256(canonical.encode()).hexdigest()])
        for part in [*scope, signed]:
            key = hmac.digest(key, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={KEY_ID}/{'/'.join(scope)}, SignedHeaders={';'.join(headers)}, "
            f"Signature={key.hex()}"
        )
        if service == "sts":
            headers["content-type"] = "application/x-www-form-urlencoded"
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        try:
            connection.request(method, f"{path}?{encoded}", body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def session(self) -> dict[str, str]:
        """Temporary credentials, which work only with their token."""
        status, body = self.request("POST", "/", b"Action=AssumeRole&Version=2011-06-15", "sts")
        assert status == 200, body
        found = ElementTree.fromstring(body)
        return {name: found.findtext(f".//{{*}}{name}") for name in ["AccessKeyId", "SecretAccessKey", "SessionToken"]}


class Prefix:
    """Some of the bucket's objects."""

    def __init__(self, minio: Minio, name: str) -> None:
        self.minio, self.name, self.url = minio, name, f"s3://{BUCKET}/{name}"

    def sizes(self, folder: str = "") -> dict[str, int]:
        sizes: dict[str, int] = {}
        query = {"list_type": "2", "prefix": f"{self.name}/{folder}"}
        while True:
            status, body = self.minio.request("GET", f"/{BUCKET}", **query)
            assert status == 200, body
            page = ElementTree.fromstring(body)
            for item in page.findall("{*}Contents"):
                sizes[item.findtext("{*}Key").removeprefix(f"{self.name}/")] = int(item.findtext("{*}Size"))
            if not (token := page.findtext("{*}NextContinuationToken")):
                return sizes
            query["continuation_token"] = token

    def read(self, name: str) -> bytes:
        """Empty if it has gone."""
        status, body = self.minio.request("GET", f"/{BUCKET}/{self.name}/{name}")
        return body if status == 200 else b""

    def write(self, name: str, data: bytes) -> None:
        assert self.minio.request("PUT", f"/{BUCKET}/{self.name}/{name}", data)[0] == 200

    def remove(self, name: str) -> None:
        assert self.minio.request("DELETE", f"/{BUCKET}/{self.name}/{name}")[0] == 204

    def holds(self, sample: bytes) -> bool:
        return any(sample in self.read(name) for name in self.sizes())
