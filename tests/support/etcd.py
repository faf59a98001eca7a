"""Runs Debian's etcd on loopback, and reads and writes it through its HTTP gateway, which helixkv does not use."""

import base64
import contextlib
import http.client
import json
import random
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from support.binary import PATIENCE_S, wait_until

_taken: set[int] = set()


def free_port() -> int:
    """One below the kernel's own range, so that no connection takes it while its server restarts."""
    for port in random.SystemRandom().sample(range(12000, 32000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _taken:
                _taken.add(port)
                return port
    raise AssertionError("no port is free")


def _encoded(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _end_of(prefix: str) -> str:
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


class Etcd:
    """One member. With `pki` it speaks TLS and wants a client's certificate."""

    def __init__(self, directory: Path, pki: Path | None = None, host: str = "127.0.0.1") -> None:
        assert shutil.which("etcd"), "etcd is missing; ./run test unpacks it from Debian's etcd-server"
        self.port, self.peer_url = free_port(), f"http://127.0.0.1:{free_port()}"
        self.name, self.address = f"etcd-{self.port}", f"{host}:{self.port}"
        self.url = f"{'https' if pki else 'http'}://{self.address}"
        self.data_dir, self.pki = directory / self.name, pki
        self.group = [self]
        self.launcher: list[str] = []  # a command that runs it
        self.flags: dict[str, Any] = {}
        self.token = ""  # of its user root, once it asks for passwords
        self.process: subprocess.Popen | None = None

    def launch(self) -> None:
        election_ms = 100 if len(self.group) == 1 else 600
        flags = {"name": self.name, "data-dir": self.data_dir, "logger": "zap", "log-level": "warn"}
        flags |= {"listen-client-urls": self.url, "advertise-client-urls": self.url}
        flags |= {"listen-peer-urls": self.peer_url, "initial-advertise-peer-urls": self.peer_url}
        flags |= {"initial-cluster": ",".join(f"{member.name}={member.peer_url}" for member in self.group)}
        flags |= {"election-timeout": election_ms, "heartbeat-interval": election_ms // 5}
        flags |= self.flags
        if self.pki:
            flags |= {"cert-file": self.pki / "server.pem", "key-file": self.pki / "server.key"}
            flags |= {"trusted-ca-file": self.pki / "ca.pem", "client-cert-auth": "true"}
        command = [*self.launcher, shutil.which("etcd"), *(f"--{name}={value}" for name, value in flags.items())]
        with self.data_dir.with_suffix(".log").open("a") as log:
            # No proxy's variables, and Debian's version runs on Arm only when told to.
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env={"ETCD_UNSUPPORTED_ARCH": "arm64"})

    def answers(self) -> bool:
        assert self.process.poll() is None, self.data_dir.with_suffix(".log").read_text()
        with contextlib.suppress(OSError, http.client.HTTPException):
            return bool(self.call("kv/range", key=_encoded("-")))
        return False

    def start(self) -> None:
        self.launch()
        wait_until(self.answers)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def erase(self) -> None:
        self.kill()
        shutil.rmtree(self.data_dir, ignore_errors=True)

    def snapshot(self) -> Path:
        """Its data as they are now."""
        self.freeze()
        try:
            return shutil.copytree(self.data_dir, Path(tempfile.mkdtemp(dir=self.data_dir.parent)) / "snapshot")
        finally:
            self.thaw()

    def restore(self, snapshot: Path | None) -> None:
        """With None it starts empty."""
        self.erase()
        if snapshot:
            shutil.copytree(snapshot, self.data_dir)
        self.start()

    def require_password(self, user: str, password: str, prefix: str) -> None:
        """The user may read and write only keys with this prefix."""
        for name, secret in [("root", "root"), (user, password)]:
            self.call("auth/user/add", name=name, password=secret)
            self.call("auth/role/add", name=name)
            self.call("auth/user/grant", user=name, role=name)
        keys = {"permType": "READWRITE", "key": _encoded(prefix), "range_end": _encoded(_end_of(prefix))}
        self.call("auth/role/grant", name=user, perm=keys)
        self.call("auth/enable")
        self.log_in()

    def log_in(self) -> None:
        self.token = ""
        self.token = self.call("auth/authenticate", name="root", password="root")["token"]

    def has_revision(self, revision: int) -> bool:
        try:
            return bool(self.call("kv/range", key=_encoded("-"), revision=revision))
        except http.client.HTTPException as error:
            assert "compacted" in str(error)
            return False

    def call(self, path: str, **fields: Any) -> dict[str, Any]:
        if self.pki:
            tls = ssl.create_default_context(cafile=self.pki / "ca.pem")
            tls.load_cert_chain(self.pki / "client.pem", self.pki / "client.key")
            link = http.client.HTTPSConnection(self.address, timeout=PATIENCE_S, context=tls)
        else:
            link = http.client.HTTPConnection(self.address, timeout=PATIENCE_S)
        with contextlib.closing(link):
            link.request("POST", f"/v3/{path}", json.dumps(fields), {"Authorization": self.token} if self.token else {})
            response = link.getresponse()
            if response.status != 200:
                raise http.client.HTTPException(response.read())
            return json.loads(response.read())

    def put(self, pairs: dict[Any, Any]) -> int:
        """At most 128, in one transaction, whose revision it returns. A value of None deletes."""
        steps = [
            {"request_delete_range": {"key": _encoded(key)}}
            if value is None
            else {"request_put": {"key": _encoded(key), "value": _encoded(value)}}
            for key, value in pairs.items()
        ]
        return int(self.call("kv/txn", success=steps)["header"]["revision"])

    def records(self, prefix: str) -> dict[str, dict[str, Any]]:
        """By key, with the value as bytes."""
        found = self.call("kv/range", key=_encoded(prefix), range_end=_encoded(_end_of(prefix))).get("kvs", [])
        return {
            base64.b64decode(pair["key"]).decode(): pair | {"value": base64.b64decode(pair.get("value", ""))}
            for pair in found
        }


def start_group(members: list[Etcd]) -> None:
    for member in members:
        member.group = members
        member.launch()
    for member in members:
        wait_until(member.answers)
