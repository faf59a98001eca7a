"""A hub on loopback. Like the real one, it redirects: small files within itself, and weights to another server."""

import hashlib
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

MODEL = "owner/tiny"


class Request(NamedTuple):
    server: str
    method: str
    name: str
    range: str | None
    authorization: str | None
    at_s: float


class MockHub:
    def __init__(self, model_dir, tls=None):
        self.files = {path.name: path.read_bytes() for path in model_dir.iterdir()}
        self.commit = "1" * 40
        self.requests = []
        self.refusal = None  # a status and headers, for every request
        self.faults = []  # one for each download of weights, in turn: see Handler.send_file
        self.closing = threading.Event()
        self.servers = [self._start(name, tls) for name in ("hub", "storage")]
        scheme = "https" if tls else "http"
        self.url, self.storage_url = (f"{scheme}://127.0.0.1:{server.server_port}" for server in self.servers)

    def _start(self, name, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.name = self, name
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        self.closing.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def etag(self, name):
        content = self.files[name]
        if name.endswith(".safetensors"):
            return hashlib.sha256(content).hexdigest()
        return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()

    def weight_downloads(self):
        """The Range header of each."""
        return [request.range for request in self.requests if request[:2] == ("storage", "GET")]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, name = self.server.hub, unquote(self.path.rpartition("/")[2])
        hub.requests.append(
            Request(
                self.server.name, self.command, name, self.headers["Range"], self.headers["Authorization"], time.time()
            )
        )
        commit = {"X-Repo-Commit": hub.commit}
        if hub.refusal == "silence":
            hub.closing.wait(30)
        elif hub.refusal:
            self.reply(*hub.refusal)
        elif self.path.startswith("/content/"):
            self.send_file(hub, name, commit if self.server.name == "hub" else {"ETag": '"storage-1"'})
        elif not self.path.startswith((f"/{MODEL}/resolve/main/", f"/{MODEL}/resolve/{hub.commit}/")):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif name not in hub.files:
            self.reply(404, {"X-Error-Code": "EntryNotFound", **commit})
        elif name.endswith(".safetensors"):
            linked = {"X-Linked-Etag": f'"{hub.etag(name)}"', "X-Linked-Size": len(hub.files[name]), **commit}
            self.reply(302, {"Location": f"{hub.storage_url}/content/{name}", **linked}, b"Found")
        else:
            self.reply(307, {"Location": f"/content/{name}", **commit}, b"Moved")

    def send_file(self, hub, name, headers):
        fault = hub.faults.pop(0) if self.server.name == "storage" and hub.faults else None
        if isinstance(fault, int) or callable(fault):
            self.reply(*(fault() if callable(fault) else (fault, {})), b"an error page")
            return
        content, status = hub.files[name], 200
        if self.headers["Range"] and fault != "ignore range":
            first = 0 if fault == "wrong range" else int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
            content, status = content[first:], 206
        content = {"corrupt": content[::-1], "too long": content + b"x"}.get(fault, content)
        headers = {"ETag": f'W/"{hub.etag(name)}"', "Content-Length": len(content), **headers}
        self.reply(status, headers, content[:1000] if fault in ("cut", "stall") else content)
        if fault == "stall":
            hub.closing.wait(30)
